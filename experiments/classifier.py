"""The experiment that fine-tunes a pretrained BERT to classify texts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rebec.core.classes import descendants, is_shipped
from rebec.core.config_trees import config_fields
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount
from rebec.data.row_formats import labels
from rebec.experiments import init_from
from rebec.experiments.knobs import is_set_by_user
from rebec.experiments.open_models.model_knobs import KNOB_PATHS
from rebec.experiments.presets import TinyBert
from rebec.experiments.registry import register
from rebec.layers import BaseLayer, Config
from rebec.layers.classifier import BertClassifierModel
from rebec.layers.stacks import innermost_stack
from rebec.runs import provenance, settings
from rebec.runs.plain_values import plain
from rebec.runs.provenance import Provenance
from rebec.trainer import BaseInput, SingleTask

_SIZES = ("VOCAB_SIZE", "MODEL_DIMS", "HIDDEN_DIMS", "NUM_HEADS", "ACTIVATION_CLS", "USE_GATED_ACTIVATION")
_STACK = "stacked_transformer_tpl"
_REPEATS = (".x_times", ".num_pipeline_stages", ".circular_repeat")
_SET_BY_KNOBS = {f"model.lm_tpl.{KNOB_PATHS[knob]}" for knob in (*_SIZES, "NUM_LAYERS")}


@register
class BertClassifier(TinyBert):
    """A BERT fine-tuned on labelled texts, with the encoder and tokenizer of the weights in INIT_FROM."""

    # The classes, in order. None takes the labels that TRAIN_DATA holds.
    LABELS: Sequence[str | int | bool] | None = None
    LABEL_FIELD: str = "label"  # The field of a record that holds its label, as a whole number or text.
    COMBINE_QKV: bool = True  # Whether the query, key and value projections are stored as one weight.
    BATCH_SIZE = 32
    MAX_SEQ_LEN = 128
    OPTIMIZER = "adamw"
    LR_SCHEDULE = "linear"
    # With a pretraining run in INIT_FROM, the default is 0.3 times that run's peak learning rate.
    LEARNING_RATE: Amount = 1.5e-3
    WARMUP_STEPS = 30
    NUM_TRAIN_STEPS = 500

    def task(self) -> Config[SingleTask]:
        origin = init_from.origin_of(self)
        if origin and origin.settings:
            self._inherit_knobs(origin)
        train_data = self._added("TRAIN_DATA") if self.LABELS is None else None
        if train_data is not None:
            self.LABELS = labels.class_names(train_data, self.LABEL_FIELD)
        task = super().task()
        if origin:
            _copy_settings(provenance.unrolled(origin.settings), task.model.lm_tpl, "model.lm_tpl")
        layer = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).transformer_layer_params_tpl
        layer.tr_atten_tpl.combine_qkv = self.COMBINE_QKV
        return task

    def datasets(self) -> list[Config[BaseInput]]:
        row_format = Config(labels.LabelFormat, label_field=self.LABEL_FIELD, class_names=self._class_names())
        return [config.set(row_format=row_format.clone()) for config in super().datasets()]

    def _inherit_knobs(self, origin: Provenance) -> None:
        """Takes the knobs that the user has not set from the run in INIT_FROM."""
        knobs = _knobs_of(origin)
        knobs["MAX_SEQ_LEN"] = max(knobs["MAX_SEQ_LEN"], self._added("MAX_SEQ_LEN"))
        if is_set_by_user(self, "OPTIMIZER"):  # The user's optimizer may have a learning rate of its own.
            del knobs["LEARNING_RATE"]
        if self.ENABLE_BFLOAT16 is None:  # The dtype is chosen to suit the device.
            del knobs["ENABLE_BFLOAT16"]
        # Knobs on the instance are stored with the run, so the run still opens once the source's files are gone.
        vars(self).update({knob: value for knob, value in knobs.items() if not is_set_by_user(self, knob)})

    def _model(self) -> Config[Any]:
        return Config(BertClassifierModel, name="bert_classifier", class_names=self._class_names())

    def _class_names(self) -> list[str]:
        if self.LABELS is None:
            return ["0", "1"]  # These placeholders let `rebec show` work without data.
        names = list(map(str, self.LABELS))
        if len(set(names)) < max(2, len(names)):
            raise ConfigError(
                f"A classifier needs two or more different classes, not {names!r:.200}. They come from LABELS, or else "
                f"from the field {self.LABEL_FIELD!r} of TRAIN_DATA's records."
            )
        return names


def _knobs_of(origin: Provenance) -> dict[str, Any]:
    """Returns the knobs that rebuild the BERT of an earlier run, from its stored settings and not its code."""
    stored_settings = origin.settings
    unrolled = provenance.unrolled(stored_settings)
    lm = {path.removeprefix("model.lm_tpl."): value for path, value in unrolled.items()}
    if lm.get("model_type") != "BIDIRECTIONAL":
        raise ConfigError(f"INIT_FROM names {origin.source}, which is no BERT. Name a run of TinyBert or BertBase.")
    repeats = [value for path, value in stored_settings.items() if path.endswith(_REPEATS)]
    knobs = {knob: lm[KNOB_PATHS[knob]] for knob in _SIZES} | {
        "NUM_LAYERS": lm[KNOB_PATHS["NUM_LAYERS"]] * math.prod(repeats),
        "USE_REPEATED_LAYER": bool(repeats),
        "COMBINE_QKV": lm[f"{_STACK}.transformer_layer_params_tpl.tr_atten_tpl.combine_qkv"],
        "ENABLE_BFLOAT16": stored_settings["model.fprop_dtype"] == "bfloat16",
        "MAX_SEQ_LEN": stored_settings.get(provenance.ROW_LENGTH, 0),
    }
    if "model.class_names" in stored_settings:  # The stored model is already a classifier.
        return knobs | {
            "LEARNING_RATE": stored_settings[provenance.RATE],
            "LABELS": stored_settings["model.class_names"],
        }
    return knobs | {"LEARNING_RATE": 0.3 * stored_settings[provenance.RATE]}


def _copy_settings(stored_settings: Mapping[str, Any], config: Config[Any], path: str) -> None:
    """Copies into `config` the settings stored under `path` that no knob sets, such as rotary positions.

    A layer that cannot be rebuilt from its name, such as a user's, is left alone. Loading the weights then reports the
    mismatch.
    """
    if "x_times" in config_fields(config):
        config = config.block
    for name, value in config_fields(config).items():
        field_path = f"{path}.{name}"
        if field_path not in stored_settings:
            continue
        stored = stored_settings[field_path]
        is_layer = f"{field_path}.name" in stored_settings  # Every layer has a name.
        if name != _STACK and stored != plain(value.cls if isinstance(value, Config) else value):
            if field_path in _SET_BY_KNOBS or not settings.bears_on_predictions(stored_settings, field_path):
                continue
            if is_layer:
                cls = _shipped_layer(stored)
                if cls is None:
                    continue
                value = Config(cls)
                setattr(config, name, value)
            elif not isinstance(stored, str) or isinstance(value, str | None):
                setattr(config, name, stored)
        if is_layer and isinstance(value, Config):
            _copy_settings(stored_settings, value, field_path)


def _shipped_layer(name: str) -> type | None:
    return next((cls for cls in descendants(BaseLayer) if is_shipped(cls) and cls.__name__ == name), None)

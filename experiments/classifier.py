"""Fine-tuning a pretrained BERT to classify texts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rebec.core.classes import descendants, is_shipped
from rebec.core.config import config_fields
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
    """Fine-tunes a BERT on labelled texts. It takes its encoder and tokenizer from the weights in INIT_FROM."""

    LABELS: Sequence[str | int | bool] | None = None  # The classes, in order. None: the labels that TRAIN_DATA holds.
    LABEL_FIELD: str = "label"  # The field of a record that holds its label: a whole number or text.
    COMBINE_QKV: bool = True  # Stores the three projections as one weight.
    BATCH_SIZE = 32
    MAX_SEQ_LEN = 128
    OPTIMIZER = "adamw"
    LR_SCHEDULE = "linear"
    LEARNING_RATE: Amount = 1.5e-3  # At its peak. With a run in INIT_FROM, 0.3 times that run's.
    WARMUP_STEPS = 30
    NUM_TRAIN_STEPS = 500

    def task(self) -> Config[SingleTask]:
        # Knobs that are set on the instance are kept with the run, which so outlives the files that they came from.
        found = init_from.origin_of(self)
        if found and found.settings:
            knobs = _knobs_of(found)
            knobs["MAX_SEQ_LEN"] = max(knobs["MAX_SEQ_LEN"], self._added("MAX_SEQ_LEN"))
            if is_set_by_user(self, "OPTIMIZER"):  # The user's may have a rate of its own.
                del knobs["LEARNING_RATE"]
            if self.ENABLE_BFLOAT16 is None:  # It is left to the device.
                del knobs["ENABLE_BFLOAT16"]
            vars(self).update({knob: value for knob, value in knobs.items() if not is_set_by_user(self, knob)})
        if self.LABELS is None and (data := self._added("TRAIN_DATA")) is not None:
            self.LABELS = labels.class_names(data, self.LABEL_FIELD)
        task = super().task()
        if found:
            _copy_settings(provenance.unrolled(found.settings), task.model.lm_tpl, "model.lm_tpl")
        layer = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).transformer_layer_params_tpl
        layer.tr_atten_tpl.combine_qkv = self.COMBINE_QKV
        return task

    def datasets(self) -> list[Config[BaseInput]]:
        row_format = Config(labels.LabelFormat, label_field=self.LABEL_FIELD, class_names=self._class_names())
        return [config.set(row_format=row_format.clone()) for config in super().datasets()]

    def _model(self) -> Config[Any]:
        return Config(BertClassifierModel, name="bert_classifier", class_names=self._class_names())

    def _class_names(self) -> list[str]:
        names = ["0", "1"] if self.LABELS is None else list(map(str, self.LABELS))  # Without data, for `rebec show`.
        if len(set(names)) < max(2, len(names)):
            raise ConfigError(
                f"A classifier needs two or more different classes, not {names!r:.200}. They come from LABELS, or else "
                f"from the field {self.LABEL_FIELD!r} of TRAIN_DATA's records."
            )
        return names


def _knobs_of(found: Provenance) -> dict[str, Any]:
    """From the stored settings, so that no stored code is run."""
    table = found.settings
    lm = {path.removeprefix("model.lm_tpl."): value for path, value in provenance.unrolled(table).items()}
    if lm.get("model_type") != "BIDIRECTIONAL":
        raise ConfigError(f"INIT_FROM names {found.source}, which is no BERT. Name a run of TinyBert or BertBase.")
    repeats = [value for path, value in table.items() if path.endswith(_REPEATS)]
    knobs = {knob: lm[KNOB_PATHS[knob]] for knob in _SIZES} | {
        "NUM_LAYERS": lm[KNOB_PATHS["NUM_LAYERS"]] * math.prod(repeats),
        "USE_REPEATED_LAYER": bool(repeats),
        "COMBINE_QKV": lm[f"{_STACK}.transformer_layer_params_tpl.tr_atten_tpl.combine_qkv"],
        "ENABLE_BFLOAT16": table["model.fprop_dtype"] == "bfloat16",
        "MAX_SEQ_LEN": table.get(provenance.ROW_LENGTH, 0),
    }
    if "model.class_names" in table:  # It is a classifier already.
        return knobs | {"LEARNING_RATE": table[provenance.RATE], "LABELS": table["model.class_names"]}
    return knobs | {"LEARNING_RATE": 0.3 * table[provenance.RATE]}


def _copy_settings(table: Mapping[str, Any], config: Config[Any], path: str) -> None:
    """Gives a part of the encoder the stored settings that no knob sets, such as rotary positions or another norm.

    What cannot be rebuilt from a name, such as a layer of the user's, stays. The check of the weights then names it.
    """
    if "x_times" in config_fields(config):
        config = config.block
    for name, value in config_fields(config).items():
        if (at := f"{path}.{name}") not in table:
            continue
        stored, is_layer = table[at], f"{at}.name" in table  # Every layer has a name.
        differs = name != _STACK and stored != plain(value.cls if isinstance(value, Config) else value)
        if differs and (at in _SET_BY_KNOBS or not settings.bears_on_predictions(table, at)):
            continue
        if differs and is_layer:
            if not (cls := _shipped_layer(stored)):
                continue
            setattr(config, name, value := Config(cls))
        elif differs and (not isinstance(stored, str) or isinstance(value, str | None)):
            setattr(config, name, stored)
        if is_layer and isinstance(value, Config):
            _copy_settings(table, value, at)


def _shipped_layer(name: str) -> type | None:
    return next((cls for cls in descendants(BaseLayer) if is_shipped(cls) and cls.__name__ == name), None)

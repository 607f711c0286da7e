"""Rebuilds the encoder in a classifier's INIT_FROM from its settings, whether those of a run or of an open model."""

import math
from collections.abc import Mapping
from typing import Any

from rebec.core import hub
from rebec.core.classes import descendants, is_shipped
from rebec.core.config_trees import config_fields
from rebec.core.errors import ConfigError
from rebec.experiments import init_from
from rebec.experiments.base import BaseExperiment
from rebec.experiments.decoders import FineTuning
from rebec.experiments.encoders import set_dropout
from rebec.experiments.open_models.importing import OpenModel
from rebec.experiments.open_models.model_knobs import KNOB_PATHS
from rebec.layers import BaseLayer, Config
from rebec.layers.encoders import TransformerEncoder
from rebec.runs import provenance, settings
from rebec.runs.plain_values import plain
from rebec.runs.provenance import Provenance

_SIZES = ("VOCAB_SIZE", "MODEL_DIMS", "HIDDEN_DIMS", "NUM_HEADS", "ACTIVATION_CLS", "USE_GATED_ACTIVATION")
_STACK = "stacked_transformer_tpl"
_REPEATS = (".x_times", ".num_pipeline_stages", ".circular_repeat")
_SET_BY_KNOBS = {f"model.lm_tpl.{KNOB_PATHS[knob]}" for knob in (*_SIZES, "NUM_LAYERS")}
_KEPT = ("reductions_in_fp32", "family_name", "context_length")  # These are copied though no prediction rests on them.


def origin_of(experiment: BaseExperiment) -> Provenance | None:
    """Returns how the weights in INIT_FROM were trained, or None if their settings are not known."""
    origin = init_from.origin_of(experiment)
    if origin and origin.source.startswith(hub.PREFIX):
        origin = origin._replace(settings=OpenModel(origin.source).settings())
        origin = init_from.without_skipped(origin, experiment._added("INIT_SKIP"))
    return origin if origin and origin.settings else None


def is_open(origin: Provenance | None) -> bool:
    """Returns whether the encoder is of one of the open families, and not a BERT of Pax's kind."""
    return origin is not None and origin.settings.get("model.lm_tpl") == TransformerEncoder.__name__


def knobs_of(origin: Provenance, least_length: int) -> dict[str, Any]:
    """Returns a classifier's knobs for the encoder in `origin`, from its stored settings and not its code.

    Rows get the length that the encoder was trained on, or `least_length` if that is more and the encoder can read it.
    """
    stored_settings = origin.settings
    unrolled = provenance.unrolled(stored_settings)
    lm = {path.removeprefix("model.lm_tpl."): value for path, value in unrolled.items()}
    if lm.get("model_type") != "BIDIRECTIONAL":
        raise ConfigError(f"INIT_FROM names {origin.source}, which is no BERT. Name an encoder, or a run of one.")
    repeats = [value for path, value in stored_settings.items() if path.endswith(_REPEATS)]
    row_length = stored_settings.get(provenance.ROW_LENGTH, 0)
    positions = lm.get(KNOB_PATHS["TRAINABLE_PE_MAX_SEQ_LEN"], least_length)
    knobs = {knob: lm[KNOB_PATHS[knob]] for knob in _SIZES} | {
        "NUM_LAYERS": lm[KNOB_PATHS["NUM_LAYERS"]] * math.prod(repeats),
        "USE_REPEATED_LAYER": bool(repeats),
        "COMBINE_QKV": lm[f"{_STACK}.transformer_layer_params_tpl.tr_atten_tpl.combine_qkv"],
        "ENABLE_BFLOAT16": stored_settings["model.fprop_dtype"] == "bfloat16",
        "MAX_SEQ_LEN": max(row_length, min(least_length, positions)),
    }
    if "model.class_names" in stored_settings:  # The stored model is already a classifier.
        return knobs | {"LEARNING_RATE": stored_settings[provenance.RATE]}
    least_rate = FineTuning.LEARNING_RATE if is_open(origin) else 0
    return knobs | {"LEARNING_RATE": max(0.3 * stored_settings[provenance.RATE], least_rate)}


def copy_settings(origin: Provenance, lm: Config[Any], dropout_prob: float) -> None:
    """Makes the config `lm` that of the encoder in `origin`, in all that a classifier has no knob for."""
    if is_open(origin):
        lm.set(cls=TransformerEncoder)
        set_dropout(lm, dropout_prob)
    _copy_settings(provenance.unrolled(origin.settings), lm, "model.lm_tpl")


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
            is_kept = name in _KEPT or settings.bears_on_predictions(stored_settings, field_path)
            if field_path in _SET_BY_KNOBS or not is_kept:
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

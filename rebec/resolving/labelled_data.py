"""Makes `--exp=hf:NAME` a classifier, if NAME is an encoder and the data has labels."""

import contextlib
import logging
from typing import Any

from rebec.core.errors import ConfigError
from rebec.data import files
from rebec.data.row_formats.framed_text import first_record_with
from rebec.experiments import values
from rebec.experiments.base import BaseExperiment
from rebec.experiments.classifier import OpenClassifier
from rebec.experiments.encoders import EncoderExperiment
from rebec.experiments.knobs import is_knob, knob_declarations, knob_names, raw_knob
from rebec.resolving.overrides import Overrides

_log = logging.getLogger(__name__)


def suited_to_data(experiment: BaseExperiment, overrides: Overrides) -> BaseExperiment:
    """Returns a classifier on the encoder if `experiment` is an encoder's `hf:NAME` and has labels to learn.

    Any other experiment is returned as it is, and so is a user's subclass, whose knobs and methods are for masks.
    """
    members = vars(type(experiment))
    if not isinstance(experiment, EncoderExperiment) or "__source__" not in members:
        return experiment
    if not _classifies(experiment, overrides):
        return experiment
    kept = {name: members[name] for name in ("__module__", "INIT_FROM", "TOKENIZER")}
    knobs = {name: value for name, value in vars(experiment).items() if is_knob(name)}
    return type(type(experiment).__name__, (OpenClassifier,), kept)(**knobs)


def _classifies(encoder: EncoderExperiment, overrides: Overrides) -> bool:
    if overrides.run and overrides.run.has_settings:  # A run keeps its task, even if its data has gone.
        return "model.class_names" in overrides.run.settings
    label_field = _knob(encoder, overrides, "LABEL_FIELD")
    if label_field is None:
        return False
    only_for_classifiers = {*knob_names(OpenClassifier)} - {*knob_names(encoder)} | {"LABELS", "LABEL_FIELD"}
    if only_for_classifiers & {*overrides.settings, *vars(encoder)}:
        return True
    data = _knob(encoder, overrides, "TRAIN_DATA")
    with contextlib.suppress(ConfigError, TypeError):  # Data that names no readable file is left to the inputs.
        if record := first_record_with([label_field, f"{label_field}s"], files.find(files.entries(data)[:1])[:1]):
            _log.info("%s has a label, so this is a classifier. To fill masks, set LABEL_FIELD=None.", record.where)
            return True
    return False


def _knob(experiment: BaseExperiment, overrides: Overrides, name: str) -> Any:
    if name not in overrides.settings:
        return raw_knob(experiment, name)
    return values.parse(overrides.settings[name], knob_declarations(experiment)[name][1], name)

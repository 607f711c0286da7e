"""Refuses a field for evaluation that is set on the training input, and a field for training on an evaluation input."""

from collections.abc import Sequence

import fiddle as fdl

from rebec.core import tags
from rebec.core.config import Config
from rebec.core.config_trees import are_same, config_fields
from rebec.core.errors import ConfigError
from rebec.data.base import BaseInput


def check(train_input: Config[BaseInput], eval_inputs: Sequence[Config[BaseInput]]) -> None:
    """Raises for the first field that is set on an input that does not read it.

    A value that the other kind of input has too is accepted, since Pax's files build both kinds in one function.
    """
    _check_input(train_input, tags.EvaluationOnly, eval_inputs, "an evaluation input")
    for config in eval_inputs:
        _check_input(config, tags.TrainingOnly, [train_input], "the training input")


def _check_input(
    config: Config[BaseInput], tag: type[fdl.Tag], others: Sequence[Config[BaseInput]], reader: str
) -> None:
    for name, value in config_fields(config).items():
        if tag not in fdl.get_tags(config, name):
            continue
        is_off = value is None or value is False or are_same(value, getattr(config.cls, name, None))
        if not is_off and not any(are_same(value, config_fields(other).get(name)) for other in others):
            raise ConfigError(
                f"{name}={value} of the input {config.name} has no effect: only {reader} reads it. "
                "Set it there, or leave it out."
            )

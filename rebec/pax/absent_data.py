"""Text in place of the inputs that Pax reads through SeqIO, TFDS or Lingvo."""

import re
from collections.abc import Sequence
from typing import Any

from rebec.core.advice import option
from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.data import tokenizers
from rebec.data.base import outline
from rebec.data.row_formats import Rows
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import replace_value
from rebec.pax.stand_ins import StandIn
from rebec.trainer import BaseInput, TextInput

_SEQIO_FIELD = re.compile(
    r"(AbsentData|TextInput) has no field '(mixture_name|mixture_or_task|split_name|task_feature_lengths|"
    r"feature_converter|shuffle|shuffle_buffer_size|repeat|use_cached|num_batches_to_skip|drop_remainder)'"
)
_ANSWERS = {"TRUE_TOKEN": "yes", "FALSE_TOKEN": "no"}


class AbsentData(TextInput):
    """A placeholder for a Pax input that Rebec cannot read. Reading it raises, and asks for TRAIN_DATA.

    It has the shapes of its batches, which is enough to show or plan a job.
    """

    original: str = ""  # What the experiment reads in Pax.

    def join_job(self, evaluation: Sequence[Config[BaseInput]], vocab_limit: int | None) -> None:
        if not self.is_training:  # An evaluation of EVAL_DATA opens the training input too, but reads none of it.
            raise ConfigError(request_for(self.original))
        super().join_job(evaluation, vocab_limit)

    @property
    def sources(self) -> list[Rows]:
        raise ConfigError(request_for(self.original))


def request_for(original: str) -> str:
    """Returns the message that asks for files in place of Pax's data."""
    example = option("--fdl.TRAIN_DATA=data.jsonl")
    return f"Rebec cannot read {original}. Name text or example files in TRAIN_DATA instead, as in {example}."


def text_in_place_of(original: str, experiment: BaseExperiment) -> list[Config[BaseInput]]:
    """Returns the input configs that TRAIN_DATA and EVAL_DATA describe, in place of Pax's data `original`.

    An input without files becomes `AbsentData`, which asks for them instead of reading the built-in sample text.
    """
    configs = BaseExperiment.datasets(experiment)
    for config in configs:
        if outline(config).is_stand_in:
            config.set(cls=AbsentData, original=original)
    return configs


def datasets(mix_in: Any) -> list[Config[BaseInput]]:
    """The `datasets()` of Pax's mix-ins, which call `_dataset_common`. Their `_text_inputs` gives the configs."""
    _, *evaluation = mix_in._text_inputs()
    first = [mix_in._dataset_common(is_training=False)] if evaluation else []
    return [mix_in._dataset_common(is_training=True), *first, *evaluation[1:]]


def dataset_common(mix_in: Any, is_training: bool) -> Config[BaseInput]:
    """The `_dataset_common` of Pax's mix-ins: the config of the training input, or of the first evaluation input."""
    train, *evaluation = mix_in._text_inputs()
    if not (is_training or evaluation):
        raise ConfigError("_dataset_common has no evaluation input to give. Name its data in EVAL_DATA.")
    return train if is_training else evaluation[0]


def is_for_seqio(error: Exception) -> bool:
    """Returns whether the error comes from code that takes a text input for the SeqIO input that it replaces."""
    return bool(_SEQIO_FIELD.match(str(error)))


def first_id(experiment: BaseExperiment, word: str) -> int:
    return int(tokenizers.load(experiment._added("TOKENIZER")).encode(word)[0])


def fill_in_answers(experiment: BaseExperiment) -> None:
    """Takes the ids of BoolQ's answers from TOKENIZER, where the user's file asks a SeqIO vocabulary for them."""
    if all(isinstance(getattr(type(experiment), knob, None), StandIn) for knob in _ANSWERS):
        for knob in _ANSWERS.keys() - vars(experiment).keys():
            replace_value(experiment, knob, first_id(experiment, _ANSWERS[knob]))

"""Text in place of the inputs that Pax reads through SeqIO, TFDS or Lingvo."""

from collections.abc import Sequence

from rebec.core.advice import option
from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.data.base import outline
from rebec.data.row_formats import Rows
from rebec.experiments.base import BaseExperiment
from rebec.trainer import BaseInput, TextInput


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

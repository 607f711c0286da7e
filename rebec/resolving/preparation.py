"""Does the slow work of a job ahead of its run: it downloads the initial weights, and tokenises the data."""

from typing import NamedTuple

from rebec.core.errors import ConfigError
from rebec.data.base import Prepared, outline
from rebec.resolving import pretrained
from rebec.runs.directory import RunDirectory
from rebec.trainer.job import Job


class Preparation(NamedTuple):
    """What `prepare` has put into the caches."""

    fetched: str | None  # The name of the weights that are now in the Hugging Face cache.
    sets: dict[str, Prepared]  # The tokenized data of each input by its name, with the training input first.


def prepare(job: Job, run: RunDirectory, workers: int | None = None) -> Preparation:
    """Downloads the initial weights, tokenises the data in `workers` processes, and checks it as the run would.

    It builds no input that has nothing to tokenise.
    """
    inputs = [job.open_input(config) for config in (job.train_input, *job.eval_inputs) if outline(config).tokenizer]
    fetched = job.task_config.train.init_from if pretrained.fetch(job, run) else None
    if not inputs and not fetched:
        raise ConfigError(f"{job.name} has inputs of its own, which use no token cache. There is nothing to prepare.")
    for source in inputs:
        source.bytes_to_tokenise()  # A wrong path in any set shows before hours are spent on the first.
    sets = {source.name: prepared for source in inputs if (prepared := source.fill_token_cache(workers))}
    return Preparation(fetched, sets)

"""Keeps a run from training on Rebec's built-in sample text when the user has other data in mind."""

from rebec.core import hub
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data.base import outline
from rebec.experiments.base import BaseExperiment
from rebec.pax import absent_data, importer
from rebec.resolving.overrides import Overrides
from rebec.trainer.job import Job


def check(experiment: BaseExperiment, job: Job, overrides: Overrides, tfds_data_dir: str | None = None) -> None:
    """Raises if the job would train on the built-in sample text, or on Rebec's mix-ins, in place of the user's data.

    A run that began on that text may still resume.
    """
    importer.refuse_replaced_mix_ins(type(experiment))
    if job.train_input.cls is absent_data.AbsentData:
        raise ConfigError(absent_data.request_for(job.train_input.original))
    if overrides.run is not None or not outline(job.train_input).is_stand_in:
        return
    if tfds_data_dir:
        cause = "Rebec does not read the TensorFlow datasets in --tfds_data_dir"
    elif str(job.task_config.train.init_from).startswith(hub.PREFIX):
        cause = "There is no data to fine-tune the open model on"
    else:
        return
    raise ConfigError(f"{cause}. Name text or example files, as in {option('--fdl.TRAIN_DATA=data.jsonl')}.")

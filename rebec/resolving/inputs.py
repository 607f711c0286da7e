"""The configs of a job's inputs: those that the experiment declares, with the flags applied."""

from typing import Any

from rebec.core.classes import is_shipped
from rebec.core.config import Config, adopted
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import knob_rank, raw_knob, reads
from rebec.layers import any_model
from rebec.resolving import overrides as overriding
from rebec.resolving import paths
from rebec.resolving.overrides import Overrides
from rebec.trainer import SingleTask


def of(
    experiment: BaseExperiment, task: Config[SingleTask], overrides: Overrides, processes: int
) -> tuple[Config[Any], list[Config[Any]]]:
    """Returns named and checked copies of the configs of the training input and of the evaluation inputs."""
    datasets = [adopted(config) for config in _datasets(experiment, task, overrides)]
    if built := [type(dataset).__name__ for dataset in datasets if not isinstance(dataset, Config)]:
        raise ConfigError(f"datasets() must return configs, such as rebec.Config({built[0]}, is_training=True).")
    train_input, *eval_inputs = datasets
    paths.edit_inputs(train_input, eval_inputs, overrides.settings)
    for config in (train_input, *eval_inputs):
        own_name = config.name or getattr(getattr(config, "input", None), "name", None)
        config.name = own_name or ("train" if config.is_training else "input")
        config.num_infeed_hosts = config.num_infeed_hosts or processes
        overriding.check_fields(config, config.name)
    names = [config.name for config in eval_inputs]
    if len({"train", *names}) <= len(names):
        raise ConfigError(
            f"The evaluation inputs need different names, other than train, but are called {', '.join(names)}."
        )
    return train_input, eval_inputs


def _datasets(experiment: BaseExperiment, task: Config[SingleTask], overrides: Overrides) -> list[Config[Any]]:
    """Returns the inputs' configs, the training input first. TRAIN_DATA replaces a `datasets()` that ignores it."""
    declared = [experiment.training_dataset(), *experiment.eval_datasets()]
    if "TRAIN_DATA" in reads(experiment).by_anyone or raw_knob(experiment, "TRAIN_DATA") is None:
        return declared
    lineage = type(experiment).__mro__
    definer = next(cls for cls in lineage if "datasets" in vars(cls))
    knob_is_later = is_shipped(definer) or knob_rank(experiment, "TRAIN_DATA") <= lineage.index(definer)
    is_shipped_model = isinstance(task.model, Config) and is_shipped(task.model.cls)
    reads_text = is_shipped_model or any_model.language_model(task.model) is not None
    run_keeps_input = overrides.has_stored("train_input", declared[0]) and "TRAIN_DATA" not in overrides.new_settings
    if knob_is_later and reads_text and not run_keeps_input:
        return BaseExperiment.datasets(experiment)
    return declared

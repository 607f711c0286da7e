"""An experiment that is given its configs, instead of building them from knobs."""

from collections.abc import Sequence
from typing import Any

import fiddle as fdl

from rebec.core.config import Config, adopted
from rebec.core.errors import ConfigError
from rebec.experiments import schedule_fitting
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_set_by_user
from rebec.trainer import BaseInput, SingleTask


class ParameterizedExperiment(BaseExperiment):
    """An experiment made of the configs of a task and its inputs. Without inputs, the data knobs describe them.

    It has Pax's name and fields.
    """

    _takes_fiddlers = False  # Whether fiddlers edit the whole of `_config`, as in Pax, and not only its task.

    def __init__(
        self,
        task: fdl.Config[SingleTask],
        training_dataset: fdl.Config[BaseInput] | None = None,
        eval_datasets: Sequence[fdl.Config[BaseInput]] = (),
        name: str = "",
    ) -> None:
        inputs = {"training_dataset": training_dataset, "eval_datasets": list(eval_datasets)}
        self._config: Config[Any] = adopted(Config(ParameterizedExperiment, task=task, name=name, **inputs))

    def task(self) -> Config[SingleTask]:
        task: Config[SingleTask] = adopted(self._config.task)
        return task

    def datasets(self) -> list[Config[BaseInput]]:
        training, evaluation = self._config.training_dataset, self._config.eval_datasets
        if training is None and not evaluation:
            return super().datasets()
        if training is None or not training.is_training or any(config.is_training for config in evaluation):
            raise ConfigError("training_dataset needs is_training=True, and the eval_datasets must not have it.")
        if is_set_by_user(self, "TRAIN_DATA"):
            raise ConfigError("This config has its own inputs. Set their fields, as in --fdl.train_input.paths=FILE.")
        return [training, *evaluation]


class SavedExperiment(ParameterizedExperiment):
    """The root of a config that `rebec show --to` has saved."""

    FIT_SCHEDULE = True

    def task(self) -> Config[SingleTask]:
        task = super().task()
        schedule_fitting.reopen(task.train.learner.optimizer.lr_schedule)
        return task

    def _default_length(self) -> int:
        return int(self._config.task.train.num_train_steps)

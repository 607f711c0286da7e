"""The experiment that trains any Flax module."""

import inspect
from typing import Any

import fiddle as fdl

from rebec.core.config import Config, adopted
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount
from rebec.data.arrays import ArrayInput
from rebec.experiments import added_knobs, defaults, inputs
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_set_by_user, raw_knob
from rebec.layers.flax_modules import FlaxModel, building
from rebec.layers.flax_modules.losses import Loss
from rebec.trainer import BaseInput, SingleTask


class FlaxExperiment(BaseExperiment):
    """Trains a Linen or NNX module on arrays, on a Grain dataset or on any other input.

    class Digits(FlaxExperiment):
        MODEL = rebec.Config(Net, width=32)
        TRAIN_DATA = rebec.Config(rebec.ArrayInput, arrays={"inputs": images, "labels": digits})
    """

    MODEL: Any = None  # The config of a Linen or NNX module, which is called on the batch's "inputs".
    LOSS: Loss = "cross_entropy"  # "cross_entropy" or "mse" against the batch's "labels", or a function of both.
    LEARNING_RATE: Amount = 1e-3  # The peak learning rate.
    WEIGHT_DECAY: Amount | None = 0.0  # The weight decay, which is multiplied by the learning rate.
    # The global norm to which gradients are clipped. 0 turns clipping off.
    CLIP_GRADIENT_NORM_TO_VALUE: Amount | None = 0.0
    TRAIN_DATA: Any  # The config of the training input, such as an ArrayInput or a GrainInput.
    OPTIMIZER = "adamw"
    DECAY_NORMS_AND_BIASES = False
    FIT_SCHEDULE = True
    WARMUP_STEPS = 100
    NUM_TRAIN_STEPS = 1000
    BATCH_SIZE = 32

    def __init__(self, **knobs: object) -> None:
        super().__init__(**knobs)
        if "MODEL" in knobs:
            self.MODEL = building.with_visible_defaults(knobs["MODEL"])

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.MODEL, fdl.Config) and "MODEL" in vars(cls):
            cls.MODEL = building.with_visible_defaults(cls.MODEL)

    def task(self) -> Config[SingleTask]:
        if self._was_lost("MODEL"):
            raise ConfigError("The run could not keep its MODEL. Define it in a subclass, and open the run with that.")
        if not isinstance(self.MODEL, fdl.Config):
            raise ConfigError(
                f"MODEL must be the config of a Linen or NNX module, such as rebec.Config(Net), not {self.MODEL!r:.60}."
            )
        loss: Any = None if self._was_lost("LOSS") else self.LOSS
        if inspect.ismethod(loss) and loss.__self__ is self:  # Python binds a function that the class holds.
            loss = loss.__func__
        task = Config(SingleTask, name="flax_task", model=Config(FlaxModel, module=adopted(self.MODEL), loss=loss))
        defaults.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        task.train.learner.optimizer.clip_gradient_norm_to_value = self.CLIP_GRADIENT_NORM_TO_VALUE
        return added_knobs.apply(self, task)

    def datasets(self) -> list[Config[BaseInput]]:
        for knob in inputs.DATA_KNOBS:
            data = raw_knob(self, knob)
            if data is not None and not inputs.holds_configs(data):
                raise ConfigError(
                    f"{knob} must be the config of an input, such as rebec.Config(rebec.ArrayInput, arrays=...) or "
                    "rebec.Config(rebec.GrainInput, dataset=...)."
                )
        # An input without arrays refuses to be read. Until then, a run that could not keep its arrays still loads.
        return self._inputs(self._added("TRAIN_DATA") or Config(ArrayInput))

    def _was_lost(self, knob: str) -> bool:
        """Returns whether the run being loaded could not save this knob's value, and the user has not set it anew."""
        run = vars(self).get("_run")
        unsaved = run.starts[-1]["unsaved"] if run else ()
        return f"the knob {knob}" in unsaved and not is_set_by_user(self, knob)

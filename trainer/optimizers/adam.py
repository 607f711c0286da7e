"""Pax's Adam."""

from typing import Annotated

import optax

from rebec.core.config import Config
from rebec.core.hints import Amount, Fraction
from rebec.core.tags import Inert
from rebec.layers import usage
from rebec.trainer.optimizers.base import BaseOptimizer, clip_by_rms


class Adam(BaseOptimizer):
    """AdamW, with each weight's update clipped by its root mean square."""

    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Amount = 1e-6
    epsilon_root: Amount = 0.0
    clip_threshold: float | None = 1.0
    weight_decay: Amount | None = 0.0
    sharded_adam: bool = True  # False is plain Adam, with neither the clipping nor the decay.
    maybe_inf_to_nan: Annotated[bool, Inert] = True  # This has no effect: the learner treats inf and NaN alike.

    @classmethod
    def HParamsA(cls) -> Config["Adam"]:
        return Config(cls, beta1=0.9, beta2=0.997, epsilon=1e-9)

    @classmethod
    def HParamsB(cls) -> Config["Adam"]:
        return Config(cls, beta1=0.9, beta2=0.98, epsilon=1e-9)

    def descent(self) -> optax.GradientTransformation:
        if not self.sharded_adam and self.weight_decay:
            usage.object_to(
                f"sharded_adam=False would drop weight_decay={self.weight_decay}. Leave sharded_adam True and set "
                "clip_threshold=None, or set the decay (WEIGHT_DECAY) to 0."
            )
        return optax.chain(
            optax.scale_by_adam(self.beta1, self.beta2, self.epsilon, self.epsilon_root),
            clip_by_rms(self.clip_threshold if self.sharded_adam else None),
            optax.scale_by_schedule(self.get_learning_rate),
            self.decay(lambda path: self.weight_decay if self.sharded_adam else None),
        )

"""Pax's stochastic gradient descent."""

import optax

from rebec.core.hints import Fraction
from rebec.trainer.optimizers.base import BaseOptimizer


class ShardedSgd(BaseOptimizer):
    """Optax's SGD, with optional momentum."""

    momentum: Fraction | None = None
    nesterov: bool = False

    def descent(self) -> optax.GradientTransformation:
        momentum = optax.trace(self.momentum, self.nesterov) if self.momentum else optax.identity()
        return optax.chain(momentum, optax.scale_by_schedule(self.get_learning_rate))

"""What all optimizers share. Each is a chain of Optax transformations, over one flat dict of weights by path."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from rebec.core.config import Configurable
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Lacking
from rebec.layers.weights import Weight, WeightHParamsCollection
from rebec.trainer.schedules import BaseSchedule


class BaseOptimizer(Configurable):
    """Subclasses give `descent`. The learner reads the two clipping fields."""

    learning_rate: Amount = 0.0
    lr_schedule: BaseSchedule | None = None
    clip_gradient_norm_to_value: Amount | None = 0.0
    clip_gradient_single_norm_to_value: Amount | None = 0.0
    l1_regularizer_weight: Amount | None = None
    l2_regularizer_weight: Amount | None = None
    skip_lp_1d_vectors: bool = False
    decoupled_weight_decay: Amount | None = None
    ema_decay: Annotated[Any, Lacking("average exported weights")] = 0.0

    _undecayed: ClassVar[Collection[str]] = ()  # The paths that `exempting` was given.

    def __post_init__(self) -> None:
        if self.lr_schedule is None:
            raise ConfigError("The optimizer needs an lr_schedule, such as Constant.config().")
        if isinstance(self.lr_schedule, BaseSchedule):
            self.lr_schedule.check_rate(self.learning_rate)
        if self.clip_gradient_norm_to_value and self.clip_gradient_single_norm_to_value:
            raise ConfigError("Set only one of clip_gradient_norm_to_value and clip_gradient_single_norm_to_value.")
        if sum(map(bool, (self.l1_regularizer_weight, self.l2_regularizer_weight, self.decoupled_weight_decay))) > 1:
            raise ConfigError(
                "Set only one of l1_regularizer_weight, l2_regularizer_weight and decoupled_weight_decay."
            )

    def get_learning_rate(self, step: ArrayLike) -> Array:
        assert self.lr_schedule is not None
        return self.learning_rate * self.lr_schedule.value_at(step)

    def exempting(self, paths: Collection[str]) -> Self:
        """Returns a copy under which these weights neither decay nor are penalised."""
        optimizer = copy.copy(self)
        vars(optimizer)["_undecayed"] = paths
        return optimizer

    def check(self, weights: Mapping[str, Weight]) -> None:
        """Refuses to train these weights if that would go wrong. It is called before anything is compiled."""

    def couples(self, weights: Mapping[str, Weight]) -> bool:
        """Whether one weight's update depends on other weights, so that one call must get them all."""
        return False

    def gradient_point(self, params: dict[str, Array], state: optax.OptState) -> dict[str, Array]:
        """From the weights that are evaluated and saved to those at which the gradient is taken."""
        return params

    def evaluation_point(self, params: dict[str, Array], state: optax.OptState) -> dict[str, Array]:
        """The inverse of `gradient_point`."""
        return params

    def descent(self) -> optax.GradientTransformation:
        """From gradients to the amounts to subtract."""
        raise NotImplementedError

    def descent_of(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        """In place of `descent`, for an optimizer that needs to know what each weight is."""
        return self.descent()

    def transformation(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        """From clipped gradients to the amounts to add."""

        def is_regularized(path: str) -> bool:
            is_marked = WeightHParamsCollection.SKIP_LP_REGULARIZATION in (weights[path].hparams.collections or ())
            return not is_marked and path not in self._undecayed

        def penalized(path: str, grad: Array, weight: Array, rate: Array) -> Array:
            if not is_regularized(path) or (self.skip_lp_1d_vectors and weight.ndim <= 1):
                return grad
            l1, l2 = self.l1_regularizer_weight, self.l2_regularizer_weight
            return grad + l1 * jnp.sign(weight) if l1 else grad + l2 * weight if l2 else grad

        decay = self.decay(lambda path: self.decoupled_weight_decay if is_regularized(path) else None)
        return optax.chain(self.for_each_weight(penalized), self.descent_of(weights), decay, optax.scale(-1))

    def decay(self, strength_of: Callable[[str], float | None]) -> optax.GradientTransformation:
        """Adds the learning rate times `strength_of(path)` times the weight, unless the weight is exempt."""

        def decayed(path: str, update: Array, weight: Array, rate: Array) -> Array:
            strength = None if path in self._undecayed else strength_of(path)
            return update + rate * strength * weight if strength else update

        return self.for_each_weight(decayed)

    def for_each_weight(self, fn: Callable[[str, Array, Array, Array], Array]) -> optax.GradientTransformation:
        """Replaces each update by `fn(path, update, weight, learning rate)`."""

        def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            rate = self.get_learning_rate(state.count)
            updates = {path: fn(path, update, params[path], rate) for path, update in updates.items()}
            return updates, optax.ScaleByScheduleState(state.count + 1)

        return optax.GradientTransformation(lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update)


def updates_made(state: optax.OptState) -> Array:
    """The step that schedules read, which lags the run's after a skipped step. The chain's first link counts it."""
    return jnp.ravel(jax.tree.leaves(state)[0])[0]


def clip_by_rms(threshold: float | None) -> optax.GradientTransformation:
    return optax.clip_by_block_rms(threshold) if threshold and threshold > 0 else optax.identity()

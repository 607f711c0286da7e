"""Pax's optimizers, as chains of Optax transformations. Weights come as one flat dict, by path."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from rebec.layers.config import Config, Configurable
from rebec.layers.errors import ConfigError
from rebec.layers.hints import Amount, Fraction, Lacking
from rebec.layers.weights import Weight, WeightHParamsCollection
from rebec.trainer import adafactor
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

    def __post_init__(self) -> None:
        if self.lr_schedule is None:
            raise ConfigError("The optimizer needs an lr_schedule, such as Constant.config().")
        if self.clip_gradient_norm_to_value and self.clip_gradient_single_norm_to_value:
            raise ConfigError("Set only one of clip_gradient_norm_to_value and clip_gradient_single_norm_to_value.")
        if sum(map(bool, (self.l1_regularizer_weight, self.l2_regularizer_weight, self.decoupled_weight_decay))) > 1:
            raise ConfigError(
                "Set only one of l1_regularizer_weight, l2_regularizer_weight and decoupled_weight_decay."
            )

    def get_learning_rate(self, step: ArrayLike) -> Array:
        assert self.lr_schedule is not None
        return self.learning_rate * self.lr_schedule.value_at(step)

    def descent(self) -> optax.GradientTransformation:
        """From gradients to the amounts to subtract."""
        raise NotImplementedError

    def transformation(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        """From clipped gradients to the amounts to add."""

        def is_regularized(path: str) -> bool:
            return WeightHParamsCollection.SKIP_LP_REGULARIZATION not in (weights[path].hparams.collections or ())

        def penalized(path: str, grad: Array, weight: Array, rate: Array) -> Array:
            if not is_regularized(path) or (self.skip_lp_1d_vectors and weight.ndim <= 1):
                return grad
            l1, l2 = self.l1_regularizer_weight, self.l2_regularizer_weight
            return grad + l1 * jnp.sign(weight) if l1 else grad + l2 * weight if l2 else grad

        decay = self.decay(lambda path: self.decoupled_weight_decay if is_regularized(path) else None)
        return optax.chain(self.for_each_weight(penalized), self.descent(), decay, optax.scale(-1))

    def decay(self, strength_of: Callable[[str], float | None]) -> optax.GradientTransformation:
        def decayed(path: str, update: Array, weight: Array, rate: Array) -> Array:
            strength = strength_of(path)
            return update + rate * strength * weight if strength else update

        return self.for_each_weight(decayed)

    def for_each_weight(self, fn: Callable[[str, Array, Array, Array], Array]) -> optax.GradientTransformation:
        """Replaces each update by `fn(path, update, weight, learning rate)`."""

        def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            rate = self.get_learning_rate(state.count)
            updates = {path: fn(path, update, params[path], rate) for path, update in updates.items()}
            return updates, optax.ScaleByScheduleState(state.count + 1)

        return optax.GradientTransformation(lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update)


def _clip_by_rms(threshold: float | None) -> optax.GradientTransformation:
    return optax.clip_by_block_rms(threshold) if threshold and threshold > 0 else optax.identity()


class Adam(BaseOptimizer):
    """AdamW, with each weight's update clipped by its root mean square. Every weight decays, norms and biases too."""

    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Amount = 1e-6
    epsilon_root: Amount = 0.0
    clip_threshold: float | None = 1.0
    weight_decay: Amount | None = 0.0
    sharded_adam: bool = True  # False is plain Adam, with neither the clipping nor the decay.
    maybe_inf_to_nan: bool = True  # Nothing depends on it: the learner treats the two alike.

    @classmethod
    def HParamsA(cls) -> Config["Adam"]:
        return Config(cls, beta1=0.9, beta2=0.997, epsilon=1e-9)

    @classmethod
    def HParamsB(cls) -> Config["Adam"]:
        return Config(cls, beta1=0.9, beta2=0.98, epsilon=1e-9)

    def descent(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_adam(self.beta1, self.beta2, self.epsilon, self.epsilon_root),
            _clip_by_rms(self.clip_threshold if self.sharded_adam else None),
            optax.scale_by_schedule(self.get_learning_rate),
            self.decay(lambda path: self.weight_decay if self.sharded_adam else None),
        )


class ShardedAdafactor(BaseOptimizer):
    """Adafactor over the last two dimensions of every matrix, with momentum that is stored in 8 bits by default."""

    decay_method: Literal["", "adam", "pow"] = ""
    decay_adam: Fraction = 0.0
    decay_pow: Amount = 0.0
    beta1: Fraction = 0.0
    clip_threshold: float | None = 1.0
    weight_decay: Amount | Mapping[str, float] | None = None  # Or by pattern, of which the last that matches counts.
    factored: bool = True
    sort_factored_second_moment_dims: bool = False  # Factors over the two longest dimensions instead.
    min_dim_size_to_factor: int = 128  # Read only with the previous field.
    epsilon1_grad_sq_reg: Amount = 1e-30
    multiply_by_parameter_scale: bool = False
    epsilon2_param_scale_reg: Amount = 1e-3
    quantized_dtype: Literal["int8", "int16", "bfloat16", "float32"] = "int8"
    layerwise_adaptation: bool = False
    exclude_from_layerwise_adaptation: Sequence[str] | None = None
    respect_skip_lp_regularization: bool = False
    per_var_learning_summary: Annotated[Any, Lacking("use grad_norm_individual_vars")] = False
    maybe_inf_to_nan: bool = True  # Nothing depends on it: the learner treats the two alike.

    @classmethod
    def HParamsAdamB(cls) -> Config["ShardedAdafactor"]:
        return Config(cls, beta1=0.9, decay_method="adam", decay_adam=0.98)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {"adam": self.decay_adam, "pow": self.decay_pow}.get(self.decay_method):
            raise ConfigError("ShardedAdafactor needs decay_method='adam' with decay_adam, or 'pow' with decay_pow.")
        if self.respect_skip_lp_regularization and self.weight_decay:
            raise ConfigError("weight_decay ignores respect_skip_lp_regularization. Use decoupled_weight_decay.")

    def descent(self) -> optax.GradientTransformation:
        by_weight_size = optax.scale_by_param_block_rms(self.epsilon2_param_scale_reg)
        return optax.chain(
            adafactor.scale_by_factored_rms(self._decay_rate, self._factored_axes, self.epsilon1_grad_sq_reg),
            _clip_by_rms(self.clip_threshold),
            optax.scale_by_schedule(self.get_learning_rate),  # Before the momentum, as in Pax.
            by_weight_size if self.multiply_by_parameter_scale else optax.identity(),
            adafactor.stored_momentum(self.beta1, jnp.dtype(self.quantized_dtype)) if self.beta1 else optax.identity(),
            self.decay(self._decay_strength),
            self.for_each_weight(self._adapted) if self.layerwise_adaptation else optax.identity(),
        )

    def _decay_rate(self, step: Array) -> Array:
        if self.decay_method == "pow":
            return 1 - step**-self.decay_pow
        return self.decay_adam * (1 - self.decay_adam ** (step - 1)) / (1 - self.decay_adam**step)

    def _factored_axes(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        if not self.factored or len(shape) < 2:
            return None
        if not self.sort_factored_second_moment_dims:
            return len(shape) - 1, len(shape) - 2
        longest, second, *_ = sorted(range(len(shape)), key=lambda axis: -shape[axis])
        return (longest, second) if shape[second] >= self.min_dim_size_to_factor else None

    def _decay_strength(self, path: str) -> float | None:
        if not isinstance(self.weight_decay, Mapping):
            return self.weight_decay
        matches = [value for pattern, value in self.weight_decay.items() if re.match(pattern, f"params/{path}")]
        return matches[-1] if matches else None

    def _adapted(self, path: str, update: Array, weight: Array, rate: Array) -> Array:
        """Rescales an update to the step size times the size of its weight."""
        if any(re.match(pattern, f"params/{path}") for pattern in self.exclude_from_layerwise_adaptation or ()):
            return update
        weight_rms, update_rms = (jnp.sqrt(jnp.square(x).mean()) for x in (weight, update))
        if self.multiply_by_parameter_scale:
            rate *= jnp.maximum(weight_rms, self.epsilon2_param_scale_reg)
        ratio = weight_rms / (update_rms / rate + self.epsilon1_grad_sq_reg)
        return update * jnp.where((weight_rms > 0) & (update_rms > 0) & (rate > 0), ratio, 1)

"""Pax's Adafactor, and the two parts of it that Optax lacks.

Statistics keep a reduced dimension with size 1, so that they broadcast, and are sharded like their weight.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Fraction, Lacking
from rebec.core.tags import Inert
from rebec.trainer.optimizers.base import BaseOptimizer, clip_by_rms

_Axes = tuple[int, int] | None  # The two axes over which a weight's statistics are factored, or None for no factoring.


class ShardedAdafactor(BaseOptimizer):
    """Adafactor over the last two dimensions of every matrix, with momentum that is stored in 8 bits by default."""

    decay_method: Literal["", "adam", "pow"] = ""
    decay_adam: Fraction = 0.0
    decay_pow: Amount = 0.0
    beta1: Fraction = 0.0
    clip_threshold: float | None = 1.0
    # One strength for all weights, or a strength for each regular expression on paths, where the last match wins.
    weight_decay: Amount | Mapping[str, float] | None = None
    factored: bool = True
    sort_factored_second_moment_dims: bool = False  # True factors over the two longest dimensions, not the last two.
    min_dim_size_to_factor: int = 128  # This applies only with sort_factored_second_moment_dims.
    epsilon1_grad_sq_reg: Amount = 1e-30
    multiply_by_parameter_scale: bool = False
    epsilon2_param_scale_reg: Amount = 1e-3
    quantized_dtype: Literal["int8", "int16", "bfloat16", "float32"] = "int8"
    layerwise_adaptation: bool = False
    exclude_from_layerwise_adaptation: Sequence[str] | None = None
    respect_skip_lp_regularization: bool = False
    per_var_learning_summary: Annotated[Any, Lacking("use grad_norm_individual_vars")] = False
    maybe_inf_to_nan: Annotated[bool, Inert] = True  # This has no effect: the learner treats inf and NaN alike.

    @classmethod
    def HParamsAdamB(cls) -> Config["ShardedAdafactor"]:
        return Config(cls, beta1=0.9, decay_method="adam", decay_adam=0.98)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not getattr(self, f"decay_{self.decay_method}", None):
            raise ConfigError("ShardedAdafactor needs decay_method='adam' with decay_adam, or 'pow' with decay_pow.")
        if self.respect_skip_lp_regularization and self.weight_decay:
            raise ConfigError("weight_decay ignores respect_skip_lp_regularization. Use decoupled_weight_decay.")

    def descent(self) -> optax.GradientTransformation:
        by_weight_size = optax.scale_by_param_block_rms(self.epsilon2_param_scale_reg)
        # Patterns alone say which weights decay, so they override the exemptions.
        decaying = self.exempting(()) if isinstance(self.weight_decay, Mapping) else self
        return optax.chain(
            scale_by_factored_rms(self._decay_rate, self._factored_axes, self.epsilon1_grad_sq_reg),
            clip_by_rms(self.clip_threshold),
            optax.scale_by_schedule(self.get_learning_rate),  # As in Pax, the rate applies before the momentum.
            by_weight_size if self.multiply_by_parameter_scale else optax.identity(),
            stored_momentum(self.beta1, jnp.dtype(self.quantized_dtype)) if self.beta1 else optax.identity(),
            decaying.decay(self._decay_strength),
            self.for_each_weight(self._adapt_layerwise) if self.layerwise_adaptation else optax.identity(),
        )

    def _decay_rate(self, step: Array) -> Array:
        if self.decay_method == "pow":
            return 1 - step**-self.decay_pow
        return self.decay_adam * (1 - self.decay_adam ** (step - 1)) / (1 - self.decay_adam**step)

    def _factored_axes(self, shape: tuple[int, ...]) -> _Axes:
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

    def _adapt_layerwise(self, path: str, update: Array, weight: Array, rate: Array) -> Array:
        """Rescales an update to the step size times the size of its weight."""
        if any(re.match(pattern, f"params/{path}") for pattern in self.exclude_from_layerwise_adaptation or ()):
            return update
        weight_rms, update_rms = (jnp.sqrt(jnp.square(x).mean()) for x in (weight, update))
        if self.multiply_by_parameter_scale:
            rate *= jnp.maximum(weight_rms, self.epsilon2_param_scale_reg)
        ratio = weight_rms / (update_rms / rate + self.epsilon1_grad_sq_reg)
        return update * jnp.where((weight_rms > 0) & (update_rms > 0) & (rate > 0), ratio, 1)


class SecondMoments(NamedTuple):
    """The state of `scale_by_factored_rms`."""

    steps: Array
    moments: PyTree  # For each weight: {"rows": ..., "columns": ...} if it is factored, else {"all": ...}.


def scale_by_factored_rms(
    decay: Callable[[Array], Array], factored_axes: Callable[[tuple[int, ...]], _Axes], epsilon: float
) -> optax.GradientTransformation:
    """Divides gradients by the root of a running mean of g², which for a matrix is kept only by row and by column.

    `decay(step)` gives the running mean's decay rate, with steps counted from 1.
    """

    def statistics(square: Array) -> dict[str, Array]:
        axes = factored_axes(square.shape)
        if axes is None:
            return {"all": square}
        return {"rows": square.mean(axes[0], keepdims=True), "columns": square.mean(axes[1], keepdims=True)}

    def scaled(grad: Array, moments: dict[str, Array]) -> Array:
        axes = factored_axes(grad.shape)
        if axes is None:
            return grad * jax.lax.rsqrt(moments["all"])
        last_axis = max(set(range(grad.ndim)) - {axes[0]})
        rows = moments["rows"] / moments["rows"].mean(last_axis, keepdims=True)
        # The roots are taken separately, because rows · columns would underflow where the gradient is zero.
        return grad * jax.lax.rsqrt(rows) * jax.lax.rsqrt(moments["columns"])

    def init(params: PyTree) -> SecondMoments:
        moments = _zeros(statistics, params)
        return SecondMoments(jnp.zeros((), jnp.int32), moments)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, SecondMoments]:
        rate = decay(state.steps.astype(jnp.float32) + 1)
        fresh = jax.tree.map(lambda grad: statistics(jnp.square(grad) + epsilon), grads)
        moments = jax.tree.map(lambda old, new: rate * old + (1 - rate) * new, state.moments, fresh)
        return jax.tree.map(scaled, grads, moments), SecondMoments(state.steps + 1, moments)

    return optax.GradientTransformation(init, update)


class Momentum(NamedTuple):
    """The state of `stored_momentum`."""

    momentum: PyTree  # For each weight: {"code": ..., "scale": ...} if it is quantized, else {"code": ...}.


def stored_momentum(beta: float, dtype: DTypeLike) -> optax.GradientTransformation:
    """Replaces updates by their running mean, with no bias correction, and stores the mean in `dtype`.

    An integer dtype quantizes the stored mean. The step itself uses the mean before rounding.
    """

    def encode(x: Array) -> dict[str, Array]:
        if x.ndim == 0:
            return {"code": x.astype(jnp.float32)}
        if not jnp.issubdtype(dtype, jnp.integer):
            return {"code": x.astype(dtype)}
        scale = jnp.abs(x).max(axis=0, keepdims=True) / jnp.iinfo(dtype).max
        return {"code": jnp.round(x / jnp.where(scale > 0, scale, 1)).astype(dtype), "scale": scale}

    def mix(update: Array, stored: dict[str, Array]) -> Array:
        momentum = stored["code"].astype(jnp.float32) * stored.get("scale", 1)
        return beta * momentum + (1 - beta) * update

    def init(params: PyTree) -> Momentum:
        return Momentum(_zeros(encode, params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, Momentum]:
        updates = jax.tree.map(mix, updates, state.momentum)
        return updates, Momentum(jax.tree.map(encode, updates))

    return optax.GradientTransformation(init, update)


def _zeros(slots: Callable[[Array], dict[str, Array]], params: PyTree) -> PyTree:
    """Returns zeros shaped like `slots(weight)` for each weight.

    Only shapes are computed, because XLA would reduce real zeros while compiling, which takes seconds for each matrix.
    """
    shapes = jax.tree.map(lambda weight: jax.eval_shape(slots, jax.ShapeDtypeStruct(weight.shape, jnp.float32)), params)
    return jax.tree.map(jnp.zeros_like, shapes)

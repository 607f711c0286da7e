"""Pax's distributions of initial weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from rebec.core.errors import ConfigError, did_you_mean


class Fans(NamedTuple):
    """A weight's shape, with its fan-in and fan-out."""

    shape: tuple[int, ...]
    inputs: int
    outputs: int

    @classmethod
    def of(cls, shape: Sequence[int], in_axes: Sequence[int] | None, out_axes: Sequence[int] | None) -> "Fans":
        """Computes the fans over the given axes. Without axes, leading sizes count in both, as for a convolution."""
        if in_axes is None or out_axes is None:
            rank = len(shape)
            if rank > 1:
                in_axes = range(rank - 1)
                out_axes = [*range(rank - 2), -1]
            else:
                in_axes = out_axes = range(rank)
        return cls(tuple(shape), math.prod(shape[i] for i in in_axes), math.prod(shape[i] for i in out_axes))


_DISTRIBUTIONS: dict[str, Callable[[PRNGKeyArray, tuple[int, ...]], Array]] = {
    "constant": lambda key, shape: jnp.ones(shape),
    "gaussian": jax.random.normal,
    "uniform": lambda key, shape: jax.random.uniform(key, shape, minval=-1),
    "truncated_gaussian": lambda key, shape: jax.random.truncated_normal(key, -2, 2, shape),
}

# Each method names a distribution and a size. Its values are the distribution's, times scale / √size.
_METHODS: dict[str, tuple[str, Callable[[Fans], float]]] = {
    **{name: (name, lambda fans: 1) for name in _DISTRIBUTIONS},
    "gaussian_sqrt_dim": ("gaussian", lambda fans: fans.shape[0]),
    "uniform_sqrt_dim": ("uniform", lambda fans: fans.shape[0]),
    "truncated_gaussian_sqrt_dim": ("truncated_gaussian", lambda fans: fans.shape[0]),
    "gaussian_sqrt_fanin": ("gaussian", lambda fans: fans.inputs),
    "truncated_gaussian_sqrt_fanin": ("truncated_gaussian", lambda fans: fans.inputs),
    "gaussian_sqrt_fanout": ("gaussian", lambda fans: fans.outputs),
    "truncated_gaussian_sqrt_fanout": ("truncated_gaussian", lambda fans: fans.outputs),
    "gaussian_sqrt_fanavg": ("gaussian", lambda fans: (fans.inputs + fans.outputs) / 2),
    "uniform_sqrt_fanavg": ("uniform", lambda fans: (fans.inputs + fans.outputs) / 6),
    "xavier": ("uniform", lambda fans: (fans.inputs + fans.outputs) / 6),
    "uniform_unit_scaling": ("uniform", lambda fans: math.prod(fans.shape[:-1]) / 3),
}


def _constructor(method: str) -> "staticmethod[..., WeightInit]":
    return staticmethod(lambda scale=1.0: WeightInit(method, scale))


@dataclasses.dataclass(frozen=True)
class WeightInit:
    """A distribution and its scale, such as `WeightInit.Gaussian(0.02)`."""

    method: str
    scale: float

    Constant = _constructor("constant")
    Gaussian = _constructor("gaussian")
    Uniform = _constructor("uniform")
    TruncatedGaussian = _constructor("truncated_gaussian")
    Xavier = _constructor("xavier")
    GaussianSqrtDim = _constructor("gaussian_sqrt_dim")
    UniformSqrtDim = _constructor("uniform_sqrt_dim")
    TruncatedGaussianSqrtDim = _constructor("truncated_gaussian_sqrt_dim")
    GaussianSqrtFanIn = _constructor("gaussian_sqrt_fanin")
    GaussianSqrtFanOut = _constructor("gaussian_sqrt_fanout")
    TruncatedGaussianSqrtFanIn = _constructor("truncated_gaussian_sqrt_fanin")
    TruncatedGaussianSqrtFanOut = _constructor("truncated_gaussian_sqrt_fanout")
    GaussianSqrtFanAvg = _constructor("gaussian_sqrt_fanavg")
    UniformSqrtFanAvg = _constructor("uniform_sqrt_fanavg")
    UniformUnitScaling = _constructor("uniform_unit_scaling")

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise ConfigError(f"No initializer is named {self.method!r}.{did_you_mean(self.method, _METHODS)}")

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def sample(self, key: PRNGKeyArray, fans: Fans, dtype: DTypeLike) -> Array:
        """Returns initial values with the shape `fans.shape`."""
        distribution, size_of = _METHODS[self.method]
        values = _DISTRIBUTIONS[distribution](key, fans.shape)
        scale = self.scale / math.sqrt(size_of(fans))
        return (values * scale).astype(dtype)


# The odd scale distinguishes the default, which a child replaces with its parent's initializer, from Xavier(1.0).
DEFAULT_INIT = WeightInit.Xavier(1.000001)

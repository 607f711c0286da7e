"""Activation functions, as layers so that a template can hold one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rebec.layers.base import BaseLayer


class BaseActivation(BaseLayer):
    """The base of elementwise activations. A template such as `activation_tpl` holds a subclass's config."""

    def __call__(self, inputs: Array) -> Array:
        raise NotImplementedError


class Identity(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return inputs


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# The slope is read from the output, which the next matmul keeps anyway. So the input need not be stored, and a GPU can
# fuse the ReLU into the previous matmul. The test is `!= 0` because XLA would turn `> 0` back into a test of the input.
_relu.defjvps(lambda tangent, output, _: jnp.where(output != 0, tangent, 0))


class ReLU(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return _relu(inputs)


class ReLU6(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.relu6(inputs)


class SquaredReLU(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return _relu(inputs) ** 2


class CubedReLU(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return _relu(inputs) ** 3


class LeakyReLU(BaseActivation):
    negative_slope: float = 0.01

    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.leaky_relu(inputs, self.negative_slope)


class ELU(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.elu(inputs)


class Sigmoid(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.sigmoid(inputs)


class Tanh(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.tanh(inputs)


class SiLU(BaseActivation):
    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.silu(inputs)


class Swish(SiLU):
    """Another name for SiLU."""


class GELU(BaseActivation):
    """The Gaussian error linear unit, by default in its tanh approximation."""

    approximate: bool = True

    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.gelu(inputs, self.approximate)


class ExactGELU(GELU):
    """GELU computed with the error function instead of the tanh approximation."""

    approximate: bool = False

"""Norms over the last dimension. The split mappings `wt` and `out` can shard a norm over its features."""

from typing import Annotated

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from rebec.core.hints import Amount, DType, Natural
from rebec.core.tags import TrainingOnly
from rebec.layers.base import BaseLayer
from rebec.layers.initializers import WeightInit
from rebec.layers.kernels.norm import normalize
from rebec.layers.weights import WeightHParams, WeightHParamsCollection


class BaseNormalization(BaseLayer):
    dim: Natural = 0

    @nn.nowrap
    def create_vector(self, name: str, value: float, *collections: str) -> None:
        wt = self.weight_split_dims_mapping.wt
        init = WeightInit.Constant(value)
        hparams = WeightHParams(
            (self.dim,), init, collections=collections, tensor_split_dims_mapping=wt, dim_names=("model",)
        )
        self.create_variable(name, hparams)


class IdentityNorm(BaseNormalization):
    supports_cache = True

    def __call__(self, inputs: Float[Array, "... D"], paddings: Array | None = None) -> Float[Array, "... D"]:
        return inputs


class LayerNorm(BaseNormalization):
    """Computes (x - mean) / √(variance + ε) · (1 + scale) + bias. With `direct_scale`, the factor is `scale`."""

    epsilon: Amount = 1e-6
    use_scale: bool = True
    use_bias: bool = True
    direct_scale: bool = False
    reductions_in_fp32: Annotated[bool, TrainingOnly] = False

    supports_cache = True

    def setup(self) -> None:
        if self.use_scale:
            self.create_vector("scale", float(self.direct_scale), WeightHParamsCollection.SKIP_LP_REGULARIZATION)
        if self.use_bias:
            self.create_vector("bias", 0.0, WeightHParamsCollection.SKIP_LP_REGULARIZATION)

    def __call__(self, inputs: Float[Array, "... D"], paddings: Array | None = None) -> Float[Array, "... D"]:
        x = self.shard(inputs, self.activation_split_dims_mapping.out)
        scale = None
        if self.use_scale:
            scale = self.theta.scale if self.direct_scale else 1 + self.theta.scale
        inner_dtype = jnp.float32 if self.reductions_in_fp32 else x.dtype
        x = normalize(x, scale, centers=True, epsilon=self.epsilon, inner_dtype=inner_dtype, dtype=x.dtype)
        if self.use_bias:
            x += self.theta.bias
        return self.shard(x, self.activation_split_dims_mapping.out)


class RmsNorm(BaseNormalization):
    """Computes x / √(mean(x²) + ε) · scale. Without `direct_scale`, the factor is 1 + scale."""

    epsilon: Amount = 1e-6
    direct_scale: bool = True
    intermediate_dtype: Annotated[DType | None, TrainingOnly] = None

    supports_cache = True

    def setup(self) -> None:
        self.create_vector("scale", float(self.direct_scale))

    def __call__(self, inputs: Float[Array, "... D"], paddings: Array | None = None) -> Float[Array, "... D"]:
        inner_dtype = self.intermediate_dtype or inputs.dtype
        scale, dtype = self.theta.scale, self.fprop_dtype
        if not self.direct_scale:  # In bfloat16, adding 1 would round a scale below 0.004 away.
            dtype = self.intermediate_dtype or dtype
            scale = 1 + scale.astype(dtype)
        x = normalize(inputs, scale, centers=False, epsilon=self.epsilon, inner_dtype=inner_dtype, dtype=dtype)
        return self.shard(x.astype(self.fprop_dtype), self.activation_split_dims_mapping.out)


class RmsNormNoScale(BaseNormalization):
    """Computes x / √(mean(x²) + ε), with no weights."""

    epsilon: Amount = 1e-6

    supports_cache = True

    def __call__(self, inputs: Float[Array, "... D"], paddings: Array | None = None) -> Float[Array, "... D"]:
        return normalize(inputs, None, centers=False, epsilon=self.epsilon, inner_dtype=jnp.float32, dtype=inputs.dtype)

"""The children of an attention layer. B: batch, T: queries, S: keys, D: model width, N: heads, H: head width."""

import dataclasses
import math
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from rebec.core import sharding
from rebec.core.hints import Count, Natural
from rebec.core.tags import TrainingOnly
from rebec.layers import context
from rebec.layers.base import BaseLayer
from rebec.layers.initializers import WeightInit
from rebec.layers.weights import WeightHParams


class BaseProjection(BaseLayer):
    """Between the model's width and the heads. `wt` is given for [D, N, H], whatever shape is stored."""

    input_dim: Natural = 0
    num_heads: Natural = 0
    dim_per_head: Natural = 0
    use_bias: bool = True
    attention_combine_dims: bool = False  # Stores N and H as one dimension.

    @nn.nowrap
    def create(self, name: str, dim_names: tuple[str, ...], init: WeightInit | None = None) -> None:
        wt = self.weight_split_dims_mapping.wt
        sizes = {"qkv": 3, "model": self.input_dim, "heads": self.num_heads, "head": self.dim_per_head}
        if self.attention_combine_dims:
            sizes["heads"] *= self.dim_per_head
            dim_names = tuple(dim for dim in dim_names if dim != "head")
        if wt is not None and len(wt) == 3:  # Any other rank goes on as it is, to be refused with the weight's name.
            wt = [{"qkv": None, "model": wt[0], "heads": wt[1], "head": wt[2]}[dim] for dim in dim_names]
        shape = [sizes[dim] for dim in dim_names]
        hparams = WeightHParams(shape, init, tensor_split_dims_mapping=wt, dim_names=dim_names)
        self.create_variable(name, dataclasses.replace(hparams, products_per_token=float(name == "w")))

    @nn.nowrap
    def to_heads(self, x: Float[Array, "... D"], w: Array) -> Float[Array, "... N H"]:
        w = w.reshape(self.input_dim, self.num_heads, -1)
        return self.project(x, w, self.weight_split_dims_mapping.wt, self.activation_split_dims_mapping.out)


class AttentionProjection(BaseProjection):
    is_output_projection: bool = False
    use_nhd_shape: bool = False

    supports_cache = True

    def setup(self) -> None:
        heads_first = self.is_output_projection and self.use_nhd_shape
        self.create("w", ("heads", "head", "model") if heads_first else ("model", "heads", "head"))
        if self.use_bias:
            self.create("b", ("model",) if self.is_output_projection else ("heads", "head"), WeightInit.Constant(0.0))

    def __call__(self, inputs: Array, query_scale: Float[Array, " H"] | None = None) -> Array:
        if not self.is_output_projection:
            x = self.to_heads(inputs, _scaled(self.theta.w, query_scale))
            return x + _scaled(self.theta.b, query_scale).reshape(x.shape[-2:]) if self.use_bias else x
        w = jnp.moveaxis(self.theta.w, -1, 0) if self.use_nhd_shape else self.theta.w
        w = w.reshape(self.input_dim, self.num_heads, self.dim_per_head)
        wt, out = self.weight_split_dims_mapping.wt, self.activation_split_dims_mapping.out
        x = self.project(inputs, w, wt, out, dims=2, flip=True)
        return x + self.theta.b if self.use_bias else x


class CombinedQKVProjectionLayer(BaseProjection):
    """Query, key and value from one weight [3, D, N, H]."""

    supports_cache = True

    def setup(self) -> None:
        self.create("w", ("qkv", "model", "heads", "head"))
        if self.use_bias:
            self.create("b", ("qkv", "heads", "head"), WeightInit.Constant(0.0))

    def __call__(
        self, inputs: Float[Array, "... D"], query_scale: Float[Array, " H"] | None = None
    ) -> tuple[Array, ...]:
        query_w, *others = jnp.unstack(self.theta.w.reshape(3, self.input_dim, self.num_heads, self.dim_per_head))
        weights = [_scaled(query_w, query_scale), *others]
        if self._splits_heads(query_w.shape):  # One exchange, not three.
            outputs = jnp.split(self.to_heads(inputs, jnp.concatenate(weights, axis=-1)), 3, axis=-1)
        else:
            outputs = [self.to_heads(inputs, w) for w in weights]  # No strided slices to copy out.
        outputs = [checkpoint_name(x, "combined_qkv_proj") for x in outputs]
        if self.use_bias:
            query_b, *others = self.theta.b
            biases = [_scaled(query_b, query_scale), *others]
            outputs = [x + b.reshape(x.shape[-2:]) for x, b in zip(outputs, biases, strict=True)]
        return tuple(map(checkpoint_name, outputs, ("query_proj", "key_proj", "value_proj")))

    @nn.nowrap
    def _splits_heads(self, shape: tuple[int, ...]) -> bool:
        mesh = sharding.current_mesh()
        wt = None if mesh.empty else self.weight_split_dims_mapping.wt
        return sharding.num_shards(sharding.to_spec(wt, shape, mesh.axis_names, self.label)[1], mesh) > 1


def _scaled(weight: Array, scale: Float[Array, " H"] | None) -> Array:
    """The weight ends in H, or in N and H as one dimension."""
    if scale is None:
        return weight
    return (weight * jnp.tile(scale, weight.shape[-1] // scale.size)).astype(weight.dtype)


class PerDimScale(BaseLayer):
    """A learned scale for each dimension of a head, which starts at 1/√H."""

    dim: Natural = 0

    supports_cache = True

    def setup(self) -> None:
        self.create_variable("per_dim_scale", WeightHParams((self.dim,), WeightInit.Constant(0.0), dim_names=("head",)))

    def __call__(self, inputs: Float[Array, "... H"]) -> Float[Array, "... H"]:
        scale = jax.nn.softplus(self.theta.stored("per_dim_scale")) / (math.log(2) * math.sqrt(self.dim))
        return inputs * scale.astype(inputs.dtype)


class CausalDepthwiseConv1D(BaseLayer):
    """A weighted sum of each position and the few before it in its segment."""

    kernel_size: Count = 3
    hidden_dims: tuple[int, ...] = ()

    supports_cache = True

    def setup(self) -> None:
        wt, names = self.weight_split_dims_mapping.wt, ("heads", "head")
        for tap in range(self.kernel_size):
            init = WeightInit.Constant(0.5 / self.kernel_size if tap else 0.5)
            hparams = WeightHParams(
                self.hidden_dims, init, tensor_split_dims_mapping=wt, dim_names=names, products_per_token=0
            )
            self.create_variable(f"dconv_{tap}", hparams)

    def __call__(self, inputs: Float[Array, "B T N H"], segment_pos: Int[Array, "#B T"] | None = None) -> Array:
        (batch, length, *features), reach, cache = inputs.shape, self.kernel_size - 1, context.current().cache
        earlier = cache.recent(inputs, reach) if cache else jnp.zeros((batch, reach, *features), inputs.dtype)
        joined = jnp.concatenate([earlier, inputs], axis=1)
        outputs = inputs * self.theta.dconv_0
        for tap in range(1, self.kernel_size):
            is_in_segment = True if segment_pos is None else segment_pos[:, :, None, None] >= tap
            outputs += jnp.where(is_in_segment, joined[:, reach - tap :][:, :length], 0) * self.theta[f"dconv_{tap}"]
        return outputs


class RelativeBias(BaseLayer):
    """T5's learned bias by distance: one bucket for each short distance, and ever wider ones beyond."""

    num_heads: Count = 1
    relative_attention_num_buckets: Count = 32
    relative_attention_max_distance: Count = 128
    bidirectional: bool = False
    use_length_as_position: bool = True
    use_xavier_init: Annotated[bool, TrainingOnly] = False

    supports_cache = True

    def setup(self) -> None:
        shape = self.num_heads, self.relative_attention_num_buckets
        init = WeightInit.Xavier() if self.use_xavier_init else WeightInit.Gaussian(math.prod(shape) ** -0.5)
        self.create_variable("wrb", WeightHParams(shape, init, dim_names=("heads", "bucket"), products_per_token=0))

    def __call__(self, query_pos: Int[Array, "#B T"], key_pos: Int[Array, "#B S"]) -> Float[Array, "#B N T S"]:
        if self.use_length_as_position and not self.do_eval:
            query_pos, key_pos = jnp.arange(query_pos.shape[1])[None], jnp.arange(key_pos.shape[1])[None]
        distance = query_pos[:, :, None] - key_pos[:, None, :]
        buckets = self.relative_attention_num_buckets // (2 if self.bidirectional else 1)
        offset = jnp.where(distance < 0, buckets, 0) if self.bidirectional else 0
        distance = jnp.abs(distance) if self.bidirectional else jnp.maximum(distance, 0)
        exact = buckets // 2
        growth = jnp.log(jnp.maximum(distance, 1) / exact) / math.log(self.relative_attention_max_distance / exact)
        wide = jnp.minimum(exact + (growth * (buckets - exact)).astype(jnp.int32), buckets - 1)
        bucket = offset + jnp.where(distance < exact, distance, wide)
        return jnp.moveaxis(self.theta.stored("wrb")[:, bucket], 0, 1)

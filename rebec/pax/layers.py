"""Layers that only Pax's files name. B: batch, T: length, D: model width, N: heads, K: key heads, H: head width."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, SplitDims
from rebec.core.tags import Shape, TrainingOnly
from rebec.layers import DotProductAttention, LanguageModel, NestedMap, RotaryPositionalEmbedding
from rebec.layers.base import filled
from rebec.layers.models import DecoderHParams, Metrics


class SharedKeyAttention(DotProductAttention):
    """Attention in which runs of N / K query heads share a key and value head, with no learned scale for the query."""

    num_kv_heads: Annotated[Count, Shape] = 1
    internal_enable_per_dim_scale: bool = False  # Nothing reads this field, so turning it on is refused.

    supports_cache = True

    @property
    def _learns_query_scale(self) -> bool:
        return False

    def setup(self) -> None:
        if self.combine_qkv or self.dconv_qkv:
            raise ConfigError(f"{type(self).__name__} needs combine_qkv and dconv_qkv to be False, in {self.label}.")
        super().setup()

    @nn.nowrap
    def _is_headless(self, name: str) -> bool:
        """Returns whether the named projection has a single head, so that its weight is stored as [D, H]."""
        return name in ("key", "value") and self.num_kv_heads == 1

    @nn.nowrap
    def _headless_layout(self, wt: SplitDims, out: SplitDims) -> dict[str, Any]:
        """Returns the sharding fields of a single-head key or value projection.

        `wt` shards its weight as [D, ..., H], and `out` shards its output as [B, T, ..., H].
        """
        return {
            "attention_combine_dims": True,
            "matmul_3d": False,  # One head cannot be split.
            "wt": wt and [wt[0], wt[-1], None],
            "out": out and [out[0], out[1], None, out[-1]],
        }


class MultiQueryDotProductAttention(SharedKeyAttention):
    """Pax's multi-query attention."""

    class WeightSharding(DotProductAttention.WeightSharding):
        proj_headless: SplitDims = None  # A single key or value head, [D, H]. None takes the outer entries of `proj`.

    class ActivationSharding(DotProductAttention.ActivationSharding):
        blh: SplitDims = None  # A single head's keys and values, [B, T, H]. None takes those entries of `blnh`.

    supports_cache = True

    @nn.nowrap
    def _projection_layout(self, name: str) -> dict[str, Any]:
        if not self._is_headless(name):
            return super()._projection_layout(name)
        weights, activations = self.weight_split_dims_mapping, self.activation_split_dims_mapping
        return self._headless_layout(weights.proj_headless or weights.proj, activations.blh or activations.blnh)


class GroupedQueryAttention(SharedKeyAttention):
    """Pax's grouped-query attention. A split mapping that is None takes the one that DotProductAttention would use."""

    class WeightSharding(DotProductAttention.WeightSharding):
        dnh: SplitDims = None  # The projections' weights.
        dkh: SplitDims = None  # Those of the keys and values, if they differ.

    class ActivationSharding(DotProductAttention.ActivationSharding):
        btd: SplitDims = None  # The output.
        btnh: SplitDims = None  # The queries.
        bskh: SplitDims = None  # The keys and values.

    atten_temp: Amount = 1.0  # The query is divided by this, and by √H.
    rope_min_max_timescales: Sequence[float] | None = None  # A pair turns on rotary positions.

    supports_cache = True

    def __post_init__(self) -> None:
        if self.dim_per_head is None or not self.atten_temp:
            raise ConfigError("GroupedQueryAttention needs a dim_per_head (DIMS_PER_HEAD), and an atten_temp above 0.")
        if timescales := self.rope_min_max_timescales:
            if len(timescales) != 2:
                raise ConfigError(f"rope_min_max_timescales={timescales} must be a pair, such as (1, 10000).")
            rotation = filled(self.rotary_position_emb_tpl, min_timescale=timescales[0], max_timescale=timescales[1])
            vars(self).update(use_rotary_position_emb=True, rotary_position_emb_tpl=rotation)
        super().__post_init__()

    @nn.nowrap
    def _projection_layout(self, name: str) -> dict[str, Any]:
        weights, activations = self.weight_split_dims_mapping, self.activation_split_dims_mapping
        inherited = super()._projection_layout(name)
        wt = (name in ("key", "value") and weights.dkh) or weights.dnh or inherited["wt"]
        out = {"query": activations.btnh, "post": activations.btd}.get(name, activations.bskh) or inherited["out"]
        return self._headless_layout(wt, out) if self._is_headless(name) else {"wt": wt, "out": out}

    def _scale_query(self, query: Array) -> Array:
        return query * (self.head_dims**-0.5 / self.atten_temp)


class LLaMARotaryEmbedding(RotaryPositionalEmbedding):
    """Rotates each pair of elements 2i and 2i + 1 of a head, as the weights of the original LLaMA need."""

    supports_cache = True

    def __call__(
        self,
        inputs: Float[Array, "B T N H"],
        position: Int[Array, "#B T"] | None = None,
        segments: Int[Array, "#B T"] | None = None,
    ) -> Float[Array, "B T N H"]:
        if self.fraction != 1:
            raise ConfigError(f"LLaMARotaryEmbedding rotates whole heads. Set its fraction to 1, not {self.fraction}.")
        halves = jnp.concatenate([inputs[..., 0::2], inputs[..., 1::2]], axis=-1)
        evens, odds = jnp.split(super().__call__(halves, position, segments), 2, axis=-1)
        return jnp.stack([evens, odds], axis=-1).reshape(inputs.shape)


class CustomMetricsLM(LanguageModel):
    """A language model that also reports the accuracy of LAMBADA, as `acc_strict`, or of BoolQ, as `boolq_acc`."""

    eval_task: Annotated[Literal["lambada", "boolq"] | None, TrainingOnly] = None
    boolq_yn_tokens: Annotated[Any, TrainingOnly] = None  # The ids of "yes" and "no", in a list or an array.

    supports_cache = True

    def __post_init__(self) -> None:
        if self.eval_task == "lambada":
            vars(self).update(report_strict_acc=True)
        if self.eval_task == "boolq" and (self.boolq_yn_tokens is None or len(self.boolq_yn_tokens) != 2):
            raise ConfigError("eval_task='boolq' needs boolq_yn_tokens, the two ids of 'yes' and 'no'.")
        super().__post_init__()

    def compute_loss(self, predictions: NestedMap, input_batch: NestedMap) -> tuple[Metrics, dict[str, Any]]:
        metrics, per_example = super().compute_loss(predictions, input_batch)
        if self.eval_task == "boolq":
            yes, no = jnp.ravel(jnp.asarray(self.boolq_yn_tokens))
            lead_BT = predictions.logits[..., yes] - predictions.logits[..., no]
            is_right_BT = ((input_batch.labels == yes) & (lead_BT > 0)) | ((input_batch.labels == no) & (lead_BT < 0))
            weights_BT = self._weights(input_batch)
            rows = jnp.sum((weights_BT > 0).any(axis=-1))
            metrics["boolq_acc"] = jnp.sum(is_right_BT * weights_BT) / jnp.maximum(rows, 1), rows
        return metrics, per_example


class GreedyDecoderHParams(DecoderHParams):
    """Pax's settings for greedy decoding. Training does not read them."""

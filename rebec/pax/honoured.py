"""The private methods of Pax's that users' subclasses override and call, added to Rebec's classes.

Rebec's layers fuse these steps. A subclass that overrides one takes a path that goes through them one by one.
B: batch, T: queries, S: keys, D: model width, N: heads, H: head width.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from rebec.core.errors import ConfigError
from rebec.core.hints import SplitDims
from rebec.layers import (
    AttentionMask,
    BaseLayer,
    DotProductAttention,
    DotProductAttentionXL,
    Dropout,
    TransformerFeedForward,
    WeightHParamsCollection,
    context,
)
from rebec.layers.kernels import plain
from rebec.layers.kernels.matmul import einsum
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.weights import Weight
from rebec.pax.helpers import apply_mask_to_logits
from rebec.trainer.optimizers import BaseOptimizer, trees

_ATTENTION_STEPS = ("_dot_atten", "_atten_logits", "_cap_logits", "_shard_blnh")

# The methods that the patches below fall back on.
_fused_weigh_values = DotProductAttention._weigh_values
_fused_folds_query_scale = DotProductAttention._folds_query_scale
_fused_branch = TransformerFeedForward.branch
_own_transformation = BaseOptimizer.transformation


def _added_to(target: type) -> Callable[[type], type]:
    """Returns a decorator that copies the members of a class into `target`."""

    def add(patch: type) -> type:
        for name, member in vars(patch).items():
            if not name.startswith("__"):
                setattr(target, name, member)
        return patch

    return add


def _overridden(instance: object, names: tuple[str, ...], *bases: type) -> list[str]:
    """Returns the methods for which the instance's class has another definition than any of `bases`."""
    return [name for name in names if getattr(type(instance), name) not in [getattr(base, name) for base in bases]]


def _overridden_steps(layer: DotProductAttention) -> list[str]:
    steps = _overridden(layer, _ATTENTION_STEPS, DotProductAttention, DotProductAttentionXL)
    # The fused path asks dropout only for factors, which says too little about a layer with other maths.
    has_own_dropout = type(layer.atten_dropout).__call__ is not Dropout.__call__
    return [*steps, "dropout_tpl"] if has_own_dropout else steps


@_added_to(DotProductAttention)
class _Attention:
    @nn.nowrap
    def _folds_query_scale(self: Any, tokens: int) -> bool:
        return not _overridden_steps(self) and _fused_folds_query_scale(self, tokens)

    @nn.nowrap
    def _weigh_values(
        self: Any, heads: Operands, query_pos: Array, key_pos: Array, is_scaled: bool
    ) -> tuple[Array, Array]:
        steps = _overridden_steps(self)
        if not steps:
            return _fused_weigh_values(self, heads, query_pos, key_pos, is_scaled)
        subject = f"{type(self).__name__} has its own {steps[0]}"
        if self.kernel not in ("auto", "plain"):
            raise ConfigError(f"{subject}, which the kernel {self.kernel} cannot run. Set ATTENTION_KERNEL=auto.")
        if _overridden(self, ("add_position_terms",), DotProductAttention, DotProductAttentionXL):
            raise ConfigError(f"{subject}, so add_position_terms is never called. Add the terms in _atten_logits.")
        if not context.current().is_decoding:  # The planner then counts the memory of all the logits.
            case = Case.of(heads, self.atten_logit_cap, self.attention_extra_logit)
            context.current().report.attention_cases.add((case, "plain"))
        key, value = (plain.repeat_heads(x, self.num_heads) for x in (heads.key, heads.value))
        bias = None if self.relative_bias_tpl is None else self.relative_bias(query_pos, key_pos)
        return self._dot_atten(heads.query, key, value, jnp.asarray(heads.mask), bias)

    def _dot_atten(
        self: Any, query: Array, key: Array, value: Array, atten_mask: Array, relative_bias: Array | None = None
    ) -> tuple[Array, Array]:
        """Takes a query that is not yet scaled, and returns the context [B, T, N, H] and probabilities [B, N, T, S]."""
        query, key, value = map(self._shard_blnh, (query, key, value))
        logits_BNTS = self._atten_logits(self._scale_query(query), key)
        if relative_bias is not None:
            logits_BNTS += relative_bias
        if self.scale_logits_by_head_dims:
            logits_BNTS *= self.head_dims**-0.5
        logits_BNTS = apply_mask_to_logits(jnp.float32(self._cap_logits(logits_BNTS)), atten_mask)
        probs_BNTS = self.atten_dropout(plain.softmax(logits_BNTS, self.attention_extra_logit).astype(value.dtype))
        attended_BTNH = einsum("bnts,bsnh->btnh", probs_BNTS, value)
        if self.zero_fully_masked:
            allowed = AttentionMask.of(atten_mask, len(query), query.shape[1], key.shape[1]).allowed()
            attended_BTNH *= allowed.any(axis=-1).swapaxes(1, 2)[..., None]
        return self._shard_blnh(checkpoint_name(attended_BTNH, "context")), probs_BNTS

    def _atten_logits(self: Any, query: Array, key: Array) -> Array:
        return einsum("btnh,bsnh->bnts", query, key.astype(query.dtype), jnp.float32)

    def _cap_logits(self: Any, logits: Array) -> Array:
        return plain.soft_cap(logits, self.atten_logit_cap)

    def _shard_blnh(self: Any, x: Array) -> Array:
        return self.shard(x, self._projection_layout("query")["out"])


@_added_to(DotProductAttentionXL)
class _AttentionXL:
    def _atten_logits(self: Any, query: Array, key: Array) -> Array:
        query, distance_logits = self.add_distance_terms(query, key.shape[1])
        return _Attention._atten_logits(self, query, key) + distance_logits


@_added_to(TransformerFeedForward)
class _FeedForward:
    def branch(self: Any, x: Array, paddings: Array | None) -> Array:
        if not _overridden(self, ("_compute_ffns",), TransformerFeedForward):
            return _fused_branch(self, x, paddings)
        paddings_BT1 = None if paddings is None else jnp.asarray(paddings, x.dtype)[..., None]
        return self._compute_ffns(x, paddings_BT1, self.activation_split_dims_mapping.ffn0)

    def _compute_ffns(self: Any, inputs: Array, paddings: Array | None, ap_ff0: SplitDims = None) -> Array:
        """Takes normalized inputs and paddings [B, T, 1], and returns the second projection's output."""
        hidden = self.ffn_layer1(inputs)
        if self.use_gated_activation:
            hidden *= self.ffn_layer1_gate(inputs)
        hidden = self.shard(hidden, ap_ff0)
        if paddings is not None and not self.apply_padding_first:
            hidden *= (1 - paddings).astype(hidden.dtype)
        return checkpoint_name(self.ffn_layer2(self.relu_dropout(hidden)), "ffn2")


class ShardedGradientTransformation(NamedTuple):
    """Pax's form of an Optax transformation. Rebec shards the state like the weights, without the third function."""

    init: Callable[..., PyTree]
    update: Callable[..., tuple[PyTree, PyTree]]
    init_partition_spec: Callable[..., PyTree] | None = None


@_added_to(BaseOptimizer)
class _Optimizer:
    def transformation(self: Any, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        if not _overridden(self, ("_get_raw_grad_transformation",), BaseOptimizer):
            return _own_transformation(self, weights)
        optimizer = copy.copy(self)
        optimizer._weight_records = weights
        rule = trees.on_trees(optimizer._get_raw_grad_transformation(self.get_learning_rate))
        optimizer.descent_of = lambda weights: optax.chain(rule, optax.scale(-1))
        return _own_transformation(optimizer, weights)

    def _get_raw_grad_transformation(self: Any, lr: optax.Schedule) -> optax.GradientTransformation:
        """Returns this optimizer as an Optax transformation with the learning rate `lr(count)`."""
        optimizer = copy.copy(self)
        optimizer.get_learning_rate = lr
        rule = optax.chain(type(self).descent_of(optimizer, self._weight_records), optax.scale(-1))

        def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            updates, state = rule.update(trees.by_path(grads), state, trees.by_path(params))
            return trees.as_tree(updates), state

        return optax.GradientTransformation(lambda params: rule.init(trees.by_path(params)), update)


class _Fields:
    """A read-only view of a layer's fields."""

    def __init__(self, layer: BaseLayer) -> None:
        vars(self)["_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def __setattr__(self, name: str, value: object) -> None:
        raise ConfigError(f"self.hparams.{name} cannot be set. Set the field in the layer's config.")


@_added_to(BaseLayer)
class _Layer:
    hparams = property(_Fields)


@_added_to(WeightHParamsCollection)
class _Collections:
    # Pax combines such variables across the replicas of a `pmap`. One jitted step has a single copy of them.
    REQUIRES_MEAN_SYNC = "_requires_mean_sync"
    REQUIRES_SUM_SYNC = "_requires_sum_sync"

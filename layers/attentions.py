"""Multi-head attention. B: batch, T: queries, S: keys, D: model width, N: heads, H: head width."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from rebec.core import sharding
from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Fraction, Natural, SplitDims
from rebec.core.tags import Inert, Layout, Shape, TrainingOnly
from rebec.layers import context, patterns
from rebec.layers.attention_parts import (
    AttentionProjection,
    CausalDepthwiseConv1D,
    CombinedQKVProjectionLayer,
    PerDimScale,
)
from rebec.layers.base import BaseLayer
from rebec.layers.cache import MAX_POSITIONS
from rebec.layers.embeddings import PositionalEmbedding, RotaryPositionalEmbedding
from rebec.layers.initializers import WeightInit
from rebec.layers.kernels import attention, plain
from rebec.layers.kernels.choice import KernelName
from rebec.layers.kernels.matmul import einsum
from rebec.layers.kernels.operands import Operands
from rebec.layers.masks import AttentionMask, LayerWindows, mean_keys
from rebec.layers.stochastics import Dropout
from rebec.layers.weights import WeightHParams


class DotProductAttention(BaseLayer):
    """Multi-head attention: softmax(query·keyᵀ + bias)·value, with a scaled query and an output projection.

    It is cross attention when the keys and values come from another sequence than the queries.
    """

    class WeightSharding(BaseLayer.WeightSharding):
        proj: SplitDims = None  # The projections' weights, [D, N, H].
        dconv: SplitDims = None  # The convolutions' weights, [N, H].

    class ActivationSharding(BaseLayer.ActivationSharding):
        blnh: SplitDims = None  # The queries, keys and values, [B, T, N, H].
        bld: SplitDims = None  # The output, [B, T, D].

    input_dim: Natural = 0
    hidden_dim: Natural = 0
    num_heads: Count = 1
    num_kv_heads: Annotated[Count | None, Shape] = None  # Fewer than num_heads gives grouped-query attention.
    dim_per_head: Annotated[Count | None, Shape] = None

    use_bias: bool = True
    omits_output_bias: Annotated[bool, Shape] = False  # With `use_bias`, only queries, keys and values get biases.
    combine_qkv: bool = False
    proj_tpl: Config[Any] = template_field(AttentionProjection)
    combined_qkv_proj_tpl: Config[Any] = template_field(CombinedQKVProjectionLayer)
    output_proj_use_nhd_shape: bool = False
    internal_gshard_gaussian_init: Annotated[bool, TrainingOnly] = False

    internal_enable_query_scale: bool = True
    internal_enable_per_dim_scale: bool = True
    scale_query_by_dim_per_head: bool = False
    floors_query_width: bool = True  # Rounds hidden_dim / num_heads down, as Pax does. Runs of 1.0.0 have False.
    scale_logits_by_head_dims: bool = False
    query_scale_dims: Count | None = None  # Queries are divided by the square root of this, in place of a head's width.
    atten_logit_cap: float | None = 0.0

    # A query sees only the keys that are fewer than this many places away. A list is a pattern over the layers.
    sliding_window: Count | Sequence[Count | None] | None = None
    qk_norm_tpl: Config[Any] | None = template_field(None)  # A norm for queries and keys, before they are rotated.
    qk_norm_spans_heads: bool = False  # Whether that norm takes all heads together, instead of each head alone.
    clip_qkv: Amount | None = None  # The largest magnitude of queries, keys and values, after that norm.

    use_rotary_position_emb: bool = False
    rotary_position_emb_tpl: Config[Any] = template_field(RotaryPositionalEmbedding)
    cast_rotary_position_emb: bool = True
    rotary_layers: Sequence[bool] | None = None  # A pattern that says which layers rotate. With None, all do.
    # The longest timescale in layers with a window, which are then not scaled. With None, all layers rotate alike.
    window_rotary_base: Amount | None = None
    consolidate_rope_key_state: Annotated[bool, Inert] = False  # The cache always holds only the rotated keys.
    relative_bias_tpl: Config[Any] | None = template_field(None)
    dconv_qkv: bool = False
    dconv_kernel_size: Count = 3

    atten_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    dropout_tpl: Annotated[Config[Any], TrainingOnly] = template_field(Dropout)
    attention_extra_logit: float | None = None
    ln_tpl: Config[Any] | None = template_field(None)  # Pax's norm for queries and keys, after they are rotated.
    zero_fully_masked: bool = False
    kernel: Annotated[KernelName, Layout] = "auto"

    supports_cache = True

    @property
    def head_dims(self) -> int:
        if self.dim_per_head is None and self.hidden_dim % self.num_heads:
            raise ConfigError(f"NUM_HEADS={self.num_heads} must divide MODEL_DIMS={self.hidden_dim}, in {self.label}.")
        return self.dim_per_head or self.hidden_dim // self.num_heads

    @property
    def _learns_query_scale(self) -> bool:
        return self.internal_enable_query_scale and self.internal_enable_per_dim_scale

    def setup(self) -> None:
        head_dims = self.head_dims
        kv_heads = self.num_kv_heads or self.num_heads
        for name in ("sliding_window", "rotary_layers") if self.use_rotary_position_emb else ("sliding_window",):
            if not patterns.as_pattern(getattr(self, name)):
                raise ConfigError(f"{name.upper()}=[] has no entry for any layer. Give at least one, or None.")
        self._create_projections(kv_heads)
        if self.dconv_qkv:
            for name, heads in {"dconv_q": self.num_heads, "dconv_k": kv_heads, "dconv_v": kv_heads}.items():
                conv = Config(CausalDepthwiseConv1D, kernel_size=self.dconv_kernel_size, hidden_dims=(heads, head_dims))
                self.create_child(name, conv, wt=self.weight_split_dims_mapping.dconv)
        if self.use_rotary_position_emb:
            fields = {"embedding_dims": head_dims, "cast_as_fprop_dtype": self.cast_rotary_position_emb}
            self.create_child("rotary_position_emb", self.rotary_position_emb_tpl, **fields)
            if self.window_rotary_base is not None:
                local = {"max_timescale": self.window_rotary_base, "scaling": None}
                self.create_child("window_rotary_position_emb", self.rotary_position_emb_tpl, **fields, **local)
        if self.qk_norm_tpl is not None:
            for name, heads in {"query_norm": self.num_heads, "key_norm": kv_heads}.items():
                width = heads * head_dims if self.qk_norm_spans_heads else head_dims
                self.create_child(name, self.qk_norm_tpl, dim=width)
        if self.ln_tpl is not None:
            self.create_child("layer_norm_q", self.ln_tpl, dim=head_dims)
            self.create_child("layer_norm_k", self.ln_tpl, dim=head_dims)
        if self._learns_query_scale:
            self.create_child("per_dim_scale", Config(PerDimScale), dim=head_dims)
        if self.relative_bias_tpl is not None:
            self.create_child("relative_bias", self.relative_bias_tpl, num_heads=self.num_heads)
        self.create_child("atten_dropout", self.dropout_tpl, keep_prob=1 - self.atten_dropout_prob)

    @nn.nowrap
    def _create_projections(self, kv_heads: int) -> None:
        if self.num_heads % kv_heads or (self.combine_qkv and kv_heads != self.num_heads):
            raise ConfigError(
                f"{self.label}: num_kv_heads={kv_heads} must divide num_heads={self.num_heads}, with combine_qkv off."
            )
        shared = {"input_dim": self.input_dim, "dim_per_head": self.head_dims, "use_bias": self.use_bias}

        def create(name: str, heads: int, gshard_fan: int, **fields: object) -> None:
            if self.internal_gshard_gaussian_init:
                fields["params_init"] = WeightInit.Gaussian(gshard_fan**-0.5)
            self.create_child(name, self.proj_tpl, num_heads=heads, **self._projection_layout(name), **shared | fields)

        if self.combine_qkv:
            fields = shared | self._projection_layout("combined_qkv")
            self.create_child("combined_qkv", self.combined_qkv_proj_tpl, num_heads=self.num_heads, **fields)
        else:
            create("query", self.num_heads, self.input_dim * self.head_dims)
            create("key", kv_heads, self.input_dim)
            create("value", kv_heads, self.input_dim)
        output = {"is_output_projection": True, "use_nhd_shape": self.output_proj_use_nhd_shape}
        if self.use_bias and self.omits_output_bias:
            output["use_bias"] = False
        create("post", self.num_heads, self.num_heads * self.head_dims, **output)

    @nn.nowrap
    def _projection_layout(self, name: str) -> dict[str, Any]:
        """Returns the fields that say how the named projection is stored and sharded."""
        activations = self.activation_split_dims_mapping
        out = activations.bld if name == "post" else activations.blnh
        return {"wt": self.weight_split_dims_mapping.proj, "out": out}

    def __call__(
        self,
        query_vec: Float[Array, "B T D"],
        key_vec: Float[Array, "B S D"],
        value_vec: Float[Array, "B S D"],
        atten_mask: AttentionMask | Float[Array, "#B 1 #T S"] | None = None,
        query_segment_pos: Int[Array, "B T"] | None = None,
        key_segment_pos: Int[Array, "B S"] | None = None,
    ) -> tuple[Float[Array, "B T D"], Float[Array, "B N T keys"]]:
        """Returns the output and the probabilities, which a compiled program computes only if it uses them."""
        batch, queries, _ = query_vec.shape
        keys = key_vec.shape[1]
        query_pos = context.indices(queries) if query_segment_pos is None else query_segment_pos
        key_pos = context.indices(keys) if key_segment_pos is None else key_segment_pos
        cache = context.current().cache
        mask = self._windowed(AttentionMask.of(atten_mask, batch, queries, keys), MAX_POSITIONS if cache else keys)

        folds_query_scale = self._folds_query_scale(batch * queries)
        query, key, value = self._project_inputs(query_vec, key_vec, value_vec, folds_query_scale)
        if self.dconv_qkv:
            query = self.dconv_q(query, query_pos)
            key = self.dconv_k(key, key_pos)
            value = self.dconv_v(value, key_pos)
        if self.qk_norm_tpl is not None:
            query = self._normed(self.query_norm, query)
            key = self._normed(self.key_norm, key)
        if self.clip_qkv is not None:
            query, key, value = (jnp.clip(x, -self.clip_qkv, self.clip_qkv) for x in (query, key, value))
        if self.use_rotary_position_emb:
            query = self._rotated(query, query_pos, mask.segments)
            key = self._rotated(key, key_pos, mask.segments if mask.key_segments is None else mask.key_segments)
        if self.ln_tpl is not None:
            query = self.layer_norm_q(query)
            key = self.layer_norm_k(key)
        if cache:
            mapping = self.activation_split_dims_mapping.blnh
            key = cache.extend((*self.path, "key"), key, mask.window, mapping)
            value = cache.extend((*self.path, "value"), value, mask.window, mapping)
            key_pos = cache.held_positions(key.shape[1])
            mask = cache.mask(queries, key.shape[1], mask.window)

        windows = patterns.of_copies(mask.window_pattern, self.path)
        seen_keys = statistics.fmean(mean_keys(key.shape[1], mask.causal, window) for window in windows)
        context.current().report.attention_flops[self.path] = 4 * self.num_heads * self.head_dims * seen_keys
        heads = Operands(query, key, value, mask)
        attended_BTNH, probs_BNTS = self._weigh_values(heads, query_pos, key_pos, is_scaled=folds_query_scale)
        return checkpoint_name(self.post(attended_BTNH), "out_proj"), probs_BNTS

    @nn.nowrap
    def _windowed(self, mask: AttentionMask, keys: int) -> AttentionMask:
        """Returns the mask with this layer's window. One that spans all keys is dropped, so that more kernels serve."""
        if self.sliding_window is None:
            return mask
        longest = max(keys, mask.segments.shape[1])
        widths = [min(window or longest, mask.window or longest) for window in patterns.as_pattern(self.sliding_window)]
        pattern = tuple(width if width < longest else None for width in widths)
        options, index = patterns.choice(pattern)
        if index is None:
            return mask.replace(window=options[0])
        return mask.replace(window=None, by_layer=LayerWindows(index, options, pattern))

    @nn.nowrap
    def _normed(self, norm: BaseLayer, x: Float[Array, "B T N H"]) -> Float[Array, "B T N H"]:
        return norm(x.reshape(*x.shape[:2], -1)).reshape(x.shape) if self.qk_norm_spans_heads else norm(x)

    @nn.nowrap
    def _rotated(
        self, x: Float[Array, "B T N H"], position: Int[Array, "#B T"], segments: Array
    ) -> Float[Array, "B T N H"]:
        """Returns queries or keys with the rotary positions of this layer, which may have none."""

        def rotate(has_own_base: bool) -> Array:
            rotary = self.window_rotary_position_emb if has_own_base else self.rotary_position_emb
            if isinstance(rotary, RotaryPositionalEmbedding) and rotary.depends_on_length:
                return rotary(x, position, segments)
            return rotary(x, position)  # A user's class need not accept the segments.

        windows = patterns.as_pattern(self.sliding_window)
        has_own_base = [window is not None and self.window_rotary_base is not None for window in windows]
        layers = self.rotary_layers or [True]
        return patterns.select(layers, lambda rotates: patterns.select(has_own_base, rotate) if rotates else x)

    @nn.nowrap
    def _weigh_values(self, heads: Operands, query_pos: Array, key_pos: Array, is_scaled: bool) -> tuple[Array, Array]:
        """Returns each query's weighted sum of the values, and the probabilities that weigh them."""
        query, key, value, mask, *_ = heads
        if not is_scaled:
            query = self._scale_query(query)
        query, bias = self.add_position_terms(query, query_pos, key_pos)
        if self.scale_logits_by_head_dims:
            query = query * self.head_dims**-0.5
            if bias is not None:
                bias = bias * self.head_dims**-0.5

        batch, queries, *_ = query.shape
        dropout = self._dropout_factors((batch, self.num_heads, queries, key.shape[1]), value.dtype)
        operands = Operands(query.astype(value.dtype), key.astype(value.dtype), value, mask, bias, dropout)
        return self._attend(operands), plain.probabilities(operands, self.atten_logit_cap, self.attention_extra_logit)

    def add_position_terms(
        self, query: Float[Array, "B T N H"], query_pos: Int[Array, "#B T"], key_pos: Int[Array, "#B S"]
    ) -> tuple[Float[Array, "B T N H"], Float[Array, "#B #N #T S"] | None]:
        """Returns the query to multiply with the keys, and the bias to add to the resulting logits, if there is one."""
        if self.relative_bias_tpl is None:
            return query, None
        return query, self.relative_bias(query_pos, key_pos)

    @nn.nowrap
    def _project_inputs(
        self, query_vec: Array, key_vec: Array, value_vec: Array, scales_query: bool
    ) -> tuple[Array, Array, Array]:
        # A user's projection class need not accept `query_scale`, so the argument is passed only when it is used.
        scaling = {"query_scale": self._scale_query(jnp.ones(self.head_dims))} if scales_query else {}
        if self.combine_qkv and not (query_vec is key_vec is value_vec):
            raise ConfigError(f"{self.label}: combine_qkv serves self attention only. Turn it off for cross attention.")
        if self.combine_qkv:
            return self.combined_qkv(query_vec, **scaling)
        query = checkpoint_name(self.query(query_vec, **scaling), "query_proj")
        key = checkpoint_name(self.key(key_vec), "key_proj")
        value = checkpoint_name(self.value(value_vec), "value_proj")
        return query, key, value

    @nn.nowrap
    def _dropout_factors(self, shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "B N T S"] | None:
        """Returns what dropout multiplies each probability by, or None if dropout is off."""
        ones = jnp.broadcast_to(jnp.ones((), dtype), shape)
        factors = self.atten_dropout(ones)
        return None if factors is ones else factors

    @nn.nowrap
    def _folds_query_scale(self, tokens: int) -> bool:
        """Returns whether to scale the query projection's weight instead of the query.

        That pays when the weight is the smaller array. It gives the same result only if nothing stands between the
        projection and the scale, and the user has replaced neither.
        """
        if not self.internal_enable_query_scale or tokens <= self.input_dim:
            return False
        if self.dconv_qkv or self.use_rotary_position_emb or self.ln_tpl is not None:
            return False
        if self.qk_norm_tpl is not None or self.clip_qkv is not None:
            return False
        projection = self.combined_qkv if self.combine_qkv else self.query
        return (
            type(projection) in (AttentionProjection, CombinedQKVProjectionLayer)
            and type(self)._scale_query is DotProductAttention._scale_query
            and (not self._learns_query_scale or type(self.per_dim_scale) is PerDimScale)
        )

    def _scale_query(self, query: Array) -> Array:
        if not self.internal_enable_query_scale:
            return query
        if self._learns_query_scale:
            return self.per_dim_scale(query)
        if self.query_scale_dims:
            return query * self.query_scale_dims**-0.5
        width = self.head_dims if self.scale_query_by_dim_per_head else self.hidden_dim / self.num_heads
        if width % 1 and self.floors_query_width:
            width //= 1
        return query * width**-0.5

    def _attend(self, operands: Operands) -> Float[Array, "B T N H"]:
        mesh = sharding.current_mesh()
        blnh = self._projection_layout("query")["out"] or (context.current().batch_axes, None, None, None)
        spec = sharding.to_spec(None if mesh.empty else blnh, operands.query.shape, mesh.axis_names, self.label)
        attended_BTNH = attention.attend(
            operands,
            kernel=self.kernel,
            cap=self.atten_logit_cap,
            extra_logit=self.attention_extra_logit,
            batch_axes=spec[0],
            head_axes=spec[2],
        )
        if self.zero_fully_masked:
            sees_a_key_BTN = operands.mask.allowed().any(axis=-1).swapaxes(1, 2)
            attended_BTNH *= sees_a_key_BTN[..., None]
        return attended_BTNH


class DotProductAttentionXL(DotProductAttention):
    """Attention with Transformer-XL's relative positions, but without its memory of earlier segments.

    The logits are (query + u)·key + (query + v)·r, where r embeds the distance from the key to the query.
    """

    rel_pos_emb_dim: Natural = 0

    supports_cache = True

    def setup(self) -> None:
        super().setup()
        self.create_child("pos_emb", Config(PositionalEmbedding), embedding_dims=self.rel_pos_emb_dim)
        sizes = {"input_dim": self.rel_pos_emb_dim, "num_heads": self.num_heads, "dim_per_head": self.head_dims}
        self.create_child("pos_proj", self.proj_tpl, use_bias=False, wt=self.weight_split_dims_mapping.proj, **sizes)
        if self.use_bias:
            shape = (self.num_heads, self.head_dims)
            zeros = WeightHParams(shape, WeightInit.Constant(0.0), dim_names=("heads", "head"), products_per_token=0)
            self.create_variable("u", zeros)
            self.create_variable("v", zeros)

    def add_position_terms(
        self, query: Float[Array, "B T N H"], query_pos: Int[Array, "#B T"], key_pos: Int[Array, "#B S"]
    ) -> tuple[Float[Array, "B T N H"], Float[Array, "#B #N #T S"] | None]:
        query, other_bias = super().add_position_terms(query, query_pos, key_pos)
        query, bias_BNTS = self.add_distance_terms(query, key_pos.shape[1])
        return query, bias_BNTS if other_bias is None else bias_BNTS + other_bias

    def add_distance_terms(
        self, query: Float[Array, "B T N H"], keys: int
    ) -> tuple[Float[Array, "B T N H"], Float[Array, "B N T S"]]:
        """Returns query + u, and the logits (query + v)·r."""
        queries = query.shape[1]
        cache = context.current().cache
        # R: all distances that can occur.
        nearest, farthest = (0, cache.length - 1) if cache else (1 - keys, max(queries, keys) - 1)
        r_RNH = self.pos_proj(self.pos_emb(position=jnp.arange(nearest, farthest + 1)[None]))[0]
        u, v = (self.theta.u, self.theta.v) if self.use_bias else (0, 0)
        logits_BNTR = einsum("btnh,rnh->bntr", query + v, r_RNH)
        index_B1TS = context.distances(queries, keys)[:, None] - nearest
        bias_BNTS = jnp.take_along_axis(logits_BNTR, index_B1TS, axis=-1, mode="clip")
        return query + u, bias_BNTS

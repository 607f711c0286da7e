"""How a transformer's weights and activations are split over a mesh: in one, two or three dimensions.

B: batch, T: length, D: model width, F: hidden width, N: heads, H: head width, V: vocabulary, E: experts.
"""

import dataclasses
from typing import Any

from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.layers.embeddings import Embedding, TrainablePositionalEmbedding
from rebec.layers.softmax import FullSoftmax, GShardSharedEmbeddingSoftmax, SharedEmbeddingSoftmax
from rebec.layers.stacks import innermost_stack, layer_templates


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes of each kind of dimension. Heads, F and V are on `mdl` in every layout."""

    batch: Any
    mdl: str
    residual: list[Any]  # [B, T, D]
    weight_d: Any  # D in attention weights and tables.
    ffn0: list[Any]  # [D, F]
    embedding: list[Any]  # [V, D]
    experts: Any  # E in expert weights, and groups of tokens.
    expert_tokens: tuple[Any, Any]  # The first and last dimension of the tokens on their way to and from experts.
    seq: str | None = None
    matmul_3d: bool | None = None


def one_d(replica: str, data: str, mdl: str) -> Layout:
    """Megatron's: weights are split on `mdl` alone, and each block costs one all-reduce each way."""
    b = (replica, data)
    return Layout(b, mdl, [b, None, None], None, [None, mdl], [mdl, None], experts=None, expert_tokens=(b, None))


def two_d(b: Any, data: str, mdl: str, seq: str | None, training_optimized: bool) -> Layout:
    """Pax's: weights are also split on `data`, and gathered for use."""
    d = (data, seq) if seq else data
    residual, tokens = ([b, seq, mdl], (data, mdl)) if training_optimized else ([b, None, None], (b, None))
    return Layout(b, mdl, residual, d, [d, mdl], [d, mdl], experts=data, expert_tokens=tokens, seq=seq)


def three_d(replica: str, data: str, mdl: str) -> Layout:
    """Colossal-AI's: every weight and activation is split on all three axes. Each product swaps `data` and `mdl`."""
    b, d = (replica, data), (data, replica)
    residual = [(replica, mdl), None, data]
    return Layout(b, mdl, residual, d, [data, (mdl, replica)], [mdl, d], data, (data, mdl), matmul_3d=True)


def annotate(lm: Config[Any], layout: Layout) -> None:
    """Writes a layout into the split mappings of a TransformerLm's config, in the templates that it has now."""
    b, m, d = layout.batch, layout.mdl, layout.weight_d
    wide = [b, layout.seq, m]
    lm.matmul_3d = layout.matmul_3d
    _annotate_tables(lm, layout, wide)
    stack = innermost_stack(lm.stacked_transformer_tpl)
    for layer in layer_templates(stack):
        for attention in filter(None, (layer.tr_atten_tpl, layer.cross_atten_tpl)):
            _set(attention, {"proj": [d, m, None], "dconv": [m, None]}, {"blnh": [*wide, None], "bld": layout.residual})
        _set(layer.tr_fflayer_tpl, {"ffn0": layout.ffn0, "ffn1": [m, d]}, {"ffn0": wide, "ffn1": layout.residual})
    if stack.moe_layer_tpl is not None:
        _annotate_experts(stack.moe_layer_tpl, layout)


def _annotate_tables(lm: Config[Any], layout: Layout, wide: list[Any]) -> None:
    m, d, softmax = layout.mdl, layout.weight_d, lm.softmax_tpl
    embeds = {"emb_out_split_dims_mapping": layout.residual}
    if issubclass(softmax.cls, GShardSharedEmbeddingSoftmax):
        _set(softmax, {"wt": [m, d]}, {"out": wide, **embeds})
    elif issubclass(softmax.cls, SharedEmbeddingSoftmax):
        _set(softmax.set(lookup_style="matmul"), {"wt": [d, m]}, {"out": wide, **embeds})
    elif issubclass(softmax.cls, FullSoftmax):
        _set(softmax, {"wt": [d, m]}, {"out": wide})
    else:
        raise ConfigError(f"No layout is known for {softmax.cls.__name__}. Put it in after the sharding is set.")
    if (embedding := lm.separate_embedding_tpl) is not None and issubclass(embedding.cls, Embedding):
        _set(embedding.set(lookup_style="matmul"), {"wt": layout.embedding}, {"out": wide, **embeds})
    if (positions := lm.position_emb_tpl) is not None and issubclass(positions.cls, TrainablePositionalEmbedding):
        _set(positions, {"wt": layout.embedding}, embeds)


def _annotate_experts(moe: Config[Any], layout: Layout) -> None:
    e, m, (first, last) = layout.experts, layout.mdl, layout.expert_tokens
    g = e or layout.batch
    routing = {"gs": [g, None], "gec": [g, None, None], "gsec": [g, None, None, None], "gecs": [g, None, None, None]}
    tokens = {"gsm": [first, None, last], "egcm": [first, None, None, last], "gecm": [first, None, None, last]}
    weights = {"me": [None, None], "emh": [e, None, m], "ehm": [e, m, None]}
    _set(moe, weights, {**routing, **tokens, "egch": [g, None, None, m]})


def _set(config: Config[Any], weights: dict[str, Any], activations: dict[str, Any]) -> None:
    # Copies, so that editing one mapping in place leaves the others alone.
    config.weight_split_dims_mapping.set(**{name: list(entry) for name, entry in weights.items()})
    config.activation_split_dims_mapping.set(**{name: list(entry) for name, entry in activations.items()})


def use(lm: Config[Any], name: str, replica: str, data: str, mdl: str) -> None:
    """Gives a TransformerLm's config the layout of this name, unless it has it, perhaps with edits of the user's."""
    layout = {"1d": one_d, "3d": three_d}.get(name)
    chosen = layout(replica, data, mdl) if layout else two_d((replica, data), data, mdl, None, training_optimized=True)
    attention = layer_templates(innermost_stack(lm.stacked_transformer_tpl))[0].tr_atten_tpl
    if attention.weight_split_dims_mapping.proj != [chosen.weight_d, mdl, None]:
        annotate(lm, chosen)

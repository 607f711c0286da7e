"""How a transformer's weights and activations are sharded over a mesh, in one, two or three dimensions.

B: batch, T: length, D: model width, F: hidden width, N: heads, H: head width, V: vocabulary, E: experts.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.layers.dropless import DroplessMoe
from rebec.layers.embeddings import Embedding, TrainablePositionalEmbedding
from rebec.layers.softmax import FullSoftmax, GShardSharedEmbeddingSoftmax, SharedEmbeddingSoftmax
from rebec.layers.stacks import innermost_stack, layer_templates

MeshAxes: TypeAlias = str | Sequence[str] | None  # The mesh axes that shard one dimension of an array.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that shard each kind of dimension. Every layout shards N, F and V on `mdl`."""

    batch: MeshAxes
    mdl: str
    residual: list[MeshAxes]  # The residual stream, [B, T, D].
    weight_d: MeshAxes  # D in the weights of attention and of the softmax.
    ffn0: list[MeshAxes]  # The first feed-forward weight, [D, F].
    embedding: list[MeshAxes]  # An embedding table, [V, D].
    experts: MeshAxes  # E in the weights of Pax's experts, and their groups of tokens.
    expert_tokens: tuple[MeshAxes, MeshAxes]  # The first and last dimension of the tokens sent to and from experts.
    seq: str | None = None
    matmul_3d: bool | None = None


def one_d(replica: str, data: str, mdl: str) -> Layout:
    """Returns Megatron's layout: weights are sharded on `mdl` alone, and each block costs one all-reduce each way."""
    batch = (replica, data)
    return Layout(
        batch=batch,
        mdl=mdl,
        residual=[batch, None, None],
        weight_d=None,
        ffn0=[None, mdl],
        embedding=[mdl, None],
        experts=None,
        expert_tokens=(batch, None),
    )


def two_d(batch: MeshAxes, data: str, mdl: str, seq: str | None, training_optimized: bool) -> Layout:
    """Returns Pax's layout: weights are sharded on both `data` and `mdl`, and are gathered along `data` for use."""
    weight_d = (data, seq) if seq else data
    return Layout(
        batch=batch,
        mdl=mdl,
        residual=[batch, seq, mdl] if training_optimized else [batch, None, None],
        weight_d=weight_d,
        ffn0=[weight_d, mdl],
        embedding=[weight_d, mdl],
        experts=data,
        expert_tokens=(data, mdl) if training_optimized else (batch, None),
        seq=seq,
    )


def three_d(replica: str, data: str, mdl: str) -> Layout:
    """Returns Colossal-AI's layout: arrays are sharded on all three axes, and each matmul swaps `data` and `mdl`."""
    return Layout(
        batch=(replica, data),
        mdl=mdl,
        residual=[(replica, mdl), None, data],
        weight_d=(data, replica),
        ffn0=[data, (mdl, replica)],
        embedding=[mdl, (data, replica)],
        experts=data,
        expert_tokens=(data, mdl),
        matmul_3d=True,
    )


def annotate(lm: Config[Any], layout: Layout) -> None:
    """Writes a layout's sharding into a TransformerLm's config. Sub-configs that are set later do not get it."""
    mdl, weight_d, residual = layout.mdl, layout.weight_d, layout.residual
    wide = [layout.batch, layout.seq, mdl]  # This shards [B, T, F], [B, T, V] and [B, T, N].
    lm.matmul_3d = layout.matmul_3d
    _annotate_tables(lm, layout, wide)
    stack = innermost_stack(lm.stacked_transformer_tpl)
    for layer in layer_templates(stack):
        for attention in filter(None, (layer.tr_atten_tpl, layer.cross_atten_tpl)):
            weights = {"proj": [weight_d, mdl, None], "dconv": [mdl, None]}
            _set(attention, weights, {"blnh": [*wide, None], "bld": residual})
        _set(layer.tr_fflayer_tpl, {"ffn0": layout.ffn0, "ffn1": [mdl, weight_d]}, {"ffn0": wide, "ffn1": residual})
    moe = stack.moe_layer_tpl
    if moe is not None and issubclass(moe.cls, DroplessMoe):  # Each expert is sharded like a dense block.
        _set(moe, {"ffn0": [None, weight_d, mdl], "ffn1": [None, mdl, weight_d]}, {"ffn0": wide, "ffn1": residual})
    elif moe is not None:
        _annotate_experts(moe, layout)


def _annotate_tables(lm: Config[Any], layout: Layout, wide: list[MeshAxes]) -> None:
    embedded = {"emb_out_split_dims_mapping": layout.residual}
    softmax = lm.softmax_tpl
    if issubclass(softmax.cls, GShardSharedEmbeddingSoftmax):
        _set(softmax, {"wt": [layout.mdl, layout.weight_d]}, {"out": wide, **embedded})
    elif issubclass(softmax.cls, SharedEmbeddingSoftmax):
        softmax.set(lookup_style="matmul")
        _set(softmax, {"wt": [layout.weight_d, layout.mdl]}, {"out": wide, **embedded})
    elif issubclass(softmax.cls, FullSoftmax):
        _set(softmax, {"wt": [layout.weight_d, layout.mdl]}, {"out": wide})
    else:
        raise ConfigError(f"No layout is known for {softmax.cls.__name__}. Put it in after the sharding is set.")
    embedding = lm.separate_embedding_tpl
    if embedding is not None and issubclass(embedding.cls, Embedding):
        embedding.set(lookup_style="matmul")
        _set(embedding, {"wt": layout.embedding}, {"out": wide, **embedded})
    positions = lm.position_emb_tpl
    if positions is not None and issubclass(positions.cls, TrainablePositionalEmbedding):
        _set(positions, {"wt": layout.embedding}, embedded)


def _annotate_experts(moe: Config[Any], layout: Layout) -> None:
    groups = layout.experts or layout.batch
    first, last = layout.expert_tokens
    weights = {"me": [None, None], "emh": [layout.experts, None, layout.mdl], "ehm": [layout.experts, layout.mdl, None]}
    activations = {
        "gs": [groups, None],
        "gec": [groups, None, None],
        "gsec": [groups, None, None, None],
        "gecs": [groups, None, None, None],
        "gsm": [first, None, last],
        "egcm": [first, None, None, last],
        "gecm": [first, None, None, last],
        "egch": [groups, None, None, layout.mdl],
    }
    _set(moe, weights, activations)


def _set(config: Config[Any], weights: Mapping[str, Any], activations: Mapping[str, Any]) -> None:
    # Each mapping is copied, so that editing one in place leaves the others alone.
    config.weight_split_dims_mapping.set(**{name: list(entry) for name, entry in weights.items()})
    config.activation_split_dims_mapping.set(**{name: list(entry) for name, entry in activations.items()})


def use(lm: Config[Any], name: str, replica: str, data: str, mdl: str) -> None:
    """Gives a TransformerLm's config the layout "1d", "2d" or "3d".

    A config that has this layout already is left alone, since the user may have edited its mappings.
    """
    if name == "1d":
        layout = one_d(replica, data, mdl)
    elif name == "3d":
        layout = three_d(replica, data, mdl)
    else:
        layout = two_d((replica, data), data, mdl, None, training_optimized=True)
    first_layer = layer_templates(innermost_stack(lm.stacked_transformer_tpl))[0]
    if first_layer.tr_atten_tpl.weight_split_dims_mapping.proj != [layout.weight_d, mdl, None]:
        annotate(lm, layout)

"""The transformer of BERT and its successors, with their two heads. B: batch, T: length, D: model width."""

from typing import Annotated, Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.core.tags import Inert, Shape, TrainingOnly
from rebec.layers import context
from rebec.layers.activations import BaseActivation, ExactGELU
from rebec.layers.base import BaseLayer
from rebec.layers.embeddings import Embedding, TrainablePositionalEmbedding, create_table, look_up
from rebec.layers.linears import FeedForward
from rebec.layers.nested_map import NestedMap
from rebec.layers.normalizations import LayerNorm
from rebec.layers.stochastics import Dropout
from rebec.layers.transformer_lm import LanguageModelType, TransformerLm

Pooling = Literal["cls", "mean"]  # What stands for a whole text: its first token's output, or the mean of all.


class DenseHead(BaseLayer):
    """Computes activation(x·w + b) at the width of `x`, and then a norm if it has one."""

    dims: Annotated[Natural, Shape] = 0
    has_bias: bool = True
    activation_tpl: Config[BaseActivation] = template_field(ExactGELU)
    ln_tpl: Config[Any] | None = template_field(None)

    def setup(self) -> None:
        sizes = {"input_dims": self.dims, "output_dims": self.dims}
        self.create_child(
            "dense", Config(FeedForward), has_bias=self.has_bias, activation_tpl=self.activation_tpl, **sizes
        )
        if self.ln_tpl is not None:
            self.create_child("layer_norm", self.ln_tpl, dim=self.dims)

    def __call__(self, inputs: Float[Array, "... D"]) -> Float[Array, "... D"]:
        x = self.dense(inputs)
        return x if self.ln_tpl is None else self.layer_norm(x)


class PositionsAfterPadding(TrainablePositionalEmbedding):
    """RoBERTa's learned positions. The padding token has row `pad_id`, and other tokens count on from the next row."""

    pad_id: Annotated[Natural, Shape] = 1

    def setup(self) -> None:
        create_table(self, "emb_var", self.pad_id + 1 + self.max_seq_length, self.embedding_dims)

    def of_tokens(self, ids: Int[Array, "B T"], segment_pos: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        """Returns the embedding of each token's position, among the tokens of its document that are no padding."""
        length = ids.shape[1]
        if length > self.max_seq_length:
            raise ConfigError(
                f"Rows of {length} tokens (MAX_SEQ_LEN) need more than the {self.max_seq_length} trainable positions "
                "(TRAINABLE_PE_MAX_SEQ_LEN). Raise the second or lower the first."
            )
        is_pad_BT = ids == self.pad_id
        earlier_pads_BT = jnp.cumsum(is_pad_BT, axis=1) - is_pad_BT
        document_starts_BT = jnp.maximum(jnp.arange(length) - segment_pos, 0)
        skipped_BT = earlier_pads_BT - jnp.take_along_axis(earlier_pads_BT, document_starts_BT, axis=1)
        rows_BT = self.pad_id + jnp.where(is_pad_BT, 0, 1 + segment_pos - skipped_BT)
        return look_up(self, self.theta.stored("emb_var"), rows_BT, self.lookup_style)


class LayerNormAfterFirstLayer(LayerNorm):
    """A LayerNorm that does nothing in a stack's first layer, whose inputs the embedding's norm has just normalized.

    The first layer still has the weights, since repeated and pipelined layers must all have the same.
    """

    supports_cache = True

    def __call__(self, inputs: Float[Array, "... D"], paddings: Array | None = None) -> Float[Array, "... D"]:
        return jnp.where(context.current().depth == 0, inputs, super().__call__(inputs))


class TransformerEncoder(TransformerLm):
    """A bidirectional transformer with token types, a norm on its embeddings, and a head for each of two tasks.

    `transform` leads to the logits of masked tokens, and `pooler` to a classifier. A model has the weights of only
    the head that it calls.
    """

    model_type: LanguageModelType = LanguageModelType.BIDIRECTIONAL
    num_token_types: Annotated[Natural, Shape] = 0  # Types tell the two texts of a pair apart. 0 leaves them out.
    embedding_ln_tpl: Config[Any] = template_field(LayerNorm)
    transform_tpl: Config[Any] = template_field(DenseHead)
    pooling: Pooling = "cls"
    pooler_tpl: Config[Any] | None = template_field(None)  # If this is None, a classifier uses `transform` too.
    dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0  # The rate on the embeddings, and on the pooled output.
    # An export declares this `model_type`, if several families fit, and this length, if no positions are learned.
    family_name: Annotated[str | None, Inert] = None
    context_length: Annotated[Natural, Inert] = 0

    def setup(self) -> None:
        super().setup()
        if self.num_token_types:
            self.create_child(
                "type_emb", Config(Embedding), num_classes=self.num_token_types, input_dims=self.model_dims
            )
        self.create_child("embedding_ln", self.embedding_ln_tpl, dim=self.model_dims)
        self.create_child("dropout", Config(Dropout), keep_prob=1 - self.dropout_prob)
        self.create_child("transform", self.transform_tpl, dims=self.model_dims)
        if self.pooler_tpl is not None:
            self.create_child("pooler", self.pooler_tpl, dims=self.model_dims)

    def embed(
        self, ids: Int[Array, "B T"], segment_pos: Int[Array, "B T"], type_ids: Int[Array, "B T"] | None = None
    ) -> Float[Array, "B T D"]:
        x_BTD = super().embed(ids, segment_pos)
        if self.num_token_types:
            x_BTD += self.type_emb(jnp.zeros_like(ids) if type_ids is None else type_ids)
        return self.dropout(self.embedding_ln(x_BTD))

    def embed_positions(self, ids: Int[Array, "B T"], segment_pos: Int[Array, "B T"]) -> Float[Array, "#B T D"]:
        if isinstance(self.position_emb, PositionsAfterPadding):
            return self.position_emb.of_tokens(ids, segment_pos)
        return super().embed_positions(ids, segment_pos)

    def compute_loss(self, activations: Float[Array, "B T D"], labels: NestedMap | None = None) -> NestedMap:
        return super().compute_loss(self.transform(activations), labels)

    def pool(self, activations: Float[Array, "B T D"], is_member: Shaped[Array, "B K T"]) -> Float[Array, "B K D"]:
        if self.pooling == "cls":
            is_member = is_member & (is_member.cumsum(axis=-1) == 1)
        head = self.transform if self.pooler_tpl is None else self.pooler
        return self.dropout(head(super().pool(activations, is_member)))

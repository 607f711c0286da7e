"""One transformer layer. B: batch, T: length, S: length of the other sequence, D: model width."""

from typing import Annotated, Any

from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Shaped

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Count, Fraction, Natural
from rebec.core.tags import Inert, Shape, TrainingOnly
from rebec.layers.attentions import DotProductAttention
from rebec.layers.base import filled
from rebec.layers.feed_forwards import TransformerFeedForward
from rebec.layers.masks import AttentionMask
from rebec.layers.residuals import ResidualBlock
from rebec.layers.stochastics import Dropout


class Transformer(ResidualBlock):
    """One layer: self attention, optional cross attention and a feed-forward block, each with a skip connection.

    `ln_tpl` gives the norms around attention. The feed-forward block has its own, in `tr_fflayer_tpl.ln_tpl`.
    """

    hidden_dims: Annotated[Natural, Shape] = 0
    num_heads: Count | None = None
    dim_per_head: Annotated[Count | None, Shape] = None
    atten_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    relu_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    dropout_tpl: Annotated[Config[Any], TrainingOnly] = template_field(Dropout)
    tr_atten_tpl: Config[Any] = template_field(DotProductAttention)
    tr_fflayer_tpl: Config[Any] = template_field(TransformerFeedForward)
    packed_input: Annotated[bool, Inert] = False
    use_cross_attention: bool = False
    cross_atten_tpl: Config[Any] | None = template_field(None)  # If this is None, cross attention copies tr_atten_tpl.
    # Whether that copy keeps the rotation and the relative bias, as Pax's does. Runs of 1.0.0 have False.
    cross_atten_copies_positions: bool = True

    supports_cache = True

    def setup(self) -> None:
        attention = {
            "input_dim": self.input_dims,
            "hidden_dim": self.input_dims,
            "num_heads": self.num_heads,
            "dim_per_head": self.dim_per_head,
            "atten_dropout_prob": self.atten_dropout_prob,
        }
        self.create_child("self_attention", self.tr_atten_tpl, **attention)
        self.create_norms()
        self.create_residual_dropout(self.dropout_tpl)
        if self.use_cross_attention:
            template = self.cross_atten_tpl
            if template is None:
                template = filled(self.tr_atten_tpl, combine_qkv=False, sliding_window=None)
                if not self.cross_atten_copies_positions:
                    template.set(use_rotary_position_emb=False, relative_bias_tpl=None)
            self.create_child("cross_attention", template, **attention)
            self.create_norms("cross_layer_norm")
        self.create_child(
            "ff_layer",
            self.tr_fflayer_tpl,
            input_dims=self.input_dims,
            hidden_dims=self.hidden_dims,
            relu_dropout_prob=self.relu_dropout_prob,
            residual_dropout_prob=self.residual_dropout_prob,
            residual_droppath_prob=self.residual_droppath_prob,
            norm_policy=self.norm_policy,
        )

    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        paddings: Shaped[Array, "B T"],
        attention_mask: AttentionMask | Array,
        cross_inputs: Float[Array, "B S D"] | None = None,
        cross_attention_mask: AttentionMask | Array | None = None,
        segment_pos: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T D"], dict[str, Array]]:
        """Returns the output, and the attention probabilities under "self_atten" and, if used, "cross_atten"."""
        if self.use_cross_attention != (cross_inputs is not None):
            raise ConfigError(f"{self.label}: give cross_inputs if, and only if, use_cross_attention is set.")
        x = inputs
        probs = {}

        h = self.norm("before", x)
        h, probs["self_atten"] = self.self_attention(
            h, h, h, atten_mask=attention_mask, query_segment_pos=segment_pos, key_segment_pos=segment_pos
        )
        h = self.residual_dropout(self.norm("after", h))
        x = x + self.drop_path(h)
        x = self.norm("after_skip", x)

        if self.use_cross_attention:
            h = self.norm("before", x, "cross_layer_norm")
            h, probs["cross_atten"] = self.cross_attention(
                h, cross_inputs, cross_inputs, atten_mask=cross_attention_mask
            )
            h = self.residual_dropout(self.norm("after", h, "cross_layer_norm"))
            x = x + self.drop_path(h)
            x = self.norm("after_skip", x, "cross_layer_norm")

        x = self.ff_layer(x, paddings=paddings)  # This block holds its own norms and skip connection.
        return checkpoint_name(x, "transformer_layer_out"), probs

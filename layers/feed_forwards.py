"""The feed-forward block of a transformer layer. B: batch, T: length, D: model width, F: hidden width."""

import math
from typing import Annotated, Any

import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Shaped

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural, SplitDims
from rebec.core.tags import Shape, TrainingOnly
from rebec.layers.activations import BaseActivation, Identity, ReLU
from rebec.layers.base import BaseLayer
from rebec.layers.initializers import WeightInit
from rebec.layers.linears import FeedForward
from rebec.layers.residuals import ResidualBlock
from rebec.layers.stochastics import Dropout


class BaseFeedForwardBlock(ResidualBlock):
    """Computes x + branch(x), with norms and dropout. Subclasses implement `branch`, which is zeroed at padding."""

    hidden_dims: Annotated[Natural, Shape] = 0
    activation_tpl: Config[BaseActivation] = template_field(ReLU)
    use_gated_activation: bool = False
    relu_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    relu_dropout_tpl: Annotated[Config[Any], TrainingOnly] = template_field(Dropout)
    residual_dropout_tpl: Annotated[Config[Any], TrainingOnly] = template_field(Dropout)
    add_skip_connection: bool = True
    residual_weight: float = 1.0
    apply_padding_first: bool = False
    internal_gshard_variance_scaling_fan_in_init: Annotated[bool, TrainingOnly] = False

    @nn.nowrap
    def create_dropouts(self) -> None:
        self.create_child("relu_dropout", self.relu_dropout_tpl, keep_prob=1 - self.relu_dropout_prob)
        self.create_residual_dropout(self.residual_dropout_tpl)

    @nn.nowrap
    def fan_in_init(self, fan_in: int) -> WeightInit | None:
        """Returns GShard's initializer, whose variance is 1 / fan_in, or None if the block does not ask for it."""
        if not self.internal_gshard_variance_scaling_fan_in_init:
            return None
        return WeightInit.Uniform(math.sqrt(3 / fan_in))

    def branch(self, x: Float[Array, "B T D"], paddings: Shaped[Array, "B T"] | None) -> Float[Array, "B T output"]:
        raise NotImplementedError

    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        paddings: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T output"]:
        weight = self.residual_weight
        x = _zero_padding(inputs, paddings) if self.apply_padding_first else inputs
        h = self.branch(self.norm("before", x), paddings)
        if not self.apply_padding_first:
            h = _zero_padding(h, paddings)
        h = self.residual_dropout(self.norm("after", h))
        if self.add_skip_connection:
            h = self.drop_path(h)
            x = x + (h if weight == 1 else h * weight)
        else:
            x = h
        return self.norm("after_skip", x)


def _zero_padding(x: Array, paddings: Array | None) -> Array:
    if paddings is None:
        return x
    return x * jnp.asarray(1 - paddings, x.dtype)[..., None]


class TransformerFeedForward(BaseFeedForwardBlock):
    """The block whose branch is activation(x·W₁)·W₂ or, if gated, (x·W₁ * activation(x·W_gate))·W₂."""

    class WeightSharding(BaseLayer.WeightSharding):
        ffn0: SplitDims = None  # [D, F]
        ffn1: SplitDims = None  # [F, D]

    class ActivationSharding(BaseLayer.ActivationSharding):
        ffn0: SplitDims = None  # [B, T, F]
        ffn1: SplitDims = None  # [B, T, D]

    output_dims: Annotated[Natural, Shape] = 0  # If this is 0, the output is as wide as the input.
    has_bias: bool = True
    fflayer_tpl: Config[Any] = template_field(FeedForward)

    supports_cache = True

    def setup(self) -> None:
        if self.add_skip_connection and self.output_dims not in (0, self.input_dims):
            raise ConfigError(
                f"{self.label}: with a skip connection, output_dims={self.output_dims} must be 0 or {self.input_dims}."
            )
        weights, activations = self.weight_split_dims_mapping, self.activation_split_dims_mapping

        def create(name: str, input_dims: int, activation: Config[BaseActivation], **fields: object) -> None:
            init = self.fan_in_init(input_dims) or self.fflayer_tpl.weight_init
            fields |= {"input_dims": input_dims, "activation_tpl": activation, "weight_init": init}
            self.create_child(name, self.fflayer_tpl, has_bias=self.has_bias, **fields)

        up = {"output_dims": self.hidden_dims, "wt": weights.ffn0, "out": activations.ffn0}
        down = {"output_dims": self.output_dims or self.input_dims, "wt": weights.ffn1, "out": activations.ffn1}
        if self.use_gated_activation:  # Only the gate is activated.
            create("ffn_layer1_gate", self.input_dims, self.activation_tpl, checkpoint_str="ffn1", **up)
        activation = Config(Identity) if self.use_gated_activation else self.activation_tpl
        create("ffn_layer1", self.input_dims, activation, checkpoint_str="ffn1", **up)
        create("ffn_layer2", self.hidden_dims, Config(Identity), **down)
        self.create_norms(output_dims=self.output_dims)
        self.create_dropouts()

    def branch(self, x: Float[Array, "B T D"], paddings: Shaped[Array, "B T"] | None) -> Float[Array, "B T output"]:
        hidden_BTF = self.ffn_layer1(x)
        if self.use_gated_activation:
            hidden_BTF *= self.ffn_layer1_gate(x)
        hidden_BTF = self.relu_dropout(hidden_BTF)
        return checkpoint_name(self.ffn_layer2(hidden_BTF), "ffn2")

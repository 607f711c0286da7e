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
from rebec.core.tags import TrainingOnly
from rebec.layers.activations import BaseActivation, Identity, ReLU
from rebec.layers.base import BaseLayer
from rebec.layers.initializers import WeightInit
from rebec.layers.linears import FeedForward
from rebec.layers.residuals import ResidualBlock
from rebec.layers.stochastics import Dropout


class BaseFeedForwardBlock(ResidualBlock):
    """Subclasses give the branch; it counts for nothing at padded positions."""

    hidden_dims: Natural = 0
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
        return WeightInit.Uniform(math.sqrt(3 / fan_in)) if self.internal_gshard_variance_scaling_fan_in_init else None

    def branch(self, x: Float[Array, "B T D"], paddings: Shaped[Array, "B T"] | None) -> Array:
        raise NotImplementedError

    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        paddings: Shaped[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> Array:
        def unpadded(x: Array) -> Array:
            return x if paddings is None else x * jnp.asarray(1 - paddings, x.dtype)[..., None]

        inputs = unpadded(inputs) if self.apply_padding_first else inputs
        x = self.branch(self.norm("before", inputs), paddings)
        x = x if self.apply_padding_first else unpadded(x)
        return self.join(inputs if self.add_skip_connection else None, x, weight=self.residual_weight)


class TransformerFeedForward(BaseFeedForwardBlock):
    class WeightSharding(BaseLayer.WeightSharding):
        ffn0: SplitDims = None
        ffn1: SplitDims = None

    class ActivationSharding(BaseLayer.ActivationSharding):
        ffn0: SplitDims = None
        ffn1: SplitDims = None

    output_dims: Natural = 0  # 0: as input_dims.
    has_bias: bool = True
    fflayer_tpl: Config[Any] = template_field(FeedForward)

    supports_cache = True

    def setup(self) -> None:
        if self.add_skip_connection and self.output_dims not in (0, self.input_dims):
            raise ConfigError(
                f"{self.label}: with a skip connection, output_dims={self.output_dims} must be 0 or {self.input_dims}."
            )
        weights, activations = self.weight_split_dims_mapping, self.activation_split_dims_mapping

        def create(name: str, input_dims: int, activation: Config[Any], **fields: Any) -> None:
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

    def branch(self, x: Float[Array, "B T D"], paddings: Shaped[Array, "B T"] | None) -> Array:
        hidden_BTF = self.ffn_layer1(x)
        if self.use_gated_activation:
            hidden_BTF *= self.ffn_layer1_gate(x)
        return checkpoint_name(self.ffn_layer2(self.relu_dropout(hidden_BTF)), "ffn2")

"""The knobs and the model config that the transformer experiments share."""

from typing import Annotated, Any

from rebec import layers
from rebec.core.hints import Amount, Fraction, Range, Size, Step
from rebec.experiments.base import BaseExperiment
from rebec.layers import AutodiffCheckpointType, Config, WeightInit

Depth = Annotated[int, Range(1, 10_000)]


class TransformerExperiment(BaseExperiment):
    """The base of the transformer experiments. Its knobs have no values, so that it shadows no mix-in of a user's."""

    NUM_LAYERS: Depth  # The number of transformer layers.
    VOCAB_SIZE: Size  # The number of token ids, which must be at least the tokenizer's.
    MODEL_DIMS: Size  # The width of the residual stream.
    HIDDEN_DIMS: Size  # The width within feed-forward blocks. It does not follow a change of MODEL_DIMS.
    NUM_HEADS: Size | None  # The number of attention heads.
    DROPOUT_PROB: Fraction  # The dropout rate in attention, in feed-forward blocks, and on the outputs of both.
    ACTIVATION_CLS: type[layers.BaseLayer]  # The feed-forward activation, such as ReLU, GELU, SiLU or SquaredReLU.
    USE_GATED_ACTIVATION: bool  # Whether the activation is multiplied by a second projection, as in SwiGLU.
    # Whether one layer is compiled and looped over, with activations recomputed in the backward pass.
    USE_REPEATED_LAYER: bool
    LEARNING_RATE: Amount | None  # The peak learning rate.
    WEIGHT_DECAY: Amount | None  # The weight decay, which is multiplied by the learning rate.
    DECAY_END: Step  # The step at which the learning rate has fallen to a tenth.
    TRAINING_OPTIMIZED_SHARDING: bool  # Whether 2d sharding also shards the residual stream on `mdl`.

    def _splits_residuals(self) -> bool:
        """Returns whether the residual stream is sharded on `mdl`.

        Only 2d sharding reads TRAINING_OPTIMIZED_SHARDING, so that the knob is reported as unused in other layouts.
        """
        return self._added("SHARDING") != "2d" or self.TRAINING_OPTIMIZED_SHARDING

    def _lm(self, model: Config[Any], **attention: Any) -> tuple[Config[Any], Config[Any]]:
        """Fills in the model's `lm_tpl` from the knobs, and returns that config and its unrolled stack of layers.

        `attention` holds fields to set on the attention layers.
        """
        lm = model.lm_tpl.set(model_dims=self.MODEL_DIMS, vocab_size=self.VOCAB_SIZE)
        lm.softmax_tpl.set(params_init=WeightInit.Gaussian(self.MODEL_DIMS**-0.5), scale_sqrt_depth=True)
        stack = lm.stacked_transformer_tpl.set(
            num_layers=self.NUM_LAYERS,
            model_dims=self.MODEL_DIMS,
            hidden_dims=self.HIDDEN_DIMS,
            num_heads=self.NUM_HEADS,
            dropout_prob=self.DROPOUT_PROB,
        )
        layer = stack.transformer_layer_params_tpl
        layer.tr_atten_tpl.set(**attention)
        layer.tr_fflayer_tpl.set(
            activation_tpl=Config(self.ACTIVATION_CLS), use_gated_activation=self.USE_GATED_ACTIVATION
        )
        return lm, stack


def repeated(stack: Config[Any], policy: AutodiffCheckpointType | None) -> Config[Any]:
    """Cuts `stack` down to its shortest block, and returns a loop that repeats the block to the original depth.

    Without a policy, the checkpoint policy is chosen later to fit the device.
    """
    length = block_length(stack)
    times = stack.num_layers // length
    cut(stack, length)
    loop = Config(layers.StackedTransformerRepeated, block=stack, x_times=times)
    return loop if policy is None else loop.set(checkpoint_policy=policy)


def block_length(stack: Config[Any]) -> int:
    """Returns the fewest layers that make up an unrolled stack when repeated: 1, unless only some have experts."""
    expert_layers = set(stack.moe_layers or ())
    kinds = [index in expert_layers for index in range(stack.num_layers)]
    lengths = range(1, len(kinds) + 1)
    return next(length for length in lengths if kinds[:length] * (len(kinds) // length) == kinds)


def cut(stack: Config[Any], num_layers: int) -> None:
    """Keeps only the first `num_layers` layers of an unrolled stack."""
    stack.num_layers = num_layers
    if stack.moe_layers:
        stack.moe_layers = [index for index in stack.moe_layers if index < num_layers]

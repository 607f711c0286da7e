"""What the five transformer experiments share."""

from typing import Annotated, Any

from rebec import layers
from rebec.core.hints import Amount, Fraction, Range, Size, Step
from rebec.experiments.base import BaseExperiment
from rebec.layers import AutodiffCheckpointType, Config, WeightInit

Depth = Annotated[int, Range(1, 10_000)]


class TransformerExperiment(BaseExperiment):
    """Declares knobs and leaves their values to its subclasses, so that it shadows none of a user's mix-ins."""

    NUM_LAYERS: Depth  # Transformer layers.
    VOCAB_SIZE: Size  # Token ids; at least the tokenizer's.
    MODEL_DIMS: Size  # The width of the residual stream.
    HIDDEN_DIMS: Size  # The width within feed-forward blocks. It does not follow a changed MODEL_DIMS.
    NUM_HEADS: Size | None  # Attention heads.
    DROPOUT_PROB: Fraction  # In attention, in feed-forward blocks, and on their outputs.
    ACTIVATION_CLS: type[layers.BaseLayer]  # Such as ReLU, GELU, SiLU or SquaredReLU.
    USE_GATED_ACTIVATION: bool  # Multiplies the activation by a second projection, as in SwiGLU.
    USE_REPEATED_LAYER: bool  # Compiles one layer and loops over it, recomputing activations in the backward pass.
    LEARNING_RATE: Amount  # At its peak.
    WEIGHT_DECAY: Amount | None  # Times the learning rate, on every weight that decays.
    DECAY_END: Step  # The step at which the learning rate has fallen to a tenth.
    TRAINING_OPTIMIZED_SHARDING: bool  # In 2d sharding, also splits the residual stream on `mdl`.

    def _splits_residuals(self) -> bool:
        """Only 2d sharding reads the knob, so that setting it under another is reported."""
        return self._added("SHARDING") != "2d" or self.TRAINING_OPTIMIZED_SHARDING

    def _lm(self, model: Config[Any], **attention: Any) -> tuple[Config[Any], Config[Any]]:
        """Fills in the model's `lm_tpl`. Returns it, and its unrolled stack."""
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
    """The same layers, as a loop over a block of one. Without a policy, one is chosen to fit the device."""
    times, stack.num_layers = stack.num_layers, 1
    loop = Config(layers.StackedTransformerRepeated, block=stack, x_times=times)
    return loop if policy is None else loop.set(checkpoint_policy=policy)

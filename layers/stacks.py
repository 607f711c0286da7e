"""Stacks of transformer layers, in three forms that compute the same function: unrolled, repeated and pipelined.

B: batch, T: length, S: length of the other sequence, D: model width.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from flax import linen as nn
from jaxtyping import Array, Float, Int, Shaped

from rebec.core.config import Config, template_field
from rebec.core.config_trees import config_fields
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Fraction, Natural, SplitDims
from rebec.core.tags import Inert, Layout, Shape, TrainingOnly
from rebec.layers import context, usage
from rebec.layers.base import BaseLayer, filled
from rebec.layers.checkpoint_policy import AutodiffCheckpointType, custom_policy
from rebec.layers.experts import TransformerFeedForwardMoe
from rebec.layers.masks import AttentionMask
from rebec.layers.pipeline import Pipeline
from rebec.layers.repeats import Repeat
from rebec.layers.stochastics import Dropout
from rebec.layers.transformers import Transformer


class StackedTransformer(BaseLayer):
    """An unrolled stack: the layers run one after another, and each is compiled separately with its own weights."""

    num_layers: Annotated[Natural, Shape] = 0
    model_dims: Annotated[Natural, Shape] = 0
    hidden_dims: Annotated[Natural, Shape] = 0
    num_heads: Natural = 0
    dim_per_head: Annotated[Count | None, Shape] = None
    # One template for all layers, or several templates that each apply to an equal number of consecutive layers.
    transformer_layer_params_tpl: Config[Any] | Sequence[Config[Any]] = template_field(Transformer)

    dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0  # The rate for each of the next three that is None or 0.
    atten_dropout_prob: Annotated[Fraction | None, TrainingOnly] = None
    residual_dropout_prob: Annotated[Fraction | None, TrainingOnly] = None
    relu_dropout_prob: Annotated[Fraction | None, TrainingOnly] = None
    input_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    residual_droppath_prob: Annotated[Fraction, TrainingOnly] = 0.0

    mask_self_attention: bool = False
    packed_input: Annotated[bool, Inert] = False
    fold_padding_with_segment_mask: bool = False
    use_cross_attention: bool = False
    remat: Annotated[bool, Layout] = False
    checkpoint_policy: Annotated[AutodiffCheckpointType, Layout] = AutodiffCheckpointType.SAVE_DOT_EXCEPT_LOGITS_FFN1

    moe_layer_tpl: Config[Any] | None = template_field(TransformerFeedForwardMoe)
    moe_layers: Annotated[Sequence[int] | None, Shape] = ()
    num_experts: Annotated[Natural, Shape] = 0
    num_groups: Annotated[Count, TrainingOnly] = 1
    min_group_size: Count | None = None
    gating_func: Literal["top2"] = "top2"
    # Pax never reads this field, so editing it is refused. Set the field of the same name in moe_layer_tpl instead.
    unadjusted_expert_capacity_factor: Annotated[Amount, TrainingOnly] = 2.0

    supports_cache = True

    def setup(self) -> None:
        templates = layer_templates(self)
        if min(self.num_layers, self.model_dims, self.hidden_dims, self.num_heads) < 1:
            raise ConfigError(f"{self.label} needs num_layers, model_dims, hidden_dims and num_heads above 0.")
        if self.num_layers % len(templates):
            raise ConfigError(f"{self.label}: {len(templates)} layer templates do not divide {self.num_layers} layers.")
        # The list may go on beyond the stack, as it does when Pax's MoELarge lists a whole model for a repeated block.
        if self.moe_layers and not 0 <= min(self.moe_layers) < self.num_layers:
            raise ConfigError(f"moe_layers={self.moe_layers} counts within one stack of {self.num_layers} layers.")
        self._object_to_unused_fields()
        layers_per_template = self.num_layers // len(templates)
        layers = [self._layer_config(templates[i // layers_per_template], i) for i in range(self.num_layers)]
        self.create_children("x_layers", layers)
        self.create_child("input_dropout", Config(Dropout), keep_prob=1 - self.input_dropout_prob)

    @nn.nowrap
    def _object_to_unused_fields(self) -> None:
        if not self.moe_layers and self.num_experts:
            usage.object_to(
                f"num_experts={self.num_experts} has no effect. List the layers with experts in moe_layers."
            )
        if self.moe_layers and self.moe_layer_tpl is None:
            usage.object_to(f"moe_layers={self.moe_layers} has no effect without a moe_layer_tpl. Set one.")
        is_dropless = self.moe_layer_tpl is not None and "num_groups" not in config_fields(self.moe_layer_tpl)
        if is_dropless and (self.num_groups > 1 or self.min_group_size):
            usage.object_to(
                "num_groups and min_group_size have no effect: dropless experts form no groups. Leave them out, or "
                "set SET_UP_EXPERTS=False to build Pax's experts in task()."
            )
        for name in ("atten_dropout_prob", "residual_dropout_prob", "relu_dropout_prob"):
            if getattr(self, name) == 0 and self.dropout_prob:
                usage.object_to(
                    f"The stack's {name}=0 has no effect: dropout_prob={self.dropout_prob} stands in for it. Set that "
                    "(DROPOUT_PROB) to 0, and give the other kinds of dropout rates of their own."
                )
        if self.residual_droppath_prob and self.num_layers == 1:
            usage.object_to(
                f"The stack's residual_droppath_prob={self.residual_droppath_prob} has no effect: it rises from 0 over "
                "the stack, which here has one layer. Set USE_REPEATED_LAYER=False, or give all layers one rate in "
                "transformer_layer_params_tpl.residual_droppath_prob."
            )

    @nn.nowrap
    def _layer_config(self, template: Config[Any], index: int) -> Config[Any]:
        layer = filled(
            template,
            input_dims=self.model_dims,
            hidden_dims=self.hidden_dims,
            num_heads=self.num_heads,
            dim_per_head=self.dim_per_head,
            packed_input=self.packed_input,
            use_cross_attention=self.use_cross_attention,
            atten_dropout_prob=self.atten_dropout_prob or self.dropout_prob,
            residual_dropout_prob=self.residual_dropout_prob or self.dropout_prob,
            relu_dropout_prob=self.relu_dropout_prob or self.dropout_prob,
        )
        if self.residual_droppath_prob:
            layer.residual_droppath_prob = self.residual_droppath_prob * index / self.num_layers
        if index in (self.moe_layers or ()) and self.moe_layer_tpl is not None:
            routing = ("num_experts", "num_groups", "min_group_size", "gating_func")
            fields = {name: getattr(self, name) for name in routing if name in config_fields(self.moe_layer_tpl)}
            layer.tr_fflayer_tpl = filled(self.moe_layer_tpl, **fields)
            layer.hidden_dims = self.moe_layer_tpl.hidden_dims or self.hidden_dims
        return layer

    def __call__(
        self,
        inputs: Float[Array, "B T D"],
        paddings: Shaped[Array, "B T"],
        segment_mask: AttentionMask | Array | None = None,
        cross_inputs: Float[Array, "B S D"] | None = None,
        cross_paddings: Shaped[Array, "B S"] | None = None,
        cross_segment_mask: AttentionMask | Array | None = None,
        segment_pos: Int[Array, "B T"] | None = None,
    ) -> Float[Array, "B T D"]:
        """Returns the last layer's output.

        Padded keys are hidden, unless `fold_padding_with_segment_mask` says that `segment_mask` hides them already.
        """
        batch, length, _ = inputs.shape
        mask = AttentionMask.of(segment_mask, batch, length, length)
        if segment_mask is None or not self.fold_padding_with_segment_mask:
            mask = mask.without_keys(paddings)
        mask = mask.replace(causal=mask.causal or self.mask_self_attention)
        if segment_mask is None and self.mask_self_attention:  # As in Pax, a padded query then weighs all keys evenly.
            mask = mask.restricted(paddings[:, None, :, None] == 0)
        cross_mask = None
        if cross_inputs is not None:
            cross_mask = AttentionMask.of(cross_segment_mask, batch, length, cross_inputs.shape[1])
            if cross_paddings is not None:
                cross_mask = cross_mask.without_keys(cross_paddings)

        def run(layer: Transformer, x: Array) -> tuple[Array, context.Notes]:
            with context.enter() as notes:
                outputs = layer(x, paddings, mask, cross_inputs, cross_mask, segment_pos=segment_pos)
            return outputs[0], notes

        rematerializes = self.remat and not context.current().is_decoding
        run_layer = nn.remat(run, policy=custom_policy(self.checkpoint_policy)) if rematerializes else run
        x = self.input_dropout(inputs)
        for index, layer in enumerate(self.x_layers):
            # As an argument of `remat`, the depth would be traced, and each layer would compile every window.
            with context.enter(depth=context.deeper(index, self.num_layers)):
                x, notes = run_layer(layer, x)
            context.hand_up(notes)
        return x


class StackedTransformerRepeated(BaseLayer):
    """A scan over `x_times` copies of a block, which is compiled once and rematerialized.

    It takes the block's arguments. The copies' weights are stacked along a new leading axis.
    """

    class WeightSharding(BaseLayer.WeightSharding):
        block: SplitDims = None  # How the leading axis of the stacked weights is sharded.

    block: Config[Any] = template_field(StackedTransformer)
    x_times: Natural = 0
    checkpoint_policy: Annotated[AutodiffCheckpointType, Layout] = AutodiffCheckpointType.SAVE_NOTHING
    unroll_in_decode: Annotated[bool, Inert] = True
    repeat_layer_name: str = "repeat"
    sublayer_name: str = "sub"

    supports_cache = True

    def setup(self) -> None:
        repeat = Config(
            Repeat,
            sub_tpl=self.block,
            x_times=self.x_times,
            checkpoint_policy=self.checkpoint_policy,
            sublayer_name=self.sublayer_name,
        )
        self.create_child(self.repeat_layer_name, repeat, wt=self.weight_split_dims_mapping.block)

    def __call__(self, inputs: Float[Array, "B T D"], *args: Any, **kwargs: Any) -> Float[Array, "B T D"]:
        context.current().report.repeated_blocks.add((*self.path, self.repeat_layer_name, self.sublayer_name))
        return getattr(self, self.repeat_layer_name)(inputs, *args, **kwargs)


class PipelinedTransformer(BaseLayer):
    """A pipeline of stages that work on different microbatches at once. It takes a stage's arguments."""

    class WeightSharding(BaseLayer.WeightSharding):
        stages: SplitDims = (None,)

    class ActivationSharding(BaseLayer.ActivationSharding):
        final_out: SplitDims = None

    pipeline_stage: Config[Any] = template_field(StackedTransformer)
    num_pipeline_stages: Count | None = None
    circular_repeat: Count = 1
    num_pipeline_microbatches: Annotated[Count | None, Layout] = None
    pipeline_microbatch_size: Annotated[Count | None, Layout] = None
    stream_io: Annotated[bool, Layout] = False
    pipeline_broadcast_inputs: Annotated[bool, Layout] = False
    checkpoint_policy: Annotated[AutodiffCheckpointType, Layout] = AutodiffCheckpointType.SAVE_ITERATION_INPUT
    # These two fields of Pax's have no effect: gradients are summed in the weights' dtype, and XLA schedules transfers.
    bf16_accum_in_fp32: Annotated[bool, Inert] = False
    enable_async_circular_transfer: Annotated[bool, Inert] = True

    supports_cache = True

    def setup(self) -> None:
        if self.num_pipeline_stages is None:
            raise ConfigError(f"{self.label} needs num_pipeline_stages.")
        pipeline = Config(
            Pipeline,
            stage_tpl=self.pipeline_stage,
            num_stages=self.num_pipeline_stages,
            circular_repeat=self.circular_repeat,
            num_microbatches=self.num_pipeline_microbatches,
            microbatch_size=self.pipeline_microbatch_size,
            stream_io=self.stream_io,
            broadcast_inputs=self.pipeline_broadcast_inputs,
            checkpoint_policy=self.checkpoint_policy,
        )
        self.create_child("pipeline", pipeline, wt=self.weight_split_dims_mapping.stages)

    def __call__(self, inputs: Float[Array, "B T D"], *args: Any, **kwargs: Any) -> Float[Array, "B T D"]:
        outputs = self.pipeline(inputs, *args, **kwargs)
        return self.shard(outputs, self.activation_split_dims_mapping.final_out)


def innermost_stack(stack: Config[Any]) -> Config[Any]:
    """Returns the config of the unrolled stack inside a repeated or pipelined stack, or `stack` if it is unrolled."""
    for field in ("pipeline_stage", "block"):
        stack = getattr(stack, field, stack)
    return stack


def layer_templates(stack: StackedTransformer | Config[Any]) -> Sequence[Config[Any]]:
    """Returns the layer templates of an unrolled stack, or of its config, as a sequence."""
    templates: Any = stack.transformer_layer_params_tpl
    return templates if isinstance(templates, list | tuple) else [templates]

"""Pax's pipelined language-model experiment."""

from collections.abc import Sequence
from typing import Any

from rebec import layers
from rebec.core.errors import ConfigError
from rebec.core.hints import Size
from rebec.core.mesh import AXIS_NAMES
from rebec.experiments import added_knobs, defaults
from rebec.experiments.knobs import is_knob
from rebec.experiments.language import TransformerLmSpmdAdafactor
from rebec.experiments.registry import register
from rebec.experiments.transformer import repeated
from rebec.layers import AutodiffCheckpointType, Config
from rebec.trainer import SingleTask


@register
class TransformerLmSpmdPipelineAdafactor(TransformerLmSpmdAdafactor):
    """The 569M-parameter language model, with its layers pipelined over a leading `stage` axis of the mesh."""

    NUM_STAGES: Size | None = None  # None: the size of the mesh shape's `stage` axis, or 2 without a mesh shape.
    CIRCULAR_REPEAT: Size = 1  # How many times a microbatch goes round the stages.
    NUM_MICROBATCHES: Size | None = None  # None: as many as stages, unless MICROBATCH_SIZE is set.
    MICROBATCH_SIZE: Size | None = None  # Rows in a microbatch.
    STREAM_IO: bool = False  # Each stage stores a share of the waiting microbatches, not all of them.
    PIPELINE_BROADCAST_INPUTS: bool = False  # Each stage looks up masks and positions, rather than being passed them.
    EMB_W_DATA_DIMS: str | Sequence[str] = "data"  # In 2d sharding, the mesh axes of the tables' first dimension.
    DCN_MESH_SHAPE = [1, 1, 1, 1]

    def task(self) -> Config[SingleTask]:
        task, stack = self._unrolled_task()
        ici, dcn = self.ICI_MESH_SHAPE or [1, 1, 1, 1], self.DCN_MESH_SHAPE or [1, 1, 1, 1]
        stages = self.NUM_STAGES or max(2, ici[0] * dcn[0])
        if self.NUM_LAYERS % (stages * self.CIRCULAR_REPEAT):
            raise ConfigError(
                f"NUM_STAGES={stages} times CIRCULAR_REPEAT={self.CIRCULAR_REPEAT} must divide "
                f"NUM_LAYERS={self.NUM_LAYERS}."
            )
        stack.num_layers = self.NUM_LAYERS // (stages * self.CIRCULAR_REPEAT)
        task.model.lm_tpl.stacked_transformer_tpl = Config(
            layers.PipelinedTransformer,
            pipeline_stage=repeated(stack, self.CHECKPOINT_POLICY) if self.USE_REPEATED_LAYER else stack,
            num_pipeline_stages=stages,
            circular_repeat=self.CIRCULAR_REPEAT,
            num_pipeline_microbatches=self.NUM_MICROBATCHES or (None if self.MICROBATCH_SIZE else stages),
            pipeline_microbatch_size=self.MICROBATCH_SIZE,
            stream_io=self.STREAM_IO,
            pipeline_broadcast_inputs=self.PIPELINE_BROADCAST_INPUTS,
            checkpoint_policy=self.CHECKPOINT_POLICY or AutodiffCheckpointType.SAVE_NOTHING,
        )
        task.model.set(ici_mesh_shape=ici, dcn_mesh_shape=dcn)
        defaults.annotate(task, self._splits_residuals(), ["stage", *AXIS_NAMES])
        task.model.lm_tpl.stacked_transformer_tpl.weight_split_dims_mapping.stages = ["stage"]
        if self._added("SHARDING") == "2d":
            self._spread_ends_over_stages(task.model.lm_tpl)
        return added_knobs.apply(self, task)

    def _packs_input(self) -> bool:
        return True

    def _spread_ends_over_stages(self, lm: Config[Any]) -> None:
        """Before and after the pipeline, `stage` is one more axis for the batch."""
        rows = [("stage", "replica", "data"), None, "mdl"]
        embedding = lm.separate_embedding_tpl or lm.softmax_tpl
        embedding.activation_split_dims_mapping.set(emb_out_split_dims_mapping=list(rows), out=list(rows))
        lm.stacked_transformer_tpl.activation_split_dims_mapping.final_out = list(rows)
        for table in (embedding, lm.softmax_tpl):
            table.weight_split_dims_mapping.wt = [self.EMB_W_DATA_DIMS, "mdl"]


# Pax's class sets its parent's knobs again, all but three. That decides which value wins in a user's class that also
# derives from another subclass of the parent.
_LEFT_TO_PARENT = {"PACKED_INPUT", "EVAL_INTERVAL_STEPS", "TRAINING_OPTIMIZED_SHARDING"}
for _knob, _value in vars(TransformerLmSpmdAdafactor).items():
    if is_knob(_knob) and _knob not in {*_LEFT_TO_PARENT, *vars(TransformerLmSpmdPipelineAdafactor)}:
        setattr(TransformerLmSpmdPipelineAdafactor, _knob, _value)

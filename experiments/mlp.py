"""Pax's MLP experiment."""

from collections.abc import Sequence

from rebec import layers
from rebec.core.hints import Amount, Size, SplitDims
from rebec.experiments import added_knobs, defaults
from rebec.experiments.base import BaseExperiment
from rebec.experiments.registry import register
from rebec.experiments.transformer import Depth
from rebec.layers import Config
from rebec.trainer import SingleTask


@register
class ClassificationModelAdam(BaseExperiment):
    """A 384M-parameter MLP that predicts each token from the one before it, trained with Adam."""

    NUM_LAYER: Depth = 8  # The number of dense layers in the MLP.
    INPUT_DIM: Size = 4096  # The width of the MLP's embedding, which is also the number of classes.
    HIDDEN_DIM: Size = 7168  # The width between the MLP's layers.
    OUTPUT_DIM: Size = 4096  # The width of the MLP's last layer, which must equal INPUT_DIM.
    LEARNING_RATE: Amount | None = 1e-3  # The peak learning rate.
    WEIGHT_DECAY: Amount | None = 1e-3  # The weight decay, which is multiplied by the learning rate.
    CHECKPOINT_EVERY_N_STEPS = 5
    SUMMARY_INTERVAL_STEPS = 5
    NUM_TRAIN_STEPS = 10
    # The mesh axes that shard each of the MLP's weights, such as ["data", "mdl"].
    MLP_WEIGHT_SHARDING: SplitDims = None
    SOFTMAX_WEIGHT_SHARDING: SplitDims = None  # The mesh axes that shard the weight of the MLP's softmax.
    # The number of devices on the replica, data and mdl axes. None chooses a shape that fits.
    MESH_SHAPE: Sequence[int] | None = None
    TRAINING_OPTIMIZED_SHARDING: bool = True  # This knob has no effect on the MLP, as in Pax.

    def task(self) -> Config[SingleTask]:
        model = Config(layers.ClassificationMLPModel, name="classification_model")
        model.mlp_tpl.set(num_layers=self.NUM_LAYER, hidden_dims=self.HIDDEN_DIM, ici_mesh_shape=self.MESH_SHAPE)
        model.mlp_tpl.ff_tpl.set(input_dims=self.INPUT_DIM, output_dims=self.OUTPUT_DIM)
        model.mlp_tpl.weight_split_dims_mapping.wt = self.MLP_WEIGHT_SHARDING
        model.softmax_tpl.set(input_dims=self.INPUT_DIM, num_classes=self.INPUT_DIM)
        model.softmax_tpl.weight_split_dims_mapping.wt = self.SOFTMAX_WEIGHT_SHARDING
        task = Config(SingleTask, name="classification_task", model=model)
        defaults.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        defaults.set_sharding_annotations_v1(task, True, self.MESH_SHAPE or [1, 1, 1])
        return added_knobs.apply(self, task)

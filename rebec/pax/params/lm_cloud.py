"""Language models that train on constant batches, for timing."""

from rebec import layers
from rebec.experiments import added_knobs, defaults
from rebec.experiments.language import TransformerLmPmapAdam, TransformerLmSpmdAdafactor
from rebec.layers import AutodiffCheckpointType, Config
from rebec.pax.catalogue import SyntheticDataset
from rebec.trainer import SingleTask


class LmCloudTransformerAdam(TransformerLmPmapAdam, SyntheticDataset):
    """A replicated language model of 436M parameters, on constant batches."""

    NUM_LAYERS = 32
    VOCAB_SIZE = 32000
    NUM_HEADS = 16
    MODEL_DIMS = 1024
    HIDDEN_DIMS = 4096
    DROPOUT_PROB = 0.0
    LEARNING_RATE = 1e-3

    def task(self) -> Config[SingleTask]:
        task = super().task()
        task.train.learner.repeat_prefix_sep = "_"
        return task


class LmCloudTransformerAdamLimitSteps(LmCloudTransformerAdam):
    """A replicated language model of 159M parameters, for 2,000 steps on constant batches."""

    NUM_LAYERS = 10
    NUM_TRAIN_STEPS = 2000


class LmCloudSpmd(TransformerLmSpmdAdafactor, SyntheticDataset):
    """The base of the sharded language models on constant batches. Adam replaces its parent's Adafactor."""

    NUM_LAYERS = 10
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 8192
    ACTIVATION_CLS = layers.GELU
    USE_GATED_ACTIVATION = False
    USE_REPEATED_LAYER = True
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING

    def task(self) -> Config[SingleTask]:
        task = super().task()
        defaults.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        task.train.learner.repeat_prefix_sep = "_"
        return added_knobs.apply(self, task)


class LmCloudSpmd2B(LmCloudSpmd):
    """A language model of 2.1B parameters on 4 devices, on constant batches."""

    PERCORE_BATCH_SIZE = 8
    NUM_LAYERS = 18
    MODEL_DIMS = 3072
    HIDDEN_DIMS = 12288
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING
    ICI_MESH_SHAPE = [1, 4, 1]


class LmCloudSpmd2BLimitSteps(LmCloudSpmd2B):
    """A language model of 2.1B parameters on 4 devices, for 300 steps on constant batches."""

    NUM_TRAIN_STEPS = 300

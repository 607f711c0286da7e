"""The GPT and LLaMA models of Pax's GPU configs. Those for the Pile, LAMBADA and BoolQ read TRAIN_DATA here."""

import jax.numpy as jnp

from rebec import layers
from rebec.core.hints import Amount, Natural, Size
from rebec.layers import AutodiffCheckpointType, Config, WeightInit
from rebec.layers.stacks import innermost_stack
from rebec.pax.catalogue import SyntheticDataset, TransformerLmSpmdAdam
from rebec.pax.layers import CustomMetricsLM
from rebec.pax.params.gpt3 import configure_gpt3_task, three_norms
from rebec.pax.params.gpu_tasks import BoolQDataset, LambadaDataset, PileUnsupervisedDataset
from rebec.pax.params.llama_utils import BaseLLaMA
from rebec.trainer import SingleTask


class GPT126MBase(TransformerLmSpmdAdam):
    """A GPT of 126M parameters on 64 devices, and the base of the larger ones. A subclass adds a dataset."""

    MODEL_CLASS = CustomMetricsLM
    USE_REPEATED_LAYER = False
    ICI_MESH_SHAPE = [8, 1, 1]
    DCN_MESH_SHAPE = [8, 1, 1]
    FPROP_DTYPE = jnp.bfloat16
    MAX_STEPS: Natural = 600_000  # The step at which the run ends, unless NUM_TRAIN_STEPS is set.
    NUM_TRAIN_STEPS = property(lambda self: self.MAX_STEPS)
    MAX_SEQ_LEN = 2048
    VOCAB_SIZE = 50304
    PACKED_INPUT = True
    PERCORE_BATCH_SIZE = 4

    NUM_LAYERS = 12
    NUM_HEADS = 12
    MODEL_DIMS = 768
    HIDDEN_DIMS = 3072
    DIMS_PER_HEAD: Size | None = 64
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = property(lambda self: self.MAX_SEQ_LEN)
    USE_BIAS = True
    LAYERNORM_EPSILON: Amount = 1e-5  # What each layer norm adds to the variance.
    ATTEN_LOGIT_CAP = -1.0
    INIT_STD: Amount = 0.023  # The standard deviation of the initial weights.
    SOFTMAX_INIT_STD: Amount = 0.023  # The standard deviation of the softmax's initial weights.
    ACTIVATION_CLS = layers.GELU

    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.95
    LEARNING_RATE = 6e-4
    ADAM_EPSILON_ROOT = 0.0
    ADAM_EPSILON = 1e-8
    WEIGHT_DECAY = 0.1
    ADAM_CLIP_THRESHOLD = -1.0
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 636
    LR_COS_DECAY_START = 637
    LR_COS_DECAY_END = 500_000
    R_COS_MIN_RATIO = 0.1  # Pax's misspelling of LR_COS_MIN_RATIO. Nothing reads it.
    LR_COS_MAX = 1.0

    def task(self) -> Config[SingleTask]:
        task = configure_gpt3_task(self, super().task())
        model = task.model.set(apply_eval_sample_weights=True, params_init=WeightInit.Gaussian(self.INIT_STD))
        model.lm_tpl.softmax_tpl.params_init = WeightInit.Gaussian(self.SOFTMAX_INIT_STD)
        for norm in three_norms(model.lm_tpl):
            norm.reductions_in_fp32 = True
        return task


class GPT5BBase(GPT126MBase):
    """A GPT of 5B parameters on 256 devices. A subclass adds a dataset."""

    USE_REPEATED_LAYER = True
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 32, 1]
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_DOT_WITH_NO_BATCH_DIM
    MAX_STEPS = 75_000
    PERCORE_BATCH_SIZE = 8
    NUM_LAYERS = 24
    NUM_HEADS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 16384
    DIMS_PER_HEAD = 128
    INIT_STD = 0.01
    SOFTMAX_INIT_STD = 0.01
    LEARNING_RATE = 1.6e-4
    LR_COS_WARMUP = 115
    LR_COS_DECAY_START = 116
    LR_COS_DECAY_END = 62_500
    CHECKPOINT_EVERY_N_STEPS = 250
    SUMMARY_INTERVAL_STEPS = 10

    def task(self) -> Config[SingleTask]:
        task = super().task()
        innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).input_dropout_prob = 0.1
        return task


class GPT175BBase(GPT126MBase):
    """A GPT of 175B parameters on 256 devices. A subclass adds a dataset."""

    NUM_LAYERS = 96
    NUM_HEADS = 96
    MODEL_DIMS = 12288
    HIDDEN_DIMS = 49152
    DIMS_PER_HEAD = None
    VOCAB_SIZE = 50257
    USE_REPEATED_LAYER = True
    MAX_STEPS = 75_000
    ACTIVATION_CLS = layers.GELU
    USE_GATED_ACTIVATION = False
    SEPARATE_EMBEDDING = False
    TRAINABLE_POSITION_EMB = True
    ATTEN_LOGIT_CAP = -1.0
    LAYERNORM_EPSILON = 1e-5

    WEIGHT_DECAY = 0.1
    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.95
    ADAM_EPSILON = 1e-8
    ADAM_CLIP_THRESHOLD = -1.0
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LEARNING_RATE = 2e-5
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 265
    LR_COS_DECAY_START = 266
    LR_COS_DECAY_END = 108_600
    LR_COS_MAX = 1.0
    LR_COS_MIN_RATIO = 0.1

    EVAL_INTERVAL_STEPS = 100
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_EVERY_N_STEPS = 100
    CHECKPOINT_MAX_TO_KEEP = 10
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 32, 1]
    PERCORE_BATCH_SIZE = 6


class Synthetic126M(GPT126MBase, SyntheticDataset):
    """A GPT of 126M parameters on 64 devices, on constant batches."""


class Synthetic5B(GPT5BBase, SyntheticDataset):
    """A GPT of 5B parameters on 256 devices, on constant batches."""


class Synthetic175B(GPT175BBase, SyntheticDataset):
    """A GPT of 175B parameters on 256 devices, on constant batches."""


class Pile126M(GPT126MBase, PileUnsupervisedDataset):
    """A GPT of 126M parameters on 64 devices, for the Pile."""


class Pile5B(GPT5BBase, PileUnsupervisedDataset):
    """A GPT of 5B parameters on 256 devices, for the Pile."""


class Pile175B(GPT175BBase, PileUnsupervisedDataset):
    """A GPT of 175B parameters on 256 devices, for the Pile."""


GPT5B = Pile5B
GPT175B = Pile175B


class Lambada126M(GPT126MBase, LambadaDataset):
    """A GPT of 126M parameters on 64 devices, which reports LAMBADA's accuracy."""

    ICI_MESH_SHAPE = [8, 1, 1]

    def task(self) -> Config[SingleTask]:
        task = super().task()
        task.model.eval_task = "lambada"
        return task


class LLaMA7B(BaseLLaMA, BoolQDataset):  # type: ignore[misc]
    """LLaMA with 7B parameters on 8 devices, which reports BoolQ's accuracy."""

    NUM_LAYERS = 32
    VOCAB_SIZE = 32000
    DIMS_PER_HEAD = 128
    NUM_HEADS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 11008
    PERCORE_BATCH_SIZE = 16
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 1, 1]

    def task(self) -> Config[SingleTask]:
        task = super().task()
        answers = [self.TRUE_TOKEN, self.FALSE_TOKEN]
        task.model.set(eval_task="boolq", boolq_yn_tokens=answers, apply_eval_sample_weights=True)
        return task


class LLaMA13B(LLaMA7B):
    """LLaMA with 13B parameters on 8 devices, which reports BoolQ's accuracy."""

    NUM_LAYERS = 40
    VOCAB_SIZE = 32000
    DIMS_PER_HEAD = 128
    NUM_HEADS = 40
    MODEL_DIMS = 5120
    HIDDEN_DIMS = 13824
    PERCORE_BATCH_SIZE = 8
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 1, 1]


class LLaMA70B(LLaMA7B):
    """LLaMA with 70B parameters on 16 devices, which reports BoolQ's accuracy."""

    NUM_LAYERS = 80
    VOCAB_SIZE = 32000
    DIMS_PER_HEAD = 128
    NUM_HEADS = 64
    MODEL_DIMS = 8192
    HIDDEN_DIMS = 28672
    USE_MQA = True
    NUM_KV_HEADS = 8
    PERCORE_BATCH_SIZE = 4
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 2, 1]

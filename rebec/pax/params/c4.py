"""Language models that Pax trains on C4. Here they read TRAIN_DATA."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rebec import layers
from rebec.core.config import Configurable
from rebec.core.hints import Amount, Seed, Size
from rebec.experiments.base import BaseExperiment, Rows
from rebec.layers import AutodiffCheckpointType, Config
from rebec.pax import absent_data
from rebec.pax.catalogue import TransformerLmSpmdAdam
from rebec.pax.params import gpt3
from rebec.trainer import BaseInput, SingleTask

_log = logging.getLogger(__name__)


class C4UnsupervisedDataset(BaseExperiment):
    """A mix-in that needs TRAIN_DATA in place of C4."""

    PERCORE_BATCH_SIZE = 1
    # The number of rows for each device in an evaluation. None takes the training batch's size.
    PERCORE_EVAL_BATCH_SIZE: Rows | None = None
    MAX_SEQ_LEN = 1024
    TRAINING_SEED: Seed | None = 9876  # The seed for the order of the training data. None takes SEED.
    TRAINING_NUM_BATCHES_TO_SKIP = None  # Nothing reads this, since a resumed run finds its own place in the data.
    TRAIN_MIXTURE: str = "c4_lm_v301_gpt"  # The SeqIO mixture that TRAIN_DATA replaces.
    EVAL_MIXTURE: str = "c4_lm_v301_gpt_eval_tokenized"  # The SeqIO mixture that the evaluation data replaces.

    datasets = absent_data.datasets
    _dataset_common = absent_data.dataset_common

    def _text_inputs(self) -> list[Config[BaseInput]]:
        original = f"SeqIO's {self.TRAIN_MIXTURE} and {self.EVAL_MIXTURE}"
        train, *evaluation = absent_data.text_in_place_of(original, self)
        train.input_random_seed = self.TRAINING_SEED
        if self.PERCORE_EVAL_BATCH_SIZE is not None:
            for config in evaluation:
                config.batch_size = round(self.PERCORE_EVAL_BATCH_SIZE * (self._num_devices or jax.device_count()))
        return [train, *evaluation]


class StopAtTarget(Configurable):
    """An `early_stopping_fn` that stops a run once the `log_pplx` of every evaluation set is at most the target."""

    target_log_pplx: float | None = None  # None never stops the run.

    def __call__(self, metrics: Mapping[str, float], *_: object) -> bool:
        losses = [value for name, value in metrics.items() if name.endswith("/metrics/log_pplx")]
        has_reached = self.target_log_pplx is not None and bool(losses) and max(losses) <= self.target_log_pplx
        if has_reached:
            _log.info("The evaluation has reached TARGET_LOG_PPLX=%s.", self.target_log_pplx)
        return has_reached


def configure_gpt3_task(cls: Any, task_p: Config[SingleTask]) -> Config[SingleTask]:
    """Gives the task GPT-3's recipe and, unless it has an `early_stopping_fn`, a stop at TARGET_LOG_PPLX."""
    if task_p.early_stopping_fn is None:
        task_p.early_stopping_fn = Config(StopAtTarget, target_log_pplx=cls.TARGET_LOG_PPLX)
    return gpt3.configure_gpt3_task(cls, task_p)


class C4SpmdAdam(TransformerLmSpmdAdam, C4UnsupervisedDataset):  # type: ignore[misc]
    """A language model of 1.3B parameters on 8 devices, and the base of the others for C4."""

    NUM_LAYERS = 24
    NUM_HEADS = 32
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 8192
    DIMS_PER_HEAD: Size | None = None
    VOCAB_SIZE = 32128
    ACTIVATION_CLS = layers.GELU
    USE_GATED_ACTIVATION = False
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_DOT_FOR_MLPERF_200B
    CHECKPOINT_EVERY_N_STEPS = 1000
    ICI_MESH_SHAPE = [1, 4, 2]

    def task(self) -> Config[SingleTask]:
        task = super().task()
        gpt3.configure_decoder(self, task)
        return task


class C4SpmdGpt3AdamOrgHP(C4SpmdAdam):
    """GPT-3 with 175B parameters and its paper's hyperparameters, for C4. A subclass gives it a mesh."""

    MAX_SEQ_LEN = 2048
    NUM_LAYERS = 96
    NUM_HEADS = 96
    MODEL_DIMS = 12288
    HIDDEN_DIMS = 49152
    DIMS_PER_HEAD = None
    VOCAB_SIZE = 50257
    USE_REPEATED_LAYER = True
    ACTIVATION_CLS = layers.GELU
    USE_GATED_ACTIVATION = False
    SEPARATE_EMBEDDING = False
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = 16384
    ATTEN_LOGIT_CAP = -1.0
    LAYERNORM_EPSILON: Amount = 1e-5  # What each layer norm adds to the variance.

    LEARNING_RATE = 6e-5
    WEIGHT_DECAY = 0.1
    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.95
    ADAM_EPSILON = 1e-8
    ADAM_CLIP_THRESHOLD = -1.0
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 265
    LR_COS_DECAY_START = 266
    LR_COS_DECAY_END = 108_600
    LR_COS_MAX = 1.0
    LR_COS_MIN_RATIO = 0.1
    TARGET_LOG_PPLX: Amount | None = 2.69  # The evaluation loss at which the run stops. None never stops it.

    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING
    EVAL_INTERVAL_STEPS = 100
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_EVERY_N_STEPS = 100
    CHECKPOINT_MAX_TO_KEEP = 10

    def task(self) -> Config[SingleTask]:
        return configure_gpt3_task(self, super().task())


class C4Spmd1BAdam4Replicas(C4SpmdAdam):
    """A language model of 1.1B parameters on 4 devices, for C4."""

    NUM_LAYERS = 13
    MODEL_DIMS = 2560
    HIDDEN_DIMS = 10240
    NUM_HEADS = 20
    DIMS_PER_HEAD = 128
    PERCORE_BATCH_SIZE = 32
    MAX_SEQ_LEN = 1024
    VOCAB_SIZE = 32000
    FPROP_DTYPE = jnp.bfloat16
    USE_REPEATED_LAYER = True
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING
    ICI_MESH_SHAPE = [1, 4, 1]


class C4Spmd16BAdam32Replicas(C4SpmdAdam):
    """A language model of 16.5B parameters on 32 devices, for C4."""

    NUM_LAYERS = 36
    MODEL_DIMS = 6144
    HIDDEN_DIMS = 24576
    NUM_HEADS = 48
    DIMS_PER_HEAD = 128
    PERCORE_BATCH_SIZE = 16
    MAX_SEQ_LEN = 1024
    VOCAB_SIZE = 32000
    FPROP_DTYPE = jnp.bfloat16
    USE_REPEATED_LAYER = True
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING
    ICI_MESH_SHAPE = [1, 16, 2]

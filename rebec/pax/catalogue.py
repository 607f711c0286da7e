"""The base classes in Pax's `lm_cloud` and `c4` modules. `params` has the experiments that are built on them."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from rebec.core.hints import Amount
from rebec.experiments.base import BaseExperiment
from rebec.experiments.language import TransformerLmSpmdAdafactor
from rebec.experiments.pipelined import TransformerLmSpmdPipelineAdafactor
from rebec.layers import Config
from rebec.layers.embeddings import LookupStyle
from rebec.layers.stacks import innermost_stack
from rebec.pax.synthetic import LingvoInputAdaptor, SyntheticLmData
from rebec.trainer import BaseInput, SingleTask, optimizers, schedules


class SyntheticDataset(BaseExperiment):
    """A mix-in that trains and evaluates on constant batches. Each process supplies the rows for its own devices."""

    PERCORE_BATCH_SIZE = 16
    MAX_SEQ_LEN = 1024

    def _dataset_common(self, is_training: bool) -> Config[Any]:
        devices = self._num_devices // self._num_processes if self._num_devices else jax.local_device_count()
        generator = SyntheticLmData.config(batch_size=self._rows_on(devices), seq_len=self._added("MAX_SEQ_LEN"))
        return Config(LingvoInputAdaptor, input=generator, is_training=is_training)

    def datasets(self) -> list[Config[BaseInput]]:
        return [self._dataset_common(is_training=True), self._dataset_common(is_training=False)]


class C4Adam:
    """The knobs and the Adam optimizer that the two base classes in Pax's `c4` module add to their parents."""

    NUM_LAYERS = 32
    NUM_HEADS = 16
    MODEL_DIMS = 1024
    HIDDEN_DIMS = 4096
    FPROP_DTYPE = jnp.float32
    PACKED_INPUT = True
    USE_BIAS: bool = False
    EMBEDDING_LOOKUP_STYLE: LookupStyle = "matmul"
    LEARNING_RATE: Amount | None = 1e-3  # The peak learning rate. None takes GPT-3's, which depends on the batch.
    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.99
    ADAM_EPSILON = 1e-6
    ADAM_EPSILON_ROOT = 0.0
    ADAM_CLIP_THRESHOLD = 1.0
    ZERO_MEANS_DEFAULT: bool = False  # Reads a 0 in the knobs of Adam and its clipping as None, which Pax does.
    LR_SCHEDULE: Literal["linear_rampup_exponential_decay", "linear_rampup_cosine_decay"] = (
        "linear_rampup_exponential_decay"
    )
    LR_LRED_WARMUP = LR_COS_WARMUP = 4000
    LR_LRED_DECAY_START = LR_COS_DECAY_START = 4001
    LR_LRED_DECAY_END = LR_COS_DECAY_END = 300_000
    LR_LRED_MIN_RATIO = LR_COS_MIN_RATIO = 0.1
    LR_LRED_MAX = LR_COS_MAX = 1.0

    def task(self: Any) -> Config[SingleTask]:
        task = super().task()  # type: ignore[misc]
        lm = task.model.lm_tpl
        lm.packed_input = self.PACKED_INPUT
        layer = innermost_stack(lm.stacked_transformer_tpl).transformer_layer_params_tpl
        layer.tr_atten_tpl.use_bias = self.USE_BIAS
        embedding = lm.separate_embedding_tpl or lm.softmax_tpl
        embedding.lookup_style = self.EMBEDDING_LOOKUP_STYLE

        is_cosine = self.LR_SCHEDULE == "linear_rampup_cosine_decay"
        schedule = Config(schedules.LinearRampupCosineDecay if is_cosine else schedules.LinearRampupExponentialDecay)
        prefix = "LR_COS_" if is_cosine else "LR_LRED_"
        for field in ("warmup_steps", "decay_start", "decay_end", "min_ratio", "max"):
            knob = prefix + field.removesuffix("_steps").upper()
            setattr(schedule, field, getattr(self, knob))
        if is_cosine:
            self._scale_to_batch(schedule)
        rate = self.LEARNING_RATE
        if rate is None:
            rate = 2e-5 if self._global_batch() <= 3584 else 3e-5

        def or_default(value: float | None, default: float) -> float:
            return default if value is None or (value == 0 and self.ZERO_MEANS_DEFAULT) else value

        task.train.learner.optimizer = optimizers.Adam.config(
            learning_rate=rate,
            lr_schedule=schedule,
            weight_decay=self.WEIGHT_DECAY or 0.0,
            beta1=or_default(self.ADAM_BETA1, 0.9),
            beta2=or_default(self.ADAM_BETA2, 0.999),
            epsilon=or_default(self.ADAM_EPSILON, 1e-6),
            epsilon_root=self.ADAM_EPSILON_ROOT or 0.0,
            clip_gradient_norm_to_value=or_default(self.CLIP_GRADIENT_NORM_TO_VALUE, 5.0),
            clip_threshold=or_default(self.ADAM_CLIP_THRESHOLD, 1.0),
        )
        return task

    def _scale_to_batch(self, schedule: Config[Any]) -> None:
        """Fills in the steps that are None with GPT-3's, which are for batches of 1,536 rows."""
        if schedule.warmup_steps is None:
            schedule.warmup_steps = math.ceil(265 * 1536 / self._global_batch())
        if schedule.decay_start is None:
            schedule.decay_start = schedule.warmup_steps + 1
        if schedule.decay_end is None:
            schedule.decay_end = math.ceil(108_600 * 1536 / self._global_batch())

    def _global_batch(self: Any) -> int:
        if self._added("PERCORE_BATCH_SIZE") is None:
            return self._added("BATCH_SIZE")
        return self._rows_on(self._num_devices or jax.device_count())


class TransformerLmSpmdAdam(C4Adam, TransformerLmSpmdAdafactor):  # type: ignore[misc]
    """A language model trained with Adam. As in Pax, NUM_HEADS times DIMS_PER_HEAD must equal MODEL_DIMS."""


class TransformerLmSpmdPipelineAdam(C4Adam, TransformerLmSpmdPipelineAdafactor):  # type: ignore[misc]
    """A pipelined language model trained with Adam. NUM_HEADS times DIMS_PER_HEAD must equal MODEL_DIMS."""

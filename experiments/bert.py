"""Pax's two BERT experiments, and the base class of Rebec's BERT presets."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from rebec import layers
from rebec.core.errors import ConfigError
from rebec.core.hints import Count, Natural
from rebec.data import tokenizers
from rebec.experiments import added_knobs, defaults
from rebec.experiments.base import BaseExperiment
from rebec.experiments.inputs import tokenizer_name
from rebec.experiments.knobs import is_set_by_user, knob_rank
from rebec.experiments.registry import register
from rebec.experiments.transformer import TransformerExperiment, repeated
from rebec.layers import AutodiffCheckpointType, Config
from rebec.trainer import SingleTask


class BertExperiment(TransformerExperiment):
    """The knobs and the model config that all BERT experiments share."""

    # Which activations repeated layers save for the backward pass, instead of recomputing them.
    CHECKPOINT_POLICY: AutodiffCheckpointType
    ENABLE_BFLOAT16: bool  # Whether the model computes in bfloat16. The weights stay in float32.
    # The id that replaces a masked token. Unless you set it, the tokenizer's is used, which is 0 for bytes.
    MASK_TOKEN_ID: Natural

    def _bert_task(self, model: Config[Any], combine_qkv: bool) -> Config[SingleTask]:
        model.fprop_dtype = jnp.bfloat16 if self.ENABLE_BFLOAT16 else None
        lm, stack = self._lm(model, atten_logit_cap=50.0, use_bias=False, combine_qkv=combine_qkv)
        lm.set(model_type=layers.LanguageModelType.BIDIRECTIONAL, packed_input=True)
        lm.softmax_tpl.soft_cap_logits = 30.0
        if self.USE_REPEATED_LAYER:
            lm.stacked_transformer_tpl = repeated(stack, self.CHECKPOINT_POLICY)
        return Config(SingleTask, name="bert_task", model=model)

    def _model(self) -> Config[Any]:
        return Config(layers.BertModel, name="bert_lm", mask_token_id=mask_id_of(self))


def mask_id_of(experiment: BaseExperiment) -> int:
    """Returns the experiment's MASK_TOKEN_ID if the user has set it, and otherwise its tokenizer's mask token."""
    if is_set_by_user(experiment, "MASK_TOKEN_ID"):
        return experiment.MASK_TOKEN_ID
    name = tokenizer_name(experiment._added)
    mask_id = tokenizers.load(name).mask_id
    if mask_id is None:
        raise ConfigError(
            f"TOKENIZER={name!r:.300} has no mask token. Set MASK_TOKEN_ID to an id that text never has, or add "
            "'[MASK]' to EXTRA_TOKENS."
        )
    return mask_id


@register
class TransformerBertPmapAdam(BertExperiment):
    """A 5M-parameter BERT, replicated on every device and trained with Adam."""

    NUM_LAYERS = 4
    VOCAB_SIZE = 32000
    MODEL_DIMS = 128
    HIDDEN_DIMS = 512
    NUM_HEADS = 8
    DROPOUT_PROB = 0.0
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.ReLU
    USE_GATED_ACTIVATION = False
    USE_REPEATED_LAYER = False
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_DOT_WITH_NO_BATCH_DIM
    ENABLE_BFLOAT16 = True
    MASK_TOKEN_ID = 0
    FORCE_MASK_GENERATION: bool = False  # Whether the model masks tokens itself even if the batch is already masked.
    LEARNING_RATE = 1e-3
    WEIGHT_DECAY = 1e-3
    DECAY_END = 300_000
    CHECKPOINT_EVERY_N_STEPS = 5000

    def task(self) -> Config[SingleTask]:
        task = self._bert_task(self._model().set(force_mask_generation=self.FORCE_MASK_GENERATION), combine_qkv=False)
        defaults.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY, decay_end=self.DECAY_END)
        return added_knobs.apply(self, task)


@register
class TransformerBertSpmdAdafactor(BertExperiment):
    """A 436M-parameter BERT, sharded over a mesh and trained with Adafactor."""

    NUM_LAYERS = 32
    VOCAB_SIZE = 32000
    MODEL_DIMS = 1024
    HIDDEN_DIMS = 4096
    NUM_HEADS = 16
    DROPOUT_PROB = 0.0
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.ReLU
    USE_GATED_ACTIVATION = False
    USE_REPEATED_LAYER = False
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_DOT_WITH_NO_BATCH_DIM
    ENABLE_BFLOAT16 = False
    MASK_TOKEN_ID = 0
    LEARNING_RATE = 1e-3
    WEIGHT_DECAY = 1e-3
    DECAY_END = 100_000
    CHECKPOINT_EVERY_N_STEPS = 500
    # How many of the newest checkpoints are kept, besides one for every 12 hours.
    CHECKPOINT_SAVE_MAX_TO_KEEP: Count | None = 10
    CHECKPOINT_MAX_TO_KEEP: Count | None  # A subclass may set this in place of CHECKPOINT_SAVE_MAX_TO_KEEP.
    # The number of devices on the replica, data and mdl axes. None chooses a shape that fits.
    MESH_SHAPE: Sequence[int] | None = None
    TRAINING_OPTIMIZED_SHARDING = True

    def task(self) -> Config[SingleTask]:
        task = self._bert_task(self._model(), combine_qkv=True)
        knob = min("CHECKPOINT_SAVE_MAX_TO_KEEP", "CHECKPOINT_MAX_TO_KEEP", key=lambda name: knob_rank(self, name))
        task.train.save_max_to_keep = getattr(self, knob)
        defaults.set_default_adafactor(task, self.LEARNING_RATE, self.WEIGHT_DECAY, decay_end=self.DECAY_END)
        defaults.set_sharding_annotations_v1(task, self._splits_residuals(), self.MESH_SHAPE or [1, 1, 1])
        return added_knobs.apply(self, task)


class BertPreset(TransformerBertSpmdAdafactor):
    """The base of Rebec's BERT presets, which choose the dtype and the checkpoint policy to suit the device."""

    ENABLE_BFLOAT16: bool | None = None  # None uses bfloat16 on a GPU or TPU that supports it.
    # None saves as many activations as fit in the device's memory.
    CHECKPOINT_POLICY: AutodiffCheckpointType | None = None
    FIT_SCHEDULE = True

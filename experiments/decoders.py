"""GPT-2 and Llama: the same layers, with other values for the same knobs."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from rebec import layers
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count
from rebec.experiments.language import TransformerLmSpmdAdafactor
from rebec.experiments.registry import register
from rebec.layers import Config, WeightInit
from rebec.layers.normalizations import BaseNormalization
from rebec.trainer import SingleTask, optimizers, schedules


class DecoderExperiment(TransformerLmSpmdAdafactor):
    """Pax's language model without what is peculiar to Pax: its caps, learned query scale and scaled embeddings."""

    NUM_HEADS = 12
    DIMS_PER_HEAD: Count | None = None  # The width of a head. None: MODEL_DIMS over NUM_HEADS.
    NUM_KV_HEADS: Count | None = None  # Heads of keys and values; fewer than NUM_HEADS gives grouped-query attention.
    NORM_CLS: type[BaseNormalization]  # LayerNorm or RmsNorm.
    NORM_EPSILON: Amount = 1e-5  # Added to the variance in every norm.
    USE_BIAS: bool  # In attention's projections.
    USE_FFN_BIAS: bool  # In feed-forward blocks.
    USE_ROTARY_POSITION_EMB: bool  # Rotates queries and keys, in place of the sinusoids.
    ROTARY_BASE: Amount = 10_000.0  # The longest timescale of rotary positions.
    ROTARY_SCALING: Mapping[str, float] | None = None  # The four numbers of Llama 3.1's `rope_scaling`, by their names.
    CONTEXT_LEN: Count | None = None  # The longest text that an export is marked for, if more than MAX_SEQ_LEN.
    INIT_STDDEV: Amount = 0.02  # Of every initial matrix.
    ATTEN_LOGIT_CAP = None
    SOFTMAX_CAP_LOGITS = None
    COMBINE_QKV = False

    LEARNING_RATE = 6e-4
    WEIGHT_DECAY = 0.1
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    DECAY_NORMS_AND_BIASES = False
    FIT_SCHEDULE = True
    WARMUP_STEPS = 700
    DECAY_END = 20_000
    NUM_TRAIN_STEPS = 20_000

    def _unrolled_task(self) -> tuple[Config[SingleTask], Config[Any]]:
        task, stack = super()._unrolled_task()
        lm, layer = task.model.lm_tpl, stack.transformer_layer_params_tpl
        task.model.params_init = lm.softmax_tpl.params_init = WeightInit.Gaussian(self.INIT_STDDEV)
        (lm.separate_embedding_tpl or lm.softmax_tpl).scale_sqrt_depth = False
        lm.softmax_tpl.feed_forward_tpl.has_bias = False
        lm.final_ln_tpl, layer.ln_tpl = self._norm(), self._norm()
        layer.tr_fflayer_tpl.set(ln_tpl=self._norm(), has_bias=self.USE_FFN_BIAS)
        layer.tr_atten_tpl.set(
            num_kv_heads=self.NUM_KV_HEADS,
            use_bias=self.USE_BIAS,
            internal_enable_per_dim_scale=False,
            scale_query_by_dim_per_head=True,
        )
        if self.USE_ROTARY_POSITION_EMB:
            layer.tr_atten_tpl.rotary_position_emb_tpl.set(max_timescale=self.ROTARY_BASE, scaling=self.ROTARY_SCALING)
            if not self.TRAINABLE_POSITION_EMB:
                lm.position_emb_tpl = None
        task.model.decoder_tpl.seqlen = self.CONTEXT_LEN or 0
        task.train.learner.optimizer = self._adamw()
        return task, stack

    def _norm(self) -> Config[Any]:
        norm = Config(self.NORM_CLS)
        fields = {"epsilon": self.NORM_EPSILON, "direct_scale": True}
        fields |= {"reductions_in_fp32": True, "intermediate_dtype": jnp.float32}  # Each class has its own word for it.
        return norm.set(**{name: value for name, value in fields.items() if hasattr(norm, name)})

    def _adamw(self) -> Config[Any]:
        """With GPT-3's settings, which Llama kept."""
        warmup = self._added("WARMUP_STEPS")
        return optimizers.Adam.config(
            beta2=0.95,
            epsilon=1e-8,
            clip_threshold=None,
            learning_rate=self.LEARNING_RATE,
            weight_decay=self.WEIGHT_DECAY,
            clip_gradient_norm_to_value=self.CLIP_GRADIENT_NORM_TO_VALUE,
            lr_schedule=schedules.LinearRampupCosineDecay.config(
                warmup_steps=warmup, decay_start=warmup + 1, decay_end=self.DECAY_END, min_ratio=0.1, max=1.0
            ),
        )

    def _num_heads(self) -> int:
        heads = self.NUM_HEADS or super()._num_heads()  # With both knobs set, heads need not add up to MODEL_DIMS.
        if heads % (self.NUM_KV_HEADS or heads):
            raise ConfigError(f"NUM_KV_HEADS={self.NUM_KV_HEADS} must divide NUM_HEADS={heads}. Change either.")
        return heads


@register
class Gpt2(DecoderExperiment):
    """GPT-2 with 124M parameters: LayerNorm, learned positions, GELU and biases, with AdamW."""

    NUM_LAYERS = 12
    VOCAB_SIZE = 50257
    MODEL_DIMS = 768
    HIDDEN_DIMS = 3072
    NORM_CLS = layers.LayerNorm
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.GELU
    USE_BIAS = True
    USE_FFN_BIAS = True
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = 1024


@register
class Llama(DecoderExperiment):
    """A 122M-parameter Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU, with AdamW."""

    NUM_LAYERS = 12
    VOCAB_SIZE = 32000
    MODEL_DIMS = 768
    HIDDEN_DIMS = 2048
    NUM_KV_HEADS: Count | None = 2
    NORM_CLS = layers.RmsNorm
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.SiLU
    USE_GATED_ACTIVATION = True
    USE_BIAS = False
    USE_FFN_BIAS = False
    USE_ROTARY_POSITION_EMB = True
    SEPARATE_EMBEDDING = True

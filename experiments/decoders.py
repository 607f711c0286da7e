"""The base classes of the decoders in `families/`, which share their layers and differ only in their knobs."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp

from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, DType, Size
from rebec.experiments.expert_knobs import ExpertKnobs
from rebec.experiments.knobs import is_set_by_user
from rebec.experiments.language import TransformerLmSpmdAdafactor
from rebec.layers import AutodiffCheckpointType, Config, WeightInit
from rebec.layers.normalizations import BaseNormalization
from rebec.layers.rotary_scaling import Scaling
from rebec.trainer import SingleTask, optimizers, schedules


class DecoderExperiment(ExpertKnobs, TransformerLmSpmdAdafactor):
    """A standard decoder: Pax's language model without its logit caps, learned query scale and scaled embeddings."""

    NUM_HEADS = 12
    DIMS_PER_HEAD: Size | None = None  # None makes a head MODEL_DIMS / NUM_HEADS wide.
    # The number of key and value heads. Fewer than NUM_HEADS gives grouped-query attention.
    NUM_KV_HEADS: Size | None = None
    NORM_CLS: type[BaseNormalization]  # The class of the norms: LayerNorm or RmsNorm.
    NORM_EPSILON: Amount = 1e-5  # The constant that every norm adds to the variance.
    NORM_ADDS_ONE: bool = False  # Whether every norm multiplies by 1 + its weight, as Gemma's do.
    # A norm on queries and keys. True or "per_head" takes each head alone, and "all_heads" takes them together.
    QK_NORM: bool | Literal["per_head", "all_heads"] = False
    CLIP_QKV: Amount | None = None  # The largest magnitude of queries, keys and values, after QK_NORM.
    # How many tokens a query sees, itself included. A list such as [4096, None] is a pattern that repeats over layers.
    SLIDING_WINDOW: Count | Sequence[Count | None] | None = None
    # Attention's logits are divided by the square root of this. None takes the width of a head.
    QUERY_SCALE_DIMS: Count | None = None
    SCALE_EMBEDDING: bool = False  # Whether token embeddings are multiplied by the square root of MODEL_DIMS.
    # Whether attention's projections have biases. With "qkv", all but the output projection have them.
    USE_BIAS: bool | Literal["qkv"]  # type: ignore[assignment]
    USE_FFN_BIAS: bool  # Whether the feed-forward blocks have biases.
    USE_ROTARY_POSITION_EMB: bool  # Rotary positions replace the sinusoidal positions in this model.
    ROTARY_BASE: Amount = 10_000.0  # The longest timescale of rotary positions.
    # A dict like Transformers' `rope_scaling`, whose `rope_type` is "linear", "llama3", "yarn" or "longrope".
    ROTARY_SCALING: Scaling | None = None
    ROTARY_FRACTION: Amount = 1.0  # The share of each head that rotates.
    # Which layers have rotary positions, as a pattern such as [True, True, True, False]. With None, all have them.
    ROTARY_LAYERS: Sequence[bool] | None = None
    # The ROTARY_BASE of layers with a window, which then have no ROTARY_SCALING. With None, all layers rotate alike.
    WINDOW_ROTARY_BASE: Amount | None = None
    Z_LOSS: Amount = 0.0  # The weight of a loss on the squared log of the softmax's denominator, such as 1e-4.
    CONTEXT_LEN: Count | None = None  # The context length that an export declares, if it is more than MAX_SEQ_LEN.
    INIT_STDDEV: Amount = 0.02  # The standard deviation with which every matrix is initialized.
    ATTEN_LOGIT_CAP: float | None = None
    SOFTMAX_CAP_LOGITS: float | None = None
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
        lm = task.model.lm_tpl
        layer = stack.transformer_layer_params_tpl
        task.model.params_init = lm.softmax_tpl.params_init = WeightInit.Gaussian(self.INIT_STDDEV)
        embedding = lm.separate_embedding_tpl or lm.softmax_tpl
        embedding.scale_sqrt_depth = self.SCALE_EMBEDDING
        lm.softmax_tpl.z_loss_weight = self.Z_LOSS
        lm.softmax_tpl.feed_forward_tpl.has_bias = False
        lm.final_ln_tpl = self._norm()
        layer.ln_tpl = self._norm()
        layer.tr_fflayer_tpl.set(ln_tpl=self._norm(), has_bias=self.USE_FFN_BIAS)
        self._set_attention(layer.tr_atten_tpl)
        if self.USE_ROTARY_POSITION_EMB and not self.TRAINABLE_POSITION_EMB:
            lm.position_emb_tpl = None
        self._set_context_length(task.model)
        self._add_experts(stack)
        task.train.learner.optimizer = self._adamw()
        return task, stack

    def _set_context_length(self, model: Config[Any]) -> None:
        model.decoder_tpl.seqlen = self.CONTEXT_LEN or 0

    def _set_attention(self, attention: Config[Any]) -> None:
        attention.set(
            num_kv_heads=self.NUM_KV_HEADS,
            use_bias=bool(self.USE_BIAS),
            omits_output_bias=self.USE_BIAS == "qkv",
            internal_enable_per_dim_scale=False,
            scale_query_by_dim_per_head=True,
            query_scale_dims=self.QUERY_SCALE_DIMS,
            sliding_window=self.SLIDING_WINDOW,
            clip_qkv=self.CLIP_QKV,
        )
        if self.QK_NORM:
            attention.set(qk_norm_tpl=self._norm(), qk_norm_spans_heads=self.QK_NORM == "all_heads")
        if self.USE_ROTARY_POSITION_EMB:
            attention.rotary_layers = self.ROTARY_LAYERS
            attention.rotary_position_emb_tpl.set(
                max_timescale=self.ROTARY_BASE, scaling=self.ROTARY_SCALING, fraction=self.ROTARY_FRACTION
            )
            if self.SLIDING_WINDOW is not None:
                attention.window_rotary_base = self.WINDOW_ROTARY_BASE

    def _norm(self) -> Config[Any]:
        norm = Config(self.NORM_CLS)
        fields = {"epsilon": self.NORM_EPSILON, "direct_scale": not self.NORM_ADDS_ONE}
        # LayerNorm and RmsNorm have different fields for computing in float32.
        fields |= {"reductions_in_fp32": True, "intermediate_dtype": jnp.float32}
        return norm.set(**{name: value for name, value in fields.items() if hasattr(norm, name)})

    def _adamw(self) -> Config[Any]:
        """Returns the config of AdamW with GPT-3's settings, which Llama kept."""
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


class FineTuning(DecoderExperiment):
    """The defaults for fine-tuning a pretrained decoder. Each family puts this class before its own."""

    FPROP_DTYPE: DType | None = None  # None uses bfloat16 on a GPU or TPU that supports it, and float32 elsewhere.
    # None saves as many activations as fit in the device's memory.
    CHECKPOINT_POLICY: AutodiffCheckpointType | None = None
    USE_REPEATED_LAYER = True
    LEARNING_RATE = 5e-5
    LR_SCHEDULE = "constant"  # A constant rate suits a run of any length, and lets the run be extended.
    WEIGHT_DECAY = 0.0
    WARMUP_STEPS = 0  # A few examples may make only one step, whose rate would be 0.
    SUMMARY_INTERVAL_STEPS = 10
    EVAL_INTERVAL_STEPS = 50
    CHECKPOINT_EVERY_N_STEPS = 250
    CHECKPOINT_MAX_TO_KEEP = 3

    @property
    def NUM_EPOCHS(self) -> float | None:  # type: ignore[override]
        """Three epochs, unless the user sets NUM_TRAIN_STEPS. No one number of steps suits data sets of every size."""
        return None if is_set_by_user(self, "NUM_TRAIN_STEPS") else 3

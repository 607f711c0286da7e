"""The base of the LLaMA classes in Pax's GPU configs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from rebec import layers
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Natural, Size
from rebec.core.mesh import AXIS_NAMES
from rebec.experiments import defaults
from rebec.layers import Config
from rebec.pax.catalogue import TransformerLmSpmdAdam
from rebec.pax.layers import CustomMetricsLM, LLaMARotaryEmbedding, MultiQueryDotProductAttention
from rebec.trainer import SingleTask


class BaseLLaMA(TransformerLmSpmdAdam):
    """The base of Pax's LLaMA models, whose stack is always unrolled and has no dropout."""

    MODEL_CLASS = CustomMetricsLM
    BOS_ID = 1  # Nothing reads this, since the tokenizer has its own start token.
    EOS_ID = 2  # Nothing reads this, since the tokenizer has its own end token.
    MAX_STEPS: Natural = 0  # The step at which the run ends, unless NUM_TRAIN_STEPS is set.
    NUM_TRAIN_STEPS = property(lambda self: self.MAX_STEPS)
    NUM_LAYERS = 32
    VOCAB_SIZE = 32000
    DIMS_PER_HEAD = 128
    NUM_HEADS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 16384
    FPROP_DTYPE = jnp.bfloat16
    MODEL_DTYPE = jnp.bfloat16  # Nothing reads this, so the weights stay in float32.
    USE_MQA: bool = False  # Whether the query heads share NUM_KV_HEADS key and value heads.
    NUM_KV_HEADS: Size  # The number of key and value heads, with USE_MQA.
    ACTIVATION_CLS = layers.SiLU
    USE_GATED_ACTIVATION = True
    RMS_NORM_EPSILON: Amount = 1e-5  # What each norm adds to the mean square.
    ICI_MESH_SHAPE = [1, 1, 1]
    DCN_MESH_SHAPE: Sequence[int] | None = None
    TRAINING_OPTIMIZED_SHARDING = True

    def task(self) -> Config[SingleTask]:
        task = super().task()
        lm = task.model.lm_tpl.set(
            packed_input=False,
            position_emb_tpl=None,
            separate_embedding_tpl=Config(layers.Embedding),
            softmax_tpl=Config(layers.FullSoftmax),
            final_ln_tpl=self._norm(),
        )
        lm.softmax_tpl.feed_forward_tpl.has_bias = False
        lm.stacked_transformer_tpl = Config(
            layers.StackedTransformer,
            num_layers=self.NUM_LAYERS,
            model_dims=self.MODEL_DIMS,
            hidden_dims=self.HIDDEN_DIMS,
            num_heads=self._num_heads(),
            dim_per_head=self.DIMS_PER_HEAD,
        )
        layer = lm.stacked_transformer_tpl.transformer_layer_params_tpl
        layer.set(norm_policy="pre", ln_tpl=self._norm(), tr_atten_tpl=self._attention())
        layer.tr_fflayer_tpl.set(
            ln_tpl=self._norm(),
            has_bias=False,
            activation_tpl=Config(self.ACTIVATION_CLS),
            use_gated_activation=self.USE_GATED_ACTIVATION,
        )
        if self.ICI_MESH_SHAPE is not None:
            defaults.annotate(task, self._splits_residuals(), list(AXIS_NAMES))
        return task

    def _norm(self) -> Config[Any]:
        return Config(layers.RmsNorm, direct_scale=True, epsilon=self.RMS_NORM_EPSILON, intermediate_dtype=jnp.float32)

    def _attention(self) -> Config[Any]:
        attention: Config[Any]
        if not self.USE_MQA:
            attention = Config(layers.DotProductAttention, combine_qkv=True, internal_enable_per_dim_scale=False)
        elif hasattr(self, "NUM_KV_HEADS"):
            attention = Config(MultiQueryDotProductAttention, num_kv_heads=self.NUM_KV_HEADS)
        else:
            raise ConfigError("USE_MQA needs NUM_KV_HEADS. Set both in a subclass, or start from LLaMA70B.")
        rotation = Config(LLaMARotaryEmbedding)
        return attention.set(use_bias=False, use_rotary_position_emb=True, rotary_position_emb_tpl=rotation)

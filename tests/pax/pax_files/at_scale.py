"""A file in the styles of Pax's own: deep inheritance, idle knobs, hundreds of devices, and data that Rebec lacks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from paxml import base_experiment, seqio_input
from paxml.contrib.gpu.scripts_gpu import configs, saxml_layers, tasks
from paxml.tasks.lm import input_generator, model_params
from paxml.tasks.lm.params import c4, lm_cloud
from praxis import base_input, base_layer, layers, optimizers, pax_fiddle, schedules
from praxis.contrib.gpu.scripts_gpu.models import CustomMetricsLM

Policy = layers.AutodiffCheckpointType
Gaussian = base_layer.WeightInit.Gaussian


def stack_of(task):
    stack = task.model.lm_tpl.stacked_transformer_tpl
    if stack.cls == layers.PipelinedTransformer:
        stack = stack.pipeline_stage
    return stack.block if issubclass(stack.cls, layers.StackedTransformerRepeated) else stack


class Constant(base_experiment.BaseExperiment):
    PERCORE_BATCH_SIZE = 16
    MAX_SEQ_LEN = 1024

    def datasets(self):
        assert len(jax.devices()) == jax.device_count() == jax.process_count() * len(jax.local_devices())
        rows = round(self.PERCORE_BATCH_SIZE * jax.local_device_count())
        generator = input_generator.SyntheticLmData.HParams(batch_size=rows, seq_len=self.MAX_SEQ_LEN)
        adaptor = pax_fiddle.Config(base_input.LingvoInputAdaptor, input=generator)
        return [adaptor.clone().set(is_training=is_training) for is_training in (True, False)]


class Mixture(base_experiment.BaseExperiment):
    PERCORE_BATCH_SIZE = 1
    MAX_SEQ_LEN = 2048
    SHUFFLE_SEED = 7

    def datasets(self):
        rows = int(self.PERCORE_BATCH_SIZE * jax.local_device_count())
        lengths = {"targets": self.MAX_SEQ_LEN}
        return [pax_fiddle.Config(seqio_input.SeqIOInput, batch_size=rows, seed=self.SHUFFLE_SEED, lengths=lengths)]


class Pipelined(model_params.TransformerLmSpmdPipelineAdafactor, Constant):
    NUM_LAYERS = 96
    MODEL_DIMS = 12288
    HIDDEN_DIMS = 4 * MODEL_DIMS
    ACTIVATION_CLS = layers.GELU
    USE_REPEATED_LAYER = True
    CHECKPOINT_POLICY = Policy.SAVE_NOTHING
    PERCORE_BATCH_SIZE = 0.5
    MICROBATCH_SIZE = 8
    NUM_STAGES = 8
    ICI_MESH_SHAPE = [8, 1, 8, 4]

    def task(self):
        task = super().task()
        model_params.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        task.train.learner.repeat_prefix_sep = "_"
        return task


class Circular(Pipelined):
    NUM_LAYERS = 32
    CIRCULAR_REPEAT = 4
    STREAM_IO = True
    USE_REPEATED_LAYER = False
    PERCORE_BATCH_SIZE = 0.125
    MICROBATCH_SIZE = 2
    ICI_MESH_SHAPE = [1, 1, 4, 8]
    DCN_MESH_SHAPE = [8, 1, 1, 1]


class OwnAdam(model_params.TransformerLmSpmdPipelineAdafactor, Mixture):
    """Works out its own rate and steps where their knobs are None."""

    NUM_LAYERS = 96
    NUM_HEADS = 96
    DIMS_PER_HEAD = None
    MODEL_DIMS = 12288
    HIDDEN_DIMS = 49152
    VOCAB_SIZE = 50257
    FPROP_DTYPE = jnp.float32
    PACKED_INPUT = True
    USE_BIAS = False
    USE_REPEATED_LAYER = True
    ACTIVATION_CLS = layers.GELU
    TRAINABLE_POSITION_EMB = True
    ATTEN_LOGIT_CAP = -1.0
    EMBEDDING_LOOKUP_STYLE = "matmul"
    LAYERNORM_EPSILON = 1e-5
    TARGET_LOG_PPLX = 2.69
    LEARNING_RATE = 6e-5
    ADAM_CLIP_THRESHOLD = -1.0
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 265
    MICROBATCH_SIZE = 2
    CHECKPOINT_POLICY = Policy.SAVE_DOT_FOR_MLPERF_200B

    def task(self):
        task = super().task()
        task.model.lm_tpl.packed_input = self.PACKED_INPUT
        stack_of(task).transformer_layer_params_tpl.tr_atten_tpl.use_bias = self.USE_BIAS
        rows = int(self.PERCORE_BATCH_SIZE * jax.device_count())
        warm_up = self.LR_COS_WARMUP or math.ceil(265 * 1536 / rows)
        assert self.LR_SCHEDULE == "linear_rampup_cosine_decay"
        task.train.learner.optimizer = pax_fiddle.Config(
            optimizers.Adam,
            learning_rate=self.LEARNING_RATE or (2e-5 if rows <= 3584 else 3e-5),
            weight_decay=self.WEIGHT_DECAY,
            clip_threshold=self.ADAM_CLIP_THRESHOLD,
            clip_gradient_norm_to_value=self.CLIP_GRADIENT_NORM_TO_VALUE,
            lr_schedule=schedules.LinearRampupCosineDecay.HParams(
                warmup_steps=warm_up, decay_start=warm_up + 1, decay_end=108_600, max=1.0
            ),
        )
        return c4.configure_gpt3_task(self, task)


class OwnAdamByBatch(OwnAdam):
    LEARNING_RATE = None
    LR_COS_WARMUP = None


class OwnAdamOn1024(OwnAdamByBatch):
    VOCAB_SIZE = 51200
    PERCORE_BATCH_SIZE = 4
    NUM_STAGES = 8
    ICI_MESH_SHAPE = [8, 1, 8, 16]
    MICROBATCH_SIAZE = 8
    STREAM_IO = True
    EMB_W_DATA_DIMS = ("replica", "data")
    EVAL_INTERVAL_STEPS = 16
    CHECKPOINT_MAX_TO_KEEP = 100


class Restated(c4.TransformerLmSpmdAdam, lm_cloud.SyntheticDataset):
    """Builds the optimizer again, so that some of its parent's knobs go nowhere."""

    USE_ADAFACTOR = False
    USE_FUSED_ATTENTION = False
    ICI_MESH_SHAPE = [16, 1, 1]
    MAX_STEPS = 300_000
    MAX_SEQ_LEN = 2048
    PERCORE_BATCH_SIZE = 4
    PACKED_INPUT = False
    NUM_LAYERS = 2
    NUM_HEADS = 32
    DIMS_PER_HEAD = 64
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 8192
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = MAX_SEQ_LEN
    USE_BIAS = True
    LAYERNORM_EPSILON = 1e-5
    ATTEN_LOGIT_CAP = -1.0
    INIT_STD = 0.02
    ACTIVATION_CLS = layers.GELU
    CHECKPOINT_POLICY = Policy.SAVE_NOTHING
    ADAM_BETA2 = 0.95
    ADAM_EPSILON_ROOT = 0.0
    ADAM_CLIP_THRESHOLD = -1.0
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 0
    LR_COS_DECAY_START = LR_COS_WARMUP + 1
    LR_COS_DECAY_END = 500_000
    R_COS_MIN_RATIO = 0.1
    LR_COS_MAX = 1.0

    def task(self):
        task = super().task()
        task.summary_verbosity = 0
        task.train.set(save_interval_steps=100_000, eval_skip_train=True, compute_steps_per_sec_interval_steps=5)
        task.model.params_init = Gaussian(self.INIT_STD)
        if self.USE_FUSED_ATTENTION:
            stack_of(task).transformer_layer_params_tpl.tr_atten_tpl.cls = layers.gpu_fast_attention.Fused
        if self.USE_ADAFACTOR:
            optimizer = optimizers.ShardedAdafactor.HParams(decay_method="adam", beta1=0.9, decay_adam=0.99)
        else:
            optimizer = optimizers.Adam.HParams(
                beta2=self.ADAM_BETA2, epsilon_root=self.ADAM_EPSILON_ROOT, clip_threshold=self.ADAM_CLIP_THRESHOLD
            )
        optimizer.lr_schedule = schedules.LinearRampupCosineDecay.HParams(
            warmup_steps=self.LR_COS_WARMUP,
            decay_start=self.LR_COS_DECAY_START,
            decay_end=self.LR_COS_DECAY_END,
            max=self.LR_COS_MAX,
        )
        task.train.learner.optimizer = optimizer.set(
            learning_rate=self.LEARNING_RATE, clip_gradient_norm_to_value=self.CLIP_GRADIENT_NORM_TO_VALUE
        )
        return task


class WithoutMesh(Restated):
    ICI_MESH_SHAPE = None
    DCN_MESH_SHAPE = None
    USE_ADAFACTOR = True
    ADAM_BETA2 = 0.98


class Experts(Restated):
    USE_REPEATED_LAYER = True
    NUM_LAYERS = 12
    NUM_EXPERTS = 32
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 64, 1]

    def task(self):
        task = super().task()
        stack_of(task).set(moe_layers=list(np.arange(self.NUM_LAYERS)), num_experts=self.NUM_EXPERTS, num_groups=512)
        return task


class Grouped(Restated):
    USE_REPEATED_LAYER = True
    ICI_MESH_SHAPE = [1, 16, 1]
    ACTIVATION_CLS = layers.Swish
    USE_GATED_ACTIVATION = True

    def task(self):
        task = super().task()
        task.model.lm_tpl.set(position_emb_tpl=None, final_ln_tpl=pax_fiddle.Config(layers.RmsNorm))
        attention = layers.grouped_query_attention.GroupedQueryAttention.HParams(num_kv_heads=4, use_bias=False)
        stack_of(task).transformer_layer_params_tpl.tr_atten_tpl = attention.set(rope_min_max_timescales=(1, 10_000))
        return task


class Widened(c4.C4UnsupervisedDataset, lm_cloud.LmCloudSpmd):
    """Sets its own knobs while its task is built."""

    NUM_LAYERS = 6
    PERCORE_BATCH_SIZE = 8
    ICI_MESH_SHAPE = [1, 4, 1]

    def task(self):
        self.MODEL_DIMS = 128 * self.NUM_LAYERS
        self.HIDDEN_DIMS = 4 * self.MODEL_DIMS
        return super().task()


class FreshStack(c4.TransformerLmSpmdAdam):
    MODEL_CLASS = CustomMetricsLM
    BOS_ID = 1
    EOS_ID = 2
    MAX_STEPS = 0
    NUM_LAYERS = 2
    VOCAB_SIZE = 32000
    DIMS_PER_HEAD = 128
    NUM_HEADS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 16384
    FPROP_DTYPE = jnp.bfloat16
    MODEL_DTYPE = jnp.bfloat16
    USE_MQA = False
    ACTIVATION_CLS = layers.SiLU
    USE_GATED_ACTIVATION = True
    ICI_MESH_SHAPE = [1, 1, 1]
    DCN_MESH_SHAPE = None
    TRAINING_OPTIMIZED_SHARDING = True

    def task(self):
        task = super().task()
        task.train.num_train_steps = self.MAX_STEPS
        sizes = {"input_dims": self.MODEL_DIMS, "num_classes": self.VOCAB_SIZE}
        norm = pax_fiddle.Config(layers.RmsNorm, name="norm", direct_scale=True, epsilon=1e-5)
        norm.intermediate_dtype = jnp.float32
        lm = task.model.lm_tpl.set(packed_input=False, position_emb_tpl=None, final_ln_tpl=norm.clone())
        lm.separate_embedding_tpl = pax_fiddle.Config(layers.Embedding, name="tokens", **sizes)
        lm.softmax_tpl = pax_fiddle.Config(layers.FullSoftmax, name="output", **sizes)
        lm.softmax_tpl.feed_forward_tpl.set(has_bias=False, activation_tpl=pax_fiddle.Config(self.ACTIVATION_CLS))
        stack = lm.stacked_transformer_tpl = pax_fiddle.Config(layers.StackedTransformer, num_layers=self.NUM_LAYERS)
        stack.set(model_dims=self.MODEL_DIMS, hidden_dims=self.HIDDEN_DIMS)
        stack.set(num_heads=self.NUM_HEADS, dim_per_head=self.DIMS_PER_HEAD)
        layer = stack.transformer_layer_params_tpl.set(norm_policy="pre", ln_tpl=norm.clone())
        if self.USE_MQA:
            shared = layers.multi_query_attention.MultiQueryDotProductAttention
            layer.tr_atten_tpl = pax_fiddle.Config(shared, num_kv_heads=self.NUM_KV_HEADS, combine_qkv=False)
        else:
            layer.tr_atten_tpl.set(combine_qkv=True, internal_enable_per_dim_scale=False)
        layer.tr_atten_tpl.set(use_bias=False, use_rotary_position_emb=True, consolidate_rope_key_state=True)
        layer.tr_atten_tpl.rotary_position_emb_tpl = pax_fiddle.Config(saxml_layers.LLaMARotaryEmbedding)
        layer.tr_fflayer_tpl.set(has_bias=False, ln_tpl=norm.clone(), use_gated_activation=self.USE_GATED_ACTIVATION)
        layer.tr_fflayer_tpl.activation_tpl = pax_fiddle.Config(self.ACTIVATION_CLS)
        axes = {"replica_axis": "replica", "data_axis": "data", "mdl_axis": "mdl"}
        mesh = {name: getattr(task.model, name) for name in ("ici_mesh_shape", "dcn_mesh_shape", "mesh_axis_names")}
        lm.cls.set_sharding_params_v1(lm, training_optimized=self.TRAINING_OPTIMIZED_SHARDING, **axes, **mesh)
        return task


class YesOrNo(FreshStack, tasks.BoolQDataset):
    USE_MQA = True
    NUM_KV_HEADS = 8
    ICI_MESH_SHAPE = [1, 8, 1]
    DCN_MESH_SHAPE = [1, 2, 1]

    def task(self):
        task = super().task()
        task.model.set(apply_eval_sample_weights=True, eval_task="boolq")
        task.model.boolq_yn_tokens = jnp.array([self.TRUE_TOKEN, self.FALSE_TOKEN])
        return task


class OwnLength(c4.TransformerLmSpmdAdam, tasks.LambadaDataset):
    MODEL_CLASS = CustomMetricsLM
    NUM_LAYERS = 2
    DIMS_PER_HEAD = 64
    ICI_MESH_SHAPE = [8, 1, 1]
    DCN_MESH_SHAPE = [8, 1, 1]
    TRAINABLE_POSITION_EMB = True
    USE_BIAS = True
    LAYERNORM_EPSILON = 1e-5
    ACTIVATION_CLS = layers.GELU

    def task(self):
        self.TRAINABLE_PE_MAX_SEQ_LEN = self.MAX_SEQ_LEN
        task = configs.configure_gpt3_task(self, super().task())
        task.model.set(apply_eval_sample_weights=True, eval_task="lambada", report_strict_acc=True)
        task.model.lm_tpl.final_ln_tpl.reductions_in_fp32 = True
        stack_of(task).input_dropout_prob = 0.1
        return task


class Records(base_experiment.BaseExperiment):
    PERCORE_BATCH_SIZE = 8
    REMASK = True

    def datasets(self):
        generator = input_generator.TFRecordBertInput.HParams(remask=self.REMASK)
        return [pax_fiddle.Config(base_input.LingvoInputAdaptor, input=generator, is_training=True)]


class Bert(model_params.TransformerBertSpmdAdafactor, Records):
    NUM_LAYERS = 33
    MODEL_DIMS = 12288
    HIDDEN_DIMS = 49152
    NUM_HEADS = 96
    MASK_TOKEN_ID = 103
    USE_REPEATED_LAYER = True
    USE_GATED_ACTIVATION = True
    ENABLE_BFLOAT16 = True
    CHECKPOINT_SAVE_MAX_TO_KEEP = 50
    MESH_SHAPE = [1, 64, 8]

    def task(self):
        task = super().task()
        task.model.label_smoothing_prob = 0.1
        return task

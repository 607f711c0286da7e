"""A file in Pax's style that subclasses its base classes, with a layer, a model and an input of its own."""

from __future__ import annotations

import typing

import jax
import jax.numpy as jnp
import numpy as np
from paxml import base_experiment, experiment_registry, tasks_lib
from paxml.tasks.lm import model_params
from paxml.tasks.lm.params import c4, lm_cloud
from praxis import asserts, base_input, base_layer, base_model, layers, pax_fiddle, py_utils
from praxis.layers import activations, transformers

LayerTpl = pax_fiddle.Config[base_layer.BaseLayer]


class Sizes:
    NUM_LAYERS = 2
    MODEL_DIMS = 16
    HIDDEN_DIMS = 32
    DIMS_PER_HEAD = 8
    NUM_HEADS = 2
    VOCAB_SIZE = 32
    MAX_SEQ_LEN = 8
    PERCORE_BATCH_SIZE = 2


class ShiftedAttention(layers.DotProductAttention):
    def __call__(self, query_vec, key_vec, value_vec, atten_mask, query_segment_pos=None, key_segment_pos=None):
        length = atten_mask.shape[-1]
        near = jnp.where(jnp.abs(jnp.arange(length)[:, None] - jnp.arange(length)) < 3, 0.0, -2.4e38)
        return super().__call__(query_vec, key_vec, value_vec, jnp.minimum(atten_mask, near))


@experiment_registry.register
class Synthetic(Sizes, model_params.TransformerLmSpmdAdafactor, lm_cloud.SyntheticDataset):
    ACTIVATION_CLS = activations.GELU
    CHECKPOINT_POLICY = layers.AutodiffCheckpointType.SAVE_DOT_ONLY
    USE_REPEATED_LAYER = True
    ICI_MESH_SHAPE = [1, 2, 1]
    MICROBATCH_SIAZE = 3

    def task(self) -> pax_fiddle.Config[tasks_lib.SingleTask]:
        task_p = super().task()
        model_params.set_default_adam(task_p, self.LEARNING_RATE, self.WEIGHT_DECAY)
        task_p.train.learner.repeat_prefix_sep = "_"
        task_p.train.num_train_steps = 2e0
        stack = typing.cast(pax_fiddle.Config[layers.StackedTransformer], task_p.model.lm_tpl.stacked_transformer_tpl)
        asserts.eq(stack.cls, transformers.StackedTransformerRepeated)
        layer = stack.block.transformer_layer_params_tpl
        attention = pax_fiddle.Config(ShiftedAttention)
        attention.copy_fields_from(layer.tr_atten_tpl)
        layer.tr_atten_tpl = attention
        return task_p


class C4Style(Sizes, c4.TransformerLmSpmdPipelineAdam, lm_cloud.SyntheticDataset):
    LR_SCHEDULE = "linear_rampup_cosine_decay"
    LR_COS_WARMUP = 7
    ADAM_BETA2 = None
    USE_BIAS = True
    NUM_STAGES = 2
    MICROBATCH_SIZE = 1
    ICI_MESH_SHAPE = [2, 1, 1, 1]


class Centred(base_layer.BaseLayer):
    """Subtracts a running mean, adds noise and projects."""

    dims: int = 0
    linear_tpl: LayerTpl = base_layer.template_field(layers.Linear)

    class WeightSharding(base_layer.BaseLayer.WeightSharding):
        gain: base_layer.SplitDimsMapping = None

    def setup(self) -> None:
        zeros = base_layer.WeightHParams(shape=[self.dims], init=base_layer.WeightInit.Constant(0.0))
        self.create_variable("mean", zeros, trainable=False)
        gain = base_layer.WeightHParams(
            shape=[self.dims], mesh_shape=self.mesh_shape, tensor_split_dims_mapping=self.weight_split_dims_mapping.gain
        )
        self.create_variable("gain", gain)
        linear = self.linear_tpl.clone()
        linear.input_dims, linear.output_dims = self.dims, 1
        self.create_child("linear", linear)

    def __call__(self, x):
        self.update_var("mean", 0.9 * self.get_var("mean") + 0.1 * x.mean(axis=0))
        self.add_summary("size", jnp.abs(x))
        if not self.do_eval:
            x += 0.1 * jax.random.normal(self.next_prng_key(), x.shape)
        return self.linear(
            base_layer.maybe_shard(x - self.get_var("mean"), [1, -1], self.mesh_axis_names) * self.theta.gain
        )


class Regression(base_model.BaseModel):
    body: base_layer.BaseLayer = base_layer.instance_field(Centred)

    def compute_predictions(self, input_batch):
        return self.body(input_batch.x)[:, 0]

    def compute_loss(self, predictions, input_batch):
        metrics = py_utils.NestedMap(first_x=(input_batch.x[0, 0], 1))
        metrics.total_loss = jnp.mean((predictions - input_batch.x.sum(axis=1)) ** 2), len(predictions)
        return metrics, {}


class Counter(base_input.BaseInput):
    poisoned: tuple[int, ...] = ()
    length: int = 1000

    def __post_init__(self):
        super().__post_init__()
        self.reset()

    def reset(self):
        self._step = 0

    def get_next(self):
        if self._step == self.length:
            raise StopIteration
        self._step += 1
        x = np.random.default_rng(self._step).standard_normal((self.batch_size, 4))
        x[0, 0] = np.nan if self._step in self.poisoned else self._step
        return py_utils.NestedMap(x=x)


class SeekableCounter(Counter):
    def get_state(self):
        return str(self._step).encode()

    def set_state(self, state):
        self._step = int(state)

    def skip(self, num_batches):
        raise AssertionError("An input with a state is never replayed.")


class OwnModel(base_experiment.BaseExperiment):
    INPUT = "Counter"
    POISONED = ()
    LENGTH = 1000
    TOKENIZER = object()  # This file's own knob, which happens to share a name with one of Rebec's.
    NUM_TRAIN_STEPS = 8
    SUMMARY_INTERVAL_STEPS = 1
    WARMUP_STEPS = 1

    def task(self):
        task_p = tasks_lib.SingleTask.HParams(name="regression", model=pax_fiddle.Config(Regression))
        task_p.model.body.dims = 4
        task_p.model.body.weight_split_dims_mapping.gain = ["mdl"]
        model_params.set_default_adam(task_p, 0.1, 0.0)
        return task_p

    def datasets(self):
        asserts.not_none(self.TOKENIZER)
        cls = globals()[self.INPUT]
        train = cls.HParams(batch_size=8, is_training=True, poisoned=self.POISONED, length=self.LENGTH)
        return [train, cls.HParams(name="test", batch_size=3, length=2, eval_loop_num_batches=-1)]

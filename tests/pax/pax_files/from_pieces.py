"""A file in the style of a user's own copy of Pax's base classes: it builds its task from `praxis` pieces."""

import math

import fiddle as fdl
from jax import numpy as jnp
from paxml import base_experiment, tasks_lib
from praxis import asserts, base_layer, layers, optimizers, pax_fiddle, py_utils, schedules
from praxis.layers import activations, embedding_softmax, models


class OwnPipeline(base_experiment.BaseExperiment):
    NUM_LAYERS = 4
    MODEL_DIMS = 16
    VOCAB_SIZE = 48
    NUM_STAGES = 2
    FPROP_DTYPE = jnp.bfloat16
    ACTIVATION_CLS = activations.ReLU
    CHECKPOINT_POLICY = layers.AutodiffCheckpointType.SAVE_NOTHING
    ICI_MESH_SHAPE = None
    DCN_MESH_SHAPE = [1, 1, 1, 1]

    def task(self) -> tasks_lib.SingleTask.HParams:
        assert self.ICI_MESH_SHAPE[0] * self.DCN_MESH_SHAPE[0] == self.NUM_STAGES
        task_p = tasks_lib.SingleTask.HParams(name="own")
        model = task_p.model = pax_fiddle.Config(models.LanguageModel, name="lm", fprop_dtype=self.FPROP_DTYPE)
        model.lm_tpl.Set(packed_input=True, model_dims=self.MODEL_DIMS, vocab_size=self.VOCAB_SIZE)
        softmax = model.lm_tpl.softmax_tpl
        asserts.in_set(fdl.get_callable(softmax), [embedding_softmax.SharedEmbeddingSoftmax])
        softmax.params_init = base_layer.WeightInit.Gaussian(1 / math.sqrt(self.MODEL_DIMS))
        softmax.scale_sqrt_depth, softmax.soft_cap_logits = True, 30.0

        stage = pax_fiddle.Config(layers.StackedTransformer, hidden_dims=32, num_heads=2, model_dims=self.MODEL_DIMS)
        model.lm_tpl.stacked_transformer_tpl = layers.PipelinedTransformer.config(
            pipeline_stage=stage,
            num_pipeline_stages=self.NUM_STAGES,
            num_pipeline_microbatches=2,
            checkpoint_policy=self.CHECKPOINT_POLICY,
        )
        stage.num_layers = self.NUM_LAYERS // self.NUM_STAGES  # The wrapper holds it by reference.
        layer = stage.transformer_layer_params_tpl
        layer.tr_atten_tpl.set(atten_logit_cap=50.0, use_bias=False, combine_qkv=True)
        layer.tr_fflayer_tpl.activation_tpl = pax_fiddle.Config(self.ACTIVATION_CLS)

        model.ici_mesh_shape, model.dcn_mesh_shape = self.ICI_MESH_SHAPE, self.DCN_MESH_SHAPE
        model.mesh_axis_names = ["stage", "replica", "data", "mdl"]
        asserts.eq(len(model.mesh_shape), 4)
        model.lm_tpl = model.lm_tpl.cls.set_sharding_params_v1(
            model.lm_tpl,
            replica_axis="replica",
            data_axis="data",
            mdl_axis="mdl",
            ici_mesh_shape=model.ici_mesh_shape,
            dcn_mesh_shape=model.dcn_mesh_shape,
            mesh_axis_names=model.mesh_axis_names,
            training_optimized=True,
        )
        model.lm_tpl.stacked_transformer_tpl.weight_split_dims_mapping.stages = ["stage"]
        rows = ("stage", "replica", "data")
        task_p.train.inputs_split_mapping = py_utils.NestedMap(map_1d=(rows,), map_2d=(rows, None))

        learner = task_p.train.learner
        learner.loss_name = "total_loss"
        learner.optimizer = optimizers.ShardedAdafactor.HParams(
            decay_method="adam", decay_adam=0.99, learning_rate=1e-3
        )
        learner.optimizer.lr_schedule = schedules.LinearRampupExponentialDecay.HParams(
            warmup_steps=4000, decay_start=4001, decay_end=9000, min_ratio=0.1, max=1.0
        )
        return task_p

"""The table that gives Rebec's own object for each name in Pax's modules. `params` adds Pax's own experiments."""

import types
from typing import Any

import fiddle as fdl
import jax

from rebec import experiments, layers, trainer
from rebec.core import config, hints
from rebec.experiments import registry
from rebec.layers import checkpoint_policy, context
from rebec.layers.models import DecoderHParams, Metrics
from rebec.pax import asserts, catalogue, helpers, honoured, params, synthetic
from rebec.pax import layers as pax_layers
from rebec.trainer import optimizers, schedules
from rebec.trainer.callbacks import early_stopping_fn


def _take(module: types.ModuleType, names: str) -> dict[str, object]:
    """Returns the module's attributes for the space-separated `names`."""
    return {name: getattr(module, name) for name in names.split()}


def _classes(module: types.ModuleType, base: type) -> dict[str, object]:
    """Returns the subclasses of `base` that the module exports, by name."""
    exported = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in exported.items() if isinstance(value, type) and issubclass(value, base)}


_BUILDING = _take(layers, "instantiate template_field instance_field")
_LAYERS = {
    "activations": _classes(layers, layers.BaseActivation),
    "attentions": _take(
        layers,
        "AttentionProjection CombinedQKVProjectionLayer DotProductAttention DotProductAttentionXL "
        "CausalDepthwiseConv1D PerDimScale RelativeBias",
    ),
    "augmentations": _take(layers, "MaskedLmDataAugmenter"),
    "checkpoint_policy": _take(checkpoint_policy, "AutodiffCheckpointType custom_policy"),
    "embedding_softmax": _take(
        layers,
        "Embedding FullSoftmax GShardSharedEmbeddingSoftmax SharedEmbeddingSoftmax PositionalEmbedding "
        "RotaryPositionalEmbedding TrainablePositionalEmbedding",
    ),
    "grouped_query_attention": _take(pax_layers, "GroupedQueryAttention"),
    "linears": _take(layers, "Bias FeedForward Linear MLPBlock"),
    "models": _take(layers, "BertModel ClassificationMLPModel LanguageModel LanguageModelType"),
    "multi_query_attention": _take(pax_layers, "MultiQueryDotProductAttention"),
    "normalizations": _classes(layers, layers.BaseNormalization),
    "stochastics": _take(layers, "Dropout"),
    "transformer_models": _take(layers, "LanguageModelType TransformerLm"),
    "transformers": _take(
        layers,
        "PipelinedTransformer StackedTransformer StackedTransformerRepeated Transformer TransformerFeedForward "
        "TransformerFeedForwardMoe",
    ),
}

ALIASES: dict[str, dict[str, object]] = {
    "paxml.base_experiment": _take(experiments, "BaseExperiment")
    | {"BaseExperimentT": type[experiments.BaseExperiment]},
    "paxml.contrib.gpu.scripts_gpu.saxml_layers": _take(pax_layers, "LLaMARotaryEmbedding"),
    "paxml.experiment_registry": _take(registry, "register get_all get_registry_tags") | _take(params, "get"),
    "paxml.learners": _take(trainer, "Learner"),
    "paxml.tasks_lib": _take(trainer, "SingleTask"),
    "paxml.trainer_lib": _take(early_stopping_fn, "RunningMode"),
    "paxml.tasks.lm.input_generator": _take(synthetic, "SyntheticLmData"),
    "paxml.tasks.lm.model_params": _take(layers, "NestedMap WeightInit")
    | _take(
        experiments,
        "ClassificationModelAdam TransformerBertPmapAdam TransformerBertSpmdAdafactor TransformerLmPmapAdam "
        "TransformerLmSpmdAdafactor TransformerLmSpmdPipelineAdafactor "
        "maybe_setup_moe_params set_default_adafactor set_default_adam set_sharding_annotations_v1",
    ),
    "paxml.tasks.lm.params.c4": _take(catalogue, "TransformerLmSpmdAdam TransformerLmSpmdPipelineAdam"),
    "paxml.tasks.lm.params.lm_cloud": _take(catalogue, "SyntheticDataset"),
    "praxis.asserts": _take(asserts, "eq ne lt le gt ge none not_none instance subclass in_set between"),
    "praxis.base_hyperparams": {"FiddleBaseParameterizable": config.Configurable, "instantiate": config.instantiate},
    "praxis.base_input": _take(trainer, "BaseInput") | _take(synthetic, "LingvoInputAdaptor"),
    "praxis.base_layer": {
        **_take(layers, "BaseLayer NestedMap WeightHParams WeightHParamsCollection WeightInit maybe_shard"),
        **_BUILDING,
        **_take(helpers, "assert_has_shape"),
        "DECODE_CACHE": "decoder_cache",
        "DecodeStateTransformFn": Any,
        "BaseLayerApi": layers.BaseLayer,
        "JaxContext": context.JaxContext,
        "JTensor": jax.Array,
        "SplitDimsMapping": hints.SplitDims,
        "PARAMS": "params",
        "RANDOM": "random",
        "NON_TRAINABLE": "non_trainable",
    },
    "praxis.base_model": {
        "BaseModel": layers.BaseModel,
        "Predictions": Any,
        "Metrics": Metrics,
        "WeightedScalars": Metrics,
    },
    "praxis.contrib.gpu.scripts_gpu.models": _take(pax_layers, "CustomMetricsLM"),
    "praxis.decoder_hparams": {"DecoderHParams": DecoderHParams} | _take(pax_layers, "GreedyDecoderHParams"),
    "praxis.layers": {name: value for names in _LAYERS.values() for name, value in names.items()},
    **{f"praxis.layers.{module}": names for module, names in _LAYERS.items()},
    "praxis.layers.attentions": _LAYERS["attentions"]
    | _take(helpers, "causal_mask causal_segment_mask convert_paddings_to_mask merge_masks segment_mask"),
    "praxis.layers.models": _LAYERS["models"] | {"_merge_per_token_and_per_example_weights": helpers.merge_weights},
    "praxis.optimizers": _classes(optimizers, optimizers.BaseOptimizer)
    | _take(honoured, "ShardedGradientTransformation"),
    "praxis.pax_fiddle": {
        **_BUILDING,
        "Config": layers.Config,
        "build": layers.instantiate,
        "get_callable": fdl.get_callable,
    },
    "praxis.py_utils": _take(layers, "NestedMap")
    | _take(helpers, "apply_mask_to_logits get_large_negative_number")
    | {"InstantiableParams": Any},
    "praxis.pytypes": {"JTensor": jax.Array, "PRNGKey": jax.Array, "WeightedScalars": Metrics}
    | dict.fromkeys(("NestedJTensor", "NestedNpTensor", "NpTensor", "PyTree"), Any)
    | _take(layers, "NestedMap"),
    "praxis.schedules": _classes(schedules, schedules.BaseSchedule),
}

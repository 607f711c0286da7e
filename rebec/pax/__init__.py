"""Makes `import paxml` and `import praxis` resolve to Rebec's own objects, through one table of aliases."""

import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

import fiddle as fdl
import jax

from rebec import experiments, layers, trainer
from rebec.core import config, hints
from rebec.core.errors import ConfigError, did_you_mean
from rebec.experiments import registry
from rebec.layers import checkpoint_policy, context
from rebec.layers.models import Metrics
from rebec.pax import asserts, catalogue, synthetic
from rebec.trainer import optimizers, schedules
from rebec.trainer.callbacks import early_stopping_fn

__all__ = ["ALIASES", "install"]


def _take(home: Any, names: str) -> dict[str, Any]:
    return {name: getattr(home, name) for name in names.split()}


def _classes(home: types.ModuleType, base: type) -> dict[str, Any]:
    exported = {name: getattr(home, name) for name in home.__all__}
    return {name: x for name, x in exported.items() if isinstance(x, type) and issubclass(x, base)}


_BUILDING = _take(layers, "instantiate template_field instance_field")
_LAYERS = {
    "activations": _classes(layers, layers.BaseActivation),
    "attentions": _take(
        layers,
        "AttentionProjection CombinedQKVProjectionLayer DotProductAttention DotProductAttentionXL "
        "PerDimScale RelativeBias",
    ),
    "augmentations": _take(layers, "MaskedLmDataAugmenter"),
    "checkpoint_policy": _take(checkpoint_policy, "AutodiffCheckpointType custom_policy"),
    "embedding_softmax": _take(
        layers,
        "Embedding FullSoftmax GShardSharedEmbeddingSoftmax SharedEmbeddingSoftmax PositionalEmbedding "
        "RotaryPositionalEmbedding TrainablePositionalEmbedding",
    ),
    "linears": _take(layers, "Bias FeedForward Linear MLPBlock"),
    "models": _take(layers, "BertModel ClassificationMLPModel LanguageModel LanguageModelType"),
    "normalizations": _classes(layers, layers.BaseNormalization),
    "stochastics": _take(layers, "Dropout"),
    "transformer_models": _take(layers, "LanguageModelType TransformerLm"),
    "transformers": _take(
        layers,
        "PipelinedTransformer StackedTransformer StackedTransformerRepeated Transformer TransformerFeedForward "
        "TransformerFeedForwardMoe",
    ),
}

ALIASES: dict[str, dict[str, Any]] = {
    "paxml.base_experiment": _take(experiments, "BaseExperiment")
    | {"BaseExperimentT": type[experiments.BaseExperiment]},
    "paxml.experiment_registry": _take(registry, "register get get_all get_registry_tags"),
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
    "praxis.layers": {name: x for names in _LAYERS.values() for name, x in names.items()},
    **{f"praxis.layers.{module}": names for module, names in _LAYERS.items()},
    "praxis.optimizers": _classes(optimizers, optimizers.BaseOptimizer),
    "praxis.pax_fiddle": {
        **_BUILDING,
        "Config": layers.Config,
        "build": layers.instantiate,
        "get_callable": fdl.get_callable,
    },
    "praxis.py_utils": _take(layers, "NestedMap"),
    "praxis.pytypes": {"JTensor": jax.Array, "PRNGKey": jax.Array, "WeightedScalars": Metrics}
    | dict.fromkeys(("NestedJTensor", "NestedNpTensor", "NpTensor", "PyTree"), Any)
    | _take(layers, "NestedMap"),
    "praxis.schedules": _classes(schedules, schedules.BaseSchedule),
}

# What to use instead of a name that is missing, by a part of that name. The first that matches counts.
_INSTEAD = {
    "seqio": "name text files in TRAIN_DATA, or write a BaseInput",
    "input": "name text files in TRAIN_DATA, or write a BaseInput",
    "gpu_fast_attention": "keep DotProductAttention and LayerNorm, which use fused kernels on a GPU by themselves",
    "grouped_query": "set num_kv_heads on DotProductAttention",
    "glam": "set num_experts and moe_layers on the stack, and call maybe_setup_moe_params",
    "optimizers": "set OPTIMIZER to a name, or to a config of any Optax optimizer",
    "schedules": "subclass BaseSchedule",
    "paxml.tasks": "copy that class into your own file, on top of the classes in model_params",
    "paxml.contrib": "copy that class into your own file, on top of the classes in model_params",
    "layers": "write it as a BaseLayer",
    "": "use JAX or Flax directly; docs/pax.md lists the names that exist",
}


def _lacking(name: str, siblings: Any) -> str:
    instead = next(advice for part, advice in _INSTEAD.items() if part in name.lower())
    return f"Rebec has no {name}: {instead}.{did_you_mean(name.rpartition('.')[2], siblings)}"


def _submodules(package: str) -> set[str]:
    return {name.removeprefix(f"{package}.").split(".")[0] for name in ALIASES if name.startswith(f"{package}.")}


class _MissingName(ConfigError, ImportError):
    """Not an AttributeError, whose message `from module import name` would replace with its own."""


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.split(".")[0] not in ("paxml", "praxis"):
            return None
        if name not in ALIASES and not _submodules(name):
            package = name.rpartition(".")[0]
            raise _MissingName(_lacking(name, [*_submodules(package), *ALIASES.get(package, ())]))
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        def submodule(name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return importlib.import_module(f"{module.__name__}.{name}")

        vars(module).update(ALIASES.get(module.__name__, {}), __getattr__=submodule)


def install() -> None:
    """From now on, Pax's module names give Rebec's objects, even if Pax is installed. The command line calls this."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())

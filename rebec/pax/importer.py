"""Makes `import paxml` and `import praxis` give the objects in the table of aliases."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Collection, Sequence

from rebec.core.errors import ConfigError, did_you_mean
from rebec.pax.aliases import ALIASES

# Advice on what to use instead of a missing name. The first key that is a substring of the name applies.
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


def _missing_name_message(name: str, siblings: Collection[str]) -> str:
    instead = next(advice for part, advice in _INSTEAD.items() if part in name.lower())
    return f"Rebec has no {name}: {instead}.{did_you_mean(name.rpartition('.')[2], siblings)}"


def _submodules(package: str) -> set[str]:
    return {name.removeprefix(f"{package}.").split(".")[0] for name in ALIASES if name.startswith(f"{package}.")}


class _MissingName(ConfigError, ImportError):
    """A name of Pax's that Rebec lacks. If it were an AttributeError, `from ... import` would replace its message."""


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.split(".")[0] not in ("paxml", "praxis"):
            return None
        if name not in ALIASES and not _submodules(name):
            package = name.rpartition(".")[0]
            raise _MissingName(_missing_name_message(name, [*_submodules(package), *ALIASES.get(package, ())]))
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        def submodule(name: str) -> types.ModuleType:
            if name.startswith("_"):
                raise AttributeError(name)
            return importlib.import_module(f"{module.__name__}.{name}")

        vars(module).update(ALIASES.get(module.__name__, {}), __getattr__=submodule)


def install() -> None:
    """Makes Pax's module names import Rebec's objects, even if Pax is installed. The command line calls this."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())

"""Makes `import paxml` and `import praxis` give the objects in the table of aliases, and stand-ins for the rest."""

import builtins
import dis
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rebec.core import storage
from rebec.core.errors import ConfigError, did_you_mean
from rebec.pax import checkout, params
from rebec.pax.aliases import ALIASES
from rebec.pax.stand_ins import StandIn

_DATASETS = "paxml.contrib.gpu.scripts_gpu.tasks"
_FAILURE = "__failure__"  # In that module, this says why the user's own file was replaced.
_USE_TRAIN_DATA = "name text files in TRAIN_DATA, or write a BaseInput"
_COPY_IT = "copy that class or function into your own file. `rebec list --tag=pax` shows the classes that Rebec has"
_DATA_LIBRARIES = ("seqio", "t5", "t5x", "lingvo", "tensorflow", "tensorflow_datasets", "tensorflow_text")
# The libraries that Pax's files import beside Pax, with advice for code that uses one that is not installed.
_LIBRARIES = dict.fromkeys(_DATA_LIBRARIES, _USE_TRAIN_DATA) | {
    "clu": "return (value, weight) pairs as metrics",
    "pyglove": "list the values to try in SWEEP",
    "saxml": "write the layer as a BaseLayer",
    "jax_triton": "keep DotProductAttention, which uses fused kernels on a GPU by itself",
}
# Advice on what to use instead of a missing name of Pax's. The first key that is a substring of the name applies.
_INSTEAD = {
    "seqio": _USE_TRAIN_DATA,
    "input": _USE_TRAIN_DATA,
    "gpu_fast_attention": "keep DotProductAttention and LayerNorm, which use fused kernels on a GPU by themselves",
    "glam": "set num_experts and moe_layers on the stack, and call maybe_setup_moe_params",
    "decoder_hparams": "leave decoder_tpl as it is, and choose how to sample with the flags of `rebec decode`",
    "optimizers": "set OPTIMIZER to a name, or to a config of any Optax optimizer",
    "schedules": "subclass BaseSchedule",
    "paxml.tasks": _COPY_IT,
    "paxml.contrib": _COPY_IT,
    "layers": "write it as a BaseLayer",
    "": "use JAX or Flax directly; docs/pax.md lists the names that exist",
}

_log = logging.getLogger(__name__)


def _submodules(package: str) -> set[str]:
    within = [name for name in (*ALIASES, *params.MODULES) if name.startswith(f"{package}.")]
    return {name.removeprefix(f"{package}.").split(".")[0] for name in within}


def _members(module: str) -> dict[str, object]:
    return params.members(module) | ALIASES.get(module, {})


def _is_module(name: str) -> bool:
    return name in ALIASES or name in params.MODULES or bool(_submodules(name) or checkout.find(name))


def _stand_in(name: str) -> StandIn:
    """Returns the stand-in for a missing name, with advice on what to use instead."""
    top = name.partition(".")[0]
    if top in _LIBRARIES:
        return StandIn(name, f"{top} is not installed. Install it, or {_LIBRARIES[top]}.")
    package, _, last = name.rpartition(".")
    instead = next(advice for part, advice in _INSTEAD.items() if part in name.lower())
    return StandIn(name, f"{instead}.{did_you_mean(last, [*_submodules(package), *_members(package)])}")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not checkout.is_paxs(name):
            return None
        if (file := checkout.find(name)) and file.is_file():
            loader = _DatasetsLoader(name, str(file)) if name == _DATASETS else None
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        if not _is_module(name):
            raise _stand_in(name)._error()
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        def member(name: str) -> types.ModuleType | StandIn:
            if name.startswith("__"):
                raise AttributeError(name)
            path = f"{module.__name__}.{name}"
            return importlib.import_module(path) if _is_module(path) else _stand_in(path)

        vars(module).update(_members(module.__name__), __getattr__=member)


class _DatasetsLoader(importlib.machinery.SourceFileLoader):
    """Runs the user's file of SeqIO mix-ins, which may need a vocabulary or a library that TRAIN_DATA does without."""

    def exec_module(self, module: types.ModuleType) -> None:
        try:
            super().exec_module(module)
        except (AssertionError, ImportError, KeyError, OSError) as error:
            _log.warning("%s cannot be imported (%r), so Rebec's own dataset mix-ins replace it.", self.path, error)
            for name in [name for name in vars(module) if name == "__file__" or not name.startswith("__")]:
                delattr(module, name)
            _Importer().exec_module(module)
            vars(module)[_FAILURE] = f"{self.path} cannot be imported ({error!r})"


def refuse_replaced_mix_ins(cls: type) -> None:
    """Raises if the experiment has one of Rebec's dataset mix-ins in place of the user's, whose knobs may differ."""
    members = getattr(sys.modules.get(_DATASETS), "__dict__", {})
    if _FAILURE in members and any(member is base for member in members.values() for base in cls.__mro__):
        raise ConfigError(
            f"{members[_FAILURE]}, so its knobs would not reach the run. Mend it, or move it away to train with "
            "Rebec's dataset mix-ins."
        )


def _import(
    real_import: Callable[..., Any],
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    """Replaces `__import__`, and returns a `StandIn` for a missing module of Pax or of a library that it uses.

    An import finder would have to put the stand-in in `sys.modules`, where libraries that probe for TensorFlow would
    see it.
    """
    top = name.partition(".")[0]
    is_paxs = checkout.is_paxs(name)
    if level or not (is_paxs or top in _LIBRARIES):
        return real_import(name, globals, locals, fromlist, level)
    try:
        module = real_import(name, globals, locals, fromlist, level)
    except ImportError as error:
        is_absent = not _is_module(name) if is_paxs else error.name == top and top not in sys.modules
        if not is_absent or not _takes_stand_ins(globals):
            raise
        if fromlist:
            return _stand_in(name)
        return importlib.import_module(top) if is_paxs else _stand_in(top)
    if is_paxs:
        for member in (getattr(module, each, None) for each in fromlist or () if each != "*"):
            if isinstance(member, StandIn) and not _takes_stand_ins(globals):
                raise member._error()
    return module


def _takes_stand_ins(namespace: Mapping[str, Any] | None) -> bool:
    """Returns whether the import running in the globals `namespace` may get a placeholder for a missing name.

    It must be an import statement in the user's code or in a Pax file. One within `try` or `with` may have a fallback,
    so it gets the error that it expects.
    """
    frame = next((frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is namespace), None)
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] != "IMPORT_NAME":
        return False
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    if any(handler.start <= frame.f_lasti < handler.end for handler in handlers):
        return False
    imports_pax = any(map(checkout.is_paxs, frame.f_code.co_names))
    return imports_pax or not storage.is_installed(frame.f_code.co_filename)


def install() -> None:
    """Makes Pax's module names import Rebec's objects, even if Pax is installed. The command line calls this."""
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        # A run's copy of the user's code has a finder too, which must come first.
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Importer())
        builtins.__import__ = functools.partial(_import, builtins.__import__)

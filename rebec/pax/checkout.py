"""Finds the experiment files in the user's checkout of Pax, which win over Rebec's modules of the same name."""

import sys
from collections.abc import Iterable
from pathlib import Path

from rebec.core import storage
from rebec.pax import params
from rebec.pax.aliases import ALIASES

_EXPERIMENTS = ("paxml.tasks.", "paxml.contrib.")
_TFDS_BUILDERS = "paxml.contrib.gpu.scripts_gpu.tfds_"  # These only serve TFDS, which Rebec does not run.


def is_paxs(module: str) -> bool:
    return module.partition(".")[0] in ("paxml", "praxis")


def root_of(path: Path) -> Path | None:
    """Returns the folder that holds the `paxml` package in which `path` lies, or None if it lies in none."""
    return next((folder.parent for folder in (path, *path.parents) if folder.name == "paxml"), None)


def find(module: str, folders: Iterable[Path] = ()) -> Path | None:
    """Returns the user's file for one of Pax's modules, or its folder if it is a package without an `__init__.py`.

    It looks in `folders`, and then on `sys.path`. It is None for Pax's framework, which always consists of aliases.
    """
    has_aliases = any(f"{name}.".startswith(f"{module}.") for name in (*ALIASES, *params.MODULES))
    is_framework = (has_aliases and module not in params.MODULES) or not module.startswith(_EXPERIMENTS)
    if is_framework or module.startswith(_TFDS_BUILDERS):
        return None
    for folder in map(Path.absolute, [*folders, *map(Path, sys.path)]):
        for root in filter(None, (folder, root_of(folder))):
            path = root.joinpath(*module.split("."))
            found = next(filter(Path.exists, (path / "__init__.py", path.with_suffix(".py"), path)), None)
            if found and not storage.is_installed(str(found)):
                return found
    return None


def forget_hidden_aliases() -> None:
    """Unloads each of Rebec's modules that a file of the user's now hides, after a change to `sys.path`."""
    for name in params.MODULES:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and not spec.has_location and find(name):
            del sys.modules[name]
            package, _, last = name.rpartition(".")
            vars(sys.modules[package]).pop(last, None)

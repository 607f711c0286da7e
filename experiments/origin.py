"""What a run keeps of its experiment, and how the experiment is rebuilt from that."""

import contextlib
import importlib.metadata
import platform
import subprocess
from collections.abc import Iterator
from typing import Any

from rebec.experiments import sources, values
from rebec.experiments.base import BaseExperiment, is_knob
from rebec.experiments.overrides import Overrides, absolute_paths
from rebec.layers.errors import ConfigError
from rebec.trainer.run_directory import RunDirectory

_LIBRARIES = ("rebec", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "fiddle", "grain", "numpy")


def describe(experiment: BaseExperiment, overrides: Overrides) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The record of one start, and the files to keep with it, by path under the run's `experiment` folder.

    A class of a notebook or a script cannot be imported. If it only sets knobs, it is kept as its parent and those.
    """
    cls = type(experiment)
    knobs = {
        name: value for name, value in vars(experiment).items() if is_knob(name) and name not in overrides.settings
    }
    while not sources.importable_as(cls) and len(cls.__bases__) == 1 and all(map(_is_knob_or_dunder, vars(cls))):
        knobs = {name: value for name, value in vars(cls).items() if is_knob(name)} | knobs
        cls = cls.__bases__[0]
    used = vars(experiment)["_read"] | vars(experiment)["_honoured"]
    texts = {name: values.to_text(value) for name, value in knobs.items() if name in used and hasattr(cls, name)}
    paths = absolute_paths(experiment)
    given = {name: paths.get(name, text) for name, text in {**overrides.settings, **texts}.items()}
    unsaved = [f"the knob {name}" for name, text in given.items() if text is None]
    if not (spec := sources.importable_as(cls)):
        unsaved.append(f"the methods of {cls.__name__}")
    record = {
        "name": type(experiment).__name__,
        "experiment": spec,
        "unsaved": unsaved,
        "overrides": {name: text for name, text in given.items() if text is not None},
        "paths": paths,
        "mesh": overrides.mesh,
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        "git_commit": _git_commit(cls),
    }
    return record, {f"source/{name}": code for name, code in sources.collect(cls).items() if spec}


def stored_overrides(run: RunDirectory, with_paths: bool = True) -> Overrides:
    """`with_paths` adds where the class's own relative paths led."""
    start = run.starts[-1]
    return Overrides((start["paths"] if with_paths else {}) | start["overrides"], start["mesh"])


@contextlib.contextmanager
def rebuilt(run: RunDirectory) -> Iterator[BaseExperiment]:
    """The run's experiment, from the run's own copy of the source. This runs that source, as an import would."""
    if not run.has_run:
        raise ConfigError(f"{run.path} holds no run. Name an experiment with --exp, or another folder.")
    start = run.starts[-1]
    with sources.isolated(source := run.kept / "source"):
        if not start["unsaved"]:
            cls = sources.find(start["experiment"], source)
            yield (cls if cls.__name__ == start["name"] else type(start["name"], (cls,), {"__module__": "__main__"}))()
        elif live := [cls for cls in values.descendants(BaseExperiment) if cls.__name__ == start["name"]]:
            yield live[-1]()
        else:
            raise ConfigError(
                f"{start['name']} was defined in a script or a notebook, and {run.path} could not keep "
                f"{' or '.join(start['unsaved'])}. Define the class again first, or name it with --exp=file.py:Class."
            )


def _is_knob_or_dunder(name: str) -> bool:
    return is_knob(name) or (name.startswith("__") and name != "__init__")


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # Rebec itself, when it is run from a checkout.
        return None


def _git_commit(cls: type) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return (
            subprocess.run(command, cwd=sources.folder_of(cls), capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:
        return None

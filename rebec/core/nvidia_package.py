"""Keeps a user's nvidia.py, which is the name of one of Pax's files, from hiding NVIDIA's libraries from JAX."""

import importlib.machinery
import importlib.util
import os
import sys
import traceback

_NAME = "nvidia"


class _AbsentForJax:
    """An import finder that stops JAX from running the user's file where NVIDIA's package is not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        importers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        if name == _NAME and any(importer.startswith(("jax.", "jax_plugins.")) for importer in importers):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def reserve() -> None:
    """Imports NVIDIA's package now, so that JAX gets it whatever comes first on `sys.path` when it opens a GPU."""
    if _NAME in sys.modules:
        return
    folders = [folder for folder in sys.path if not os.path.isfile(os.path.join(folder, f"{_NAME}.py"))]
    spec = importlib.machinery.PathFinder.find_spec(_NAME, folders)
    if spec is None:
        sys.meta_path.insert(0, _AbsentForJax())
        return
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)

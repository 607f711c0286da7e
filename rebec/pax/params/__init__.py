"""The experiments of Pax's own files, with one module for each file. A module is imported when it is asked for.

They are not in the registry, so that a user's copy of one of those files keeps the short names.
"""

import importlib
from typing import Any

from rebec.experiments import registry
from rebec.experiments.base import BaseExperiment

# For each of Pax's modules, the module of this package that holds its names.
MODULES = {
    "paxml.tasks.lm.params.lm_cloud": "lm_cloud",
    "paxml.tasks.lm.params.c4": "c4",
    "paxml.tasks.lm.params.c4_multislice": "c4_multislice",
    "paxml.contrib.gpu.scripts_gpu.configs": "gpu_configs",
    "paxml.contrib.gpu.scripts_gpu.llama_utils": "llama_utils",
    "paxml.contrib.gpu.scripts_gpu.tasks": "gpu_tasks",
}


def members(pax_module: str) -> dict[str, Any]:
    """Returns the names that this package gives one of Pax's modules, among them those that the module imports."""
    if pax_module not in MODULES:
        return {}
    module = importlib.import_module(f"{__name__}.{MODULES[pax_module]}")
    return {name: value for name, value in vars(module).items() if not name.startswith("_")}


def module_of(cls: type) -> str | None:
    """Returns Pax's name for the module of one of these classes, or None for any other class."""
    return next((name for name, module in MODULES.items() if cls.__module__ == f"{__name__}.{module}"), None)


def experiments() -> dict[str, type[BaseExperiment]]:
    """Returns all of the classes that have a task, by the `module.Class` that they have in Pax."""
    found = {}
    for pax_module in MODULES:
        for name, cls in members(pax_module).items():
            has_task = isinstance(cls, type) and issubclass(cls, BaseExperiment) and cls.task is not BaseExperiment.task
            if has_task and module_of(cls) == pax_module:
                found[f"{pax_module}.{name}"] = cls
    return found


def get(name: str) -> Any:
    """Returns the registered class, or else the one of Pax's, whose `module.Class` ends with `name`, or None."""
    return registry.get(name) or registry.find(name, experiments())

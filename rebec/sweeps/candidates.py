"""The experiments that a sweep's trials train: the sweep's own, or those that it lists under the key `exp`."""

import functools
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from rebec.core import hub
from rebec.core.errors import ConfigError
from rebec.experiments import values
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_knob
from rebec.resolving.target import find_experiment
from rebec.resolving.user_code import lookup
from rebec.resolving.user_code.modules import Module

KEY = "exp"  # The name under which a sweep varies the experiment, after the flag --exp.

# In a job, this holds the name of each candidate in the job's copy of the code, where files have other paths.
_VARIABLE = "REBEC_SWEEP_EXPERIMENTS"


class Found(NamedTuple):
    """An imported experiment and its source, noted at once since a later import may execute the file anew."""

    experiment: BaseExperiment
    module: Module | None  # The user's module that defines it.
    portable: str | None  # Its name in a copy of that module.


class Candidate:
    """An experiment that trials train. It is imported only when it is needed."""

    def __init__(self, given: BaseExperiment | str) -> None:
        self.given = given

    @functools.cached_property
    def found(self) -> Found:
        experiment = find_experiment(self.given)
        module = lookup.module_of(type(experiment))
        return Found(experiment, module, lookup.name_in_a_job(type(experiment)))


class Candidates:
    """The sweep's own experiment, and those that it varies over, by their short names."""

    def __init__(self, own: BaseExperiment | str) -> None:
        self.own = Candidate(own)
        self.varied: dict[str, Candidate] = {}
        self._sources: dict[str, object] = {}
        module = self.own.found.module
        self._neighbours = vars(sys.modules[module.name]) if module else {}

    def add(self, value: object) -> str:
        """Adds an experiment, its class or a name that --exp takes. Returns the short name, which names its trials."""
        if isinstance(value, str) and _is_experiment_class(self._neighbours.get(value)):
            value = self._neighbours[value]
        given = value() if inspect.isclass(value) and _is_experiment_class(value) else value
        if not isinstance(given, BaseExperiment | str):
            raise ConfigError(f"The sweep gives {KEY} {value!r:.60}. Give experiments, or names that --exp takes.")
        name = _short_name(given)
        source = given if isinstance(given, str) else type(given)
        if self._sources.setdefault(name, source) != source:
            raise ConfigError(f"The sweep has two experiments called {name}. Rename one, or spell both alike.")
        if isinstance(given, str):
            given = json.loads(os.environ.get(_VARIABLE, "{}")).get(name, given)
        self.varied.setdefault(name, Candidate(given))
        return name

    def check_own_knobs(self, trained: Iterable[BaseExperiment]) -> None:
        """Raises if the class that sets SWEEP sets other knobs too, but no `trained` experiment inherits from it."""
        cls = type(self.own.found.experiment)
        knobs = [name for name in vars(cls) if is_knob(name) and name not in ("SWEEP", "SWEEP_TRIALS")]
        lineages = {parent.__name__ for experiment in trained for parent in type(experiment).__mro__}
        if knobs and "SWEEP" in vars(cls) and cls.__name__ not in lineages:
            raise ConfigError(
                f"{cls.__name__} sets {knobs[0]}, which no trial would get, since the sweep varies {KEY}. Move it into "
                "SWEEP, or give it with --fdl."
            )

    def users_modules(self) -> list[str]:
        """Returns the names of the user's modules that define the experiments, which must travel with a job."""
        found = [candidate.found for candidate in (self.own, *self.varied.values())]
        by_path: dict[str, Module] = {}
        for module in filter(None, (each.module for each in found)):
            other = by_path.setdefault(module.path, module)
            if other.original != module.original:
                raise ConfigError(f"{other.original} and {module.original} would be one file in a job. Rename one.")
        return [module.name for module in by_path.values()]

    def environment(self) -> dict[str, str]:
        """Returns the variables with which a job finds the named experiments in its copy of the code."""
        named = {name: each.found.portable for name, each in self.varied.items() if isinstance(each.given, str)}
        portable = {name: text for name, text in named.items() if text}
        return {_VARIABLE: json.dumps(portable)} if portable else {}


def _is_experiment_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, BaseExperiment)


def _short_name(given: BaseExperiment | str) -> str:
    """Returns the class's name, with any knobs of the instance. It is the same wherever the code lies."""
    if isinstance(given, str):
        last_name = re.search(r"[^\W\d]\w*(\.\d\w*)*(\(.*\))?$", given)  # Arguments may hold dots, as may "Lr0.03".
        return last_name[0] if last_name and not given.startswith(hub.PREFIX) else given
    knobs = {name: values.to_text(value) for name, value in sorted(vars(given).items()) if is_knob(name)}
    if None in knobs.values():
        raise ConfigError(f"The sweep gives {type(given).__name__} a knob that no flag could give. Use a subclass.")
    arguments = ", ".join(f"{name}={text}" for name, text in knobs.items())
    return type(given).__name__ + (f"({arguments})" if arguments else "")

"""Turns what a function returns, or a saved config, into the class of an experiment, as the rest of Rebec expects."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
from fiddle.experimental import auto_config

from rebec.core import redaction
from rebec.core.config import adopted
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import forget_reads
from rebec.experiments.parameterized import ParameterizedExperiment, SavedExperiment
from rebec.trainer import SingleTask


class Origin(NamedTuple):
    """What another process needs to recreate an experiment class that `as_class` has made."""

    spec: str  # What `lookup.find` takes.
    modules: Sequence[str]  # The modules that this needs.


def origin_of(cls: type) -> Origin | None:
    """Returns the origin of a class that `as_class` has made, and None for any other class."""
    return vars(cls).get("_origin")


def call(function: Callable[..., Any], text: str, *first: object) -> Any:
    """Calls `function` with the arguments `first`, and then the literals in `text`, such as "widen(factor=2)"."""
    from fiddle.absl_flags.utils import CallExpression  # Only a command that calls a function waits for this import.

    if redaction.hide(text) != text:  # The run records the text, and a job's command line shows it.
        raise ConfigError("The arguments of the function hold a credential. Have it read that from os.environ.")
    try:
        parsed = CallExpression.parse(text)
    except SyntaxError:
        raise ConfigError(f"The arguments in {text} must be literals, as in (size=2, name='a').") from None
    args, kwargs = (*first, *(parsed.args or ())), parsed.kwargs or {}
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{text} cannot be called with {'the task and ' if first else ''}these arguments: {error}."
        ) from None
    return (function.as_buildable if auto_config.is_auto_config(function) else function)(*args, **kwargs)  # type: ignore[attr-defined]


def as_class(made: object, name: str, origin: Origin) -> type[BaseExperiment]:
    """Returns a class for `made`, which is an experiment, its class, or the config of an experiment or a task."""
    experiment = _experiment(made)
    if experiment is None:
        raise ConfigError(f"{name} must give an experiment, or the config of one or of a task, not {made!r:.60}.")
    forget_reads(experiment)
    members = {
        key: staticmethod(value) if inspect.isfunction(value) else value for key, value in vars(experiment).items()
    }
    if isinstance(experiment, ParameterizedExperiment):
        name = experiment._config.name or name
        members["_takes_fiddlers"] = _is_config_of(made, ParameterizedExperiment) and not _is_config_of(
            made, SavedExperiment
        )
    if "/" in name or name.startswith("."):  # The name becomes that of the run's folder.
        raise ConfigError(f"An experiment cannot be called {name!r}. Use letters, digits and underscores.")
    members |= {"__module__": "__main__", "__init__": object.__init__, "_origin": origin}
    return type(name, (type(experiment),), members)


def _experiment(made: Any) -> BaseExperiment | None:
    if inspect.isclass(made) and issubclass(made, BaseExperiment):
        return made()
    if _is_config_of(made, BaseExperiment):  # Its arguments stay configs.
        made = adopted(made)
        experiment: BaseExperiment = made.__build__(**fdl.ordered_arguments(made))
        return experiment
    if _is_config_of(made, SingleTask):
        return ParameterizedExperiment(made)
    return made if isinstance(made, BaseExperiment) else None


def _is_config_of(value: object, base: type) -> bool:
    cls = fdl.get_callable(value) if isinstance(value, fdl.Config) else None
    return inspect.isclass(cls) and issubclass(cls, base)

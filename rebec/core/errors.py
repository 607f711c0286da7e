"""The error that stands for a user's mistake, and the program's exit statuses."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from rebec.core import redaction

FAILURE = 1
USER_ERROR = 2
PREEMPTED = 75
INTERRUPTED = 130


class ConfigError(ValueError):
    """A setting or an input that cannot work. The message names the cause and a way out."""

    def __str__(self) -> str:
        return redaction.hide(super().__str__())


class UnknownFieldError(ConfigError, AttributeError):
    """A name that an object lacks. It is an AttributeError too, so that `hasattr` works."""


def require(module: str, extra: str) -> ModuleType:
    """Imports a library that comes with one of Rebec's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"This needs {error.name}. In Rebec's folder, run: pip install -e '.[{extra}]'") from None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a space before it; empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""

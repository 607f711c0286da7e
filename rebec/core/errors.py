"""The error that stands for a user's mistake, and the program's exit statuses."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from rebec.core import redaction

FAILURE = 1
USER_ERROR = 2  # The command raised a ConfigError, so running it again will not help.
PREEMPTED = 75  # A signal such as SIGTERM stopped the run, which can be resumed.
INTERRUPTED = 130  # The user pressed Ctrl-C.


class ConfigError(ValueError):
    """A setting or an input that cannot work. The message names the cause and a way out."""

    def __str__(self) -> str:
        return redaction.hide(super().__str__())


class UnknownFieldError(ConfigError, AttributeError):
    """A name that an object lacks. It is an AttributeError too, so that `hasattr` works."""


def require(module: str, extra: str) -> ModuleType:
    """Imports and returns a module from one of Rebec's extras. If it is missing, the error says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"This needs {error.name}. In Rebec's folder, run: pip install -e '.[{extra}]'") from None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice that is nearest to `name`, or an empty string if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""

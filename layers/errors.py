"""The error that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting or an input that cannot work. The message names the cause and a way out."""


class UnknownFieldError(ConfigError, AttributeError):
    """A name that an object lacks. It is an AttributeError too, so that `hasattr` works."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a space before it; empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""

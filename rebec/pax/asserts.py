"""The checks that Pax's files call as `praxis.asserts`."""

import operator
from collections.abc import Callable
from typing import Any

from rebec.core.errors import ConfigError


def _check(holds: Callable[..., bool], wish: str) -> Callable[..., None]:
    def check(
        *values: Any, msg: str | None = None, exception_type: type[Exception] = ConfigError, **options: Any
    ) -> None:
        names = [options.pop(name, None) for name in ("value_str", "value_str1", "value_str2")]
        if not holds(*values, **options):
            subject = f"{names[0] or names[1]}: " if names[0] or names[1] else ""
            raise exception_type(msg or f"{subject}{values[0]!r} must {wish.format(*values[1:])}.")

    return check


def _is_between(value: Any, low: Any, high: Any, left_strict: bool = False, right_strict: bool = False) -> bool:
    return (low < value if left_strict else low <= value) and (value < high if right_strict else value <= high)


eq = _check(operator.eq, "equal {!r}")
ne = _check(operator.ne, "differ from {!r}")
lt = _check(operator.lt, "be below {!r}")
le = _check(operator.le, "be at most {!r}")
gt = _check(operator.gt, "be above {!r}")
ge = _check(operator.ge, "be at least {!r}")
none = _check(lambda value: value is None, "be None")
not_none = _check(lambda value: value is not None, "be set")
instance = _check(isinstance, "be an instance of {!r}")
subclass = _check(issubclass, "be a subclass of {!r}")
in_set = _check(lambda value, choices: value in choices, "be one of {!r}")
between = _check(_is_between, "lie between {!r} and {!r}")

"""The checks that Pax's files call as `praxis.asserts`."""

import operator
from collections.abc import Callable

from rebec.core.errors import ConfigError


def _check(holds: Callable[..., bool], requirement: str) -> Callable[..., None]:
    """Returns a function that raises unless `holds` is true of its values. Its message is "... must `requirement`"."""

    def check(
        *values: object, msg: str | None = None, exception_type: type[Exception] = ConfigError, **options: object
    ) -> None:
        labels = [options.pop(name, None) for name in ("value_str", "value_str1", "value_str2")]
        if not holds(*values, **options):
            label = labels[0] or labels[1]
            prefix = f"{label}: " if label else ""
            raise exception_type(msg or f"{prefix}{values[0]!r} must {requirement.format(*values[1:])}.")

    return check


def _is_between(value: float, low: float, high: float, left_strict: bool = False, right_strict: bool = False) -> bool:
    is_above_low = low < value if left_strict else low <= value
    return is_above_low and (value < high if right_strict else value <= high)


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

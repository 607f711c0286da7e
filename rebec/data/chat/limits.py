"""Keeps a chat template within limits of time and size. A template is a program that comes with a model.

The functions here stand in for Jinja's operators, filters and calls. Each charges the size of its result to the budget
of the current rendering before it makes that result.
"""

import contextvars
import functools
import operator
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinja2.utils import Namespace

MAX_SECONDS = 5  # This is for a short conversation.
MAX_TEXT_CHARS = 2**25
MAX_WORK_CHARS = 2**28  # The size of all the values that one rendering makes, added up.

_ITEM_CHARS = 8  # What an item of a list costs, besides its own size.
_MAX_NUMBER_BITS = 2**16
# These filters neither write out nor enlarge what they are given.
_FREE_FILTERS = {"length", "count", "default", "d", "first", "last", "items", "selectattr", "rejectattr", "dictsort"}
_PADDERS = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}
_SPLITTERS = {"list", "split", "rsplit", "splitlines", "sort", "unique"}
_REPEATERS = {"join", "indent", "expandtabs", "wordwrap", "translate"}
_WIDTH = re.compile(r"(?:%(?:\(\w*\))?[-+ #]*|[:<>^=.][-+ #]?)(\d+)")


class LimitError(Exception):
    """A template needs more time or memory than any real one does."""


class Budget:
    """What is left of the time and the size for one conversation."""

    def __init__(self, num_messages: int) -> None:
        self.chars = MAX_WORK_CHARS
        # Some real templates, such as Gemma 4's, look through all the messages for each one.
        self._seconds = MAX_SECONDS * (1 + (num_messages / 300) ** 2)
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_check = time.monotonic() + self._seconds

    def check_time(self) -> None:
        # Only CPU time counts, so that a busy machine refuses nothing. The wall clock is cheaper to ask first.
        if time.monotonic() > self._next_check:
            left = self._cpu_deadline - time.thread_time()
            if left < 0:
                raise LimitError(f"runs for more than {self._seconds:.0f} seconds")
            self._next_check = time.monotonic() + left

    def charge(self, chars: int) -> None:
        self.chars -= chars
        if self.chars < 0:
            raise LimitError(f"builds more than {MAX_WORK_CHARS:,} characters")

    def charge_for(self, value: object) -> int:
        """Charges about the length of a value's text, and returns that. A part that recurs counts each time."""
        before = self.chars
        if isinstance(value, str | bytes):
            self.charge(len(value))
        elif isinstance(value, Mapping | list | tuple):
            self.check_time()
            self.charge(_ITEM_CHARS * len(value))
            for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
                self.charge_for(item)
        elif isinstance(value, Namespace):
            self.charge_for(value._Namespace__attrs)
        return before - self.chars


budget = contextvars.ContextVar[Budget]("budget")


def add(*terms: Any) -> Any:
    """Returns the value of `a + b + ...`."""
    try:
        chars = sum(map(len, terms))
    except TypeError:  # These are numbers.
        return functools.reduce(operator.add, terms)
    budget.get().charge(chars * _ITEM_CHARS if isinstance(terms[0], list | tuple) else chars)
    return functools.reduce(operator.add, terms)


def multiply(left: Any, right: Any) -> Any:
    for value, count in ((left, right), (right, left)):
        if isinstance(count, int):
            budget.get().charge(budget.get().charge_for(value) * max(count, 0))
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    return left * right


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits(base.bit_length() * exponent)
    return base**exponent


def modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        charge_call("format", [left, *right] if isinstance(right, tuple) else [left, right])
    return left % right


def written(value: object) -> object:
    """Returns a value that is about to become text."""
    budget.get().charge_for(value)
    return value


def limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns one of Jinja's filters, changed so that it keeps to the budget."""
    if name in _FREE_FILTERS:
        return function
    skipped = 1 if hasattr(function, "jinja_pass_arg") else 0  # Some filters first take Jinja's own state.

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        given = [list(value) if isinstance(value, Iterator) else value for value in args[skipped:]]
        charge_call(name, [*given, *kwargs.values()])
        return function(*args[:skipped], *given, **kwargs)

    return limited


def charge_call(name: str, arguments: list[Any]) -> None:
    """Charges the most that a filter, or a method of a string, may return. The first argument is what it acts on."""
    current = budget.get()
    current.check_time()
    if name == "list" and isinstance(arguments[0], list):  # Real templates copy the messages once for each message.
        return current.charge(_ITEM_CHARS * len(arguments[0]))
    size, *others = map(current.charge_for, arguments)
    subject, numbers = arguments[0], [abs(value) for value in arguments[1:] if isinstance(value, int)]
    if name in _SPLITTERS:
        current.charge(_ITEM_CHARS * size if isinstance(subject, str) else 0)
    elif name in _PADDERS:
        current.charge(_ITEM_CHARS * sum(numbers))
    elif name == "replace" and len(others) > 1:
        current.charge(str(subject).count(str(arguments[1])) * others[1])
    elif name in _REPEATERS:
        places = str(subject).count("\n") + 1 if name == "indent" else len(subject)
        current.charge(places * (sum(others) + sum(numbers)))
    elif name == "tojson":
        current.charge(size // _ITEM_CHARS * (sum(others) + sum(numbers)))
    elif name in ("format", "format_map"):
        form = str(subject)
        widths = sum(int(digits[:12]) for digits in _WIDTH.findall(form))
        given_widths = sum(numbers) if "*" in form or re.search("{[^}]*{", form) else 0
        current.charge(widths + given_widths + (form.count("{") + form.count("%")) * sum(others))


def _check_bits(bits: int) -> None:
    if bits > _MAX_NUMBER_BITS:
        raise LimitError(f"computes a number of more than {_MAX_NUMBER_BITS:,} bits")

"""Benchmarks: lm-eval's tasks, answered by a `Model`. lm-eval is imported only when a `Suite` is made."""

from rebec.inference.benchmarks.differences import Difference, compare
from rebec.inference.benchmarks.results import Result, Store
from rebec.inference.benchmarks.suite import Suite

__all__ = ["Difference", "Result", "Store", "Suite", "compare"]

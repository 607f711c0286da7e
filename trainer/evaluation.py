"""Scores weights on batches."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rebec.layers.nested_map import NestedMap
from rebec.trainer.learner import Arrays
from rebec.trainer.program import Program


class Score(NamedTuple):
    loss: float  # Per scored token, without auxiliary losses where the model tells them apart.
    tokens: float
    metrics: dict[str, float]


def score(program: Program, weights: Arrays, batches: Iterable[NestedMap]) -> Score:
    """Sums mean times weight and divides once, so that a short batch counts for what it holds."""
    sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros(2))
    for index, batch in enumerate(batches):
        for name, (mean, weight) in jax.device_get(program.eval_step(weights, batch, np.int32(index))).items():
            sums[name] += (float(mean) * float(weight) if weight else 0, weight)
    means = {name: float(total / weight) if weight else float("nan") for name, (total, weight) in sums.items()}
    if not means:
        return Score(float("nan"), 0, {})
    loss_name = "avg_xent" if "avg_xent" in means else program.loss_name(means)
    return Score(means[loss_name], float(sums[loss_name][1]), means)


def pooled_loss(scores: Iterable[Score]) -> float:
    counted = [each for each in scores if each.tokens]
    return sum(s.loss * s.tokens for s in counted) / sum(s.tokens for s in counted) if counted else float("nan")


def as_row(scores: Mapping[str, Score]) -> dict[str, float]:
    return {f"eval/{name}/{metric}": value for name, each in scores.items() for metric, value in each.metrics.items()}

"""Scores weights on batches."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from rebec.core import processes
from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.data.base import BaseInput
from rebec.data.text import TextInput
from rebec.layers.nested_map import NestedMap
from rebec.trainer.job import Job
from rebec.trainer.program import Program

# Only reading a user's input shows whether it ends. These are the batches to read in search of that end.
SHORT_SEARCH = 1000
LONG_SEARCH = 10_000  # For an input that `must_end`.


class Score(NamedTuple):
    loss: float  # Per scored token, without label smoothing or auxiliary losses.
    tokens: float
    metrics: dict[str, float]


def must_end(config: Config[BaseInput]) -> bool:
    """Whether a user's input says that it is finite. As in Pax, `reset_for_eval` does, unless a limit comes with it."""
    limit = config.eval_loop_num_batches
    has_own_limit = "eval_loop_num_batches" in config.__arguments__ or limit != BaseInput.eval_loop_num_batches
    return limit in (None, -1) or (config.reset_for_eval and not has_own_limit)


def whole_input(job: Job, config: Config[BaseInput]) -> BaseInput:
    """Opens an evaluation input so that one pass reads all of it. Only one whose end is not found keeps its limit."""
    whole = config.clone().set(eval_loop_num_batches=None)
    if issubclass(config.cls, TextInput):
        return job.open_input(whole.set(reads_sample=False))
    if config.eval_loop_num_batches in (None, -1):
        return job.open_input(whole)
    rest = itertools.islice(job.open_input(config), LONG_SEARCH if must_end(config) else SHORT_SEARCH, None)
    if any(processes.gather(next(rest, None) is None).values()):
        return job.open_input(whole)
    if must_end(config):
        raise ConfigError(
            f"The evaluation input {config.name} has not ended after {LONG_SEARCH:,} batches. Set its "
            "eval_loop_num_batches: to the number to score, or to None if it does end."
        )
    return job.open_input(config)


def score(program: Program, weights: Arrays, batches: Iterable[NestedMap]) -> Score:
    """Sums mean times weight and divides once, so that a short batch counts for what it holds."""
    pairs = collections.defaultdict(list)
    for batch in batches:
        for name, (mean, weight) in jax.device_get(program.eval_step(weights, batch)).items():
            pairs[name].append((float(mean), float(weight)))
    pairs.pop("aux_loss", None)  # Layers add none to a score.
    means = {name: weighted_mean(pairs[name]) for name in pairs}
    means |= {name: sum(count for count, _ in pairs[name]) for name in pairs if name.startswith("num_")}
    if not means:
        return Score(float("nan"), 0, {})
    loss_name = "avg_xent" if "avg_xent" in means else program.loss_name(means)
    return Score(means[loss_name], sum(weight for _, weight in pairs[loss_name]), means)


def pooled_loss(scores: Iterable[Score]) -> float:
    if (loss := weighted_mean([(each.loss, each.tokens) for each in scores])) == float("inf"):
        raise unknown_label("The evaluation data")
    return loss


def unknown_label(where: str) -> ConfigError:
    """The error for an infinite loss, which is what a softmax gives for a label that is none of its classes."""
    return ConfigError(
        f"{where} has a label out of range, or an infinite loss for another reason. Labels must be from 0 to one below "
        "the softmax's num_classes, which in a language model is VOCAB_SIZE. Renumber them, raise that size, or give "
        "such a label the weight 0."
    )


def weighted_mean(pairs: Sequence[tuple[float, float]]) -> float:
    """Of (mean, weight) pairs. One of weight 0 adds nothing, even if its mean is NaN."""
    total = sum(weight for _, weight in pairs)
    return sum(mean * weight for mean, weight in pairs if weight) / total if total else float("nan")


def as_row(scores: Mapping[str, Score]) -> dict[str, float]:
    return {f"eval/{name}/{metric}": value for name, each in scores.items() for metric, value in each.metrics.items()}

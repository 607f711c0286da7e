"""Ranks a sweep's settings by their mean loss, and tests whether the best can be told from the others."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

from rebec.runs.outcomes import Outcome
from rebec.sweeps import search
from rebec.sweeps.search import Knobs
from rebec.sweeps.trial import Trial

SIGNIFICANCE = 0.05  # Two settings are told apart if the p-value of their difference is below this.

_SEEDS = ("SEED", "train.random_seed")
_STATUS_ORDER = ("finished", "waiting", "diverged", "failed")


class Result(NamedTuple):
    """A trial and how it ended."""

    trial: Trial
    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class Setting:
    """The trials that differ only in the knob that is averaged over."""

    knobs: Knobs  # The knobs that the trials share.
    results: dict[str, Result]  # Each trial by its value of the averaged knob, with the best first.

    @property
    def status(self) -> str:
        """The worst status among the trials, so that a setting never wins through the seeds that survived."""
        return max((result.outcome.status for result in self.results.values()), key=_STATUS_ORDER.index)

    @property
    def losses(self) -> dict[str, float]:
        """The loss of each trial that has finished."""
        return {value: outcome.loss for value, (_, outcome) in self.results.items() if outcome.loss is not None}

    @property
    def loss(self) -> float | None:
        """The mean loss, or None unless every trial has finished."""
        return statistics.fmean(self.losses.values()) if self.status == "finished" else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the losses, or None unless there are several and all finished."""
        return statistics.stdev(self.losses.values()) if self.loss is not None and len(self.losses) > 1 else None

    @property
    def loss_of(self) -> str | None:
        return max(filter(None, (result.outcome.loss_of for result in self.results.values())), default=None)

    def p_value(self, other: "Setting") -> float | None:
        """Returns the two-sided p-value of a paired t-test against `other`, or None without two pairs of losses.

        Trials are paired because those with one seed also share the order of their data.
        """
        if self.loss is None or other.loss is None or self.loss_of != other.loss_of:
            return None
        differences = [loss - other.losses[value] for value, loss in self.losses.items() if value in other.losses]
        if len(differences) < 2:
            return None
        mean = statistics.fmean(differences)
        standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
        if standard_error == 0:
            return 0.0 if mean else 1.0
        return float(2 * special.stdtr(len(differences) - 1, -abs(mean) / standard_error))


def varied_seed(trials: Sequence[Trial]) -> str | None:
    """Returns the name of the seed's knob if the trials differ in it, or None. Seeds are averaged, not ranked."""
    return next((name for name in _SEEDS if len({trial.knobs.get(name) for trial in trials}) > 1), None)


def ranked(results: Sequence[Result], average_over: str | None) -> list[Setting]:
    """Groups the trials that differ only in the knob `average_over`, and returns the groups, best first.

    Without `average_over`, each trial is a group of its own.
    """
    settings: dict[search.Identity, Setting] = {}
    for result in sorted(results, key=lambda result: _rank(result.outcome)):
        knobs = dict(result.trial.knobs)
        value = knobs.pop(average_over or "", "None")
        setting = settings.setdefault(search.identity(knobs), Setting(knobs, {}))
        setting.results[search.canonical(value)] = result
    return sorted(settings.values(), key=_rank)


def _rank(ranked: Outcome | Setting) -> tuple[int, str, float]:
    """Orders by status and then by loss. Training losses come after evaluation losses, which they cannot beat."""
    loss_of = "" if ranked.loss is None else str(ranked.loss_of)
    return _STATUS_ORDER.index(ranked.status), loss_of, ranked.loss or 0


def verdict(settings: Sequence[Setting], average_over: str) -> str:
    """Returns what may be concluded about the best of the ranked settings, or "" if there is nothing to compare."""
    best, *others = settings
    if best.loss is None or not others:
        return ""
    second = others[0]
    first_name, second_name = search.described(best.knobs), search.described(second.knobs)
    p_value = best.p_value(second)
    if second.loss is None:
        conclusion = f"{first_name} is the only setting whose trials have all finished."
    elif p_value is None:
        conclusion = (
            f"The best two cannot be told apart, since they have fewer than two values of {average_over} in common. "
            "Add more."
        )
    elif p_value < SIGNIFICANCE:
        conclusion = f"{first_name} is better than {second_name} (paired t-test, p = {p_value:.2g})."
    else:
        conclusion = (
            f"The best two cannot be told apart (paired t-test, p = {p_value:.2g}). Add more values of {average_over}."
        )
    if any(setting.status == "waiting" for setting in settings):
        return f"{conclusion} Some trials are still waiting, so the ranking may change."
    return conclusion

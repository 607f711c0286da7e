"""A mixture as the user declares it: its sources, their names, and their weights in each stage of a run."""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.hints import Natural
from rebec.data import files

Stages = Mapping[Natural, files.Mixture]  # The weights that hold after each of these numbers of steps.

_WILDCARD = re.compile(r"[*?[]")
_ESCAPED_WILDCARD = re.compile(r"\[([*?[])\]")


class Plan(NamedTuple):
    """The sources that give rows in any stage, and their weights."""

    sources: Sequence[files.Paths | None]
    weights: dict[int, list[float]]  # The weight of each source, by the step after which it holds. The first is 0.

    def shares(self, step: int = 0) -> list[float]:
        """Returns each source's share of the rows in the stage that starts after `step`."""
        total = sum(self.weights[step])
        return [weight / total for weight in self.weights[step]]

    def first_stage(self) -> "Plan":
        return Plan(self.sources, {0: self.weights[0]})


def plan(paths: files.Paths | files.Mixture | None, stages: Stages | None) -> Plan:
    """Returns the plan for TRAIN_DATA and MIXTURE_STAGES. A source that a stage does not name has the weight 0 in it.

    Sources are listed in the order in which they first give rows, so that a later stage changes no earlier batch.
    """
    if not isinstance(paths, Mapping):
        if stages:
            raise ConfigError(
                "MIXTURE_STAGES changes the weights of a mixture, and TRAIN_DATA is none. Give TRAIN_DATA as a dict "
                "from each source to its first weight, which may be 0."
            )
        return Plan([source for source, _ in files.shares(paths)], {0: [1.0]})
    by_step = {0: paths} | {step: _stage_of(paths, step, stage) for step, stage in sorted((stages or {}).items())}
    named = (source for stage in by_step.values() for source, _ in files.shares(stage) if source is not None)
    sources = list(dict.fromkeys(named))
    weights = {step: [float(stage.get(source, 0)) for source in sources] for step, stage in by_step.items()}
    return Plan(sources, weights)


def _stage_of(paths: files.Mixture, step: int, stage: files.Mixture) -> files.Mixture:
    """Returns a stage's weights by the sources as `paths` spells them, and refuses any other source."""
    known = {full_name(source): source for source in paths}
    weights = dict.fromkeys(paths, 0.0)
    for source, weight in stage.items():
        if full_name(source) not in known:
            raise ConfigError(
                f"MIXTURE_STAGES names {source} at step {step}, and TRAIN_DATA has no such source."
                f"{did_you_mean(full_name(source), known)} List every source in TRAIN_DATA, with the weight 0 if it "
                "starts later."
            )
        weights[known[full_name(source)]] += weight
    if not any(weights.values()):
        raise ConfigError(f"MIXTURE_STAGES has no source at step {step}. Give one a weight above 0.")
    return weights


def full_name(source: files.Paths | None) -> str:
    """Returns a source's name with absolute paths, so that it is the same however they were spelt."""
    return " ".join(_absolute_entries(source))


def short_names(sources: Sequence[files.Paths | None]) -> list[str]:
    """Returns a distinct name for each source, such as "chats.jsonl" or "web/*.txt", for metrics and messages.

    A name has as few folders as it needs, so it stays the same when the data is moved.
    """
    paths = [PurePath(_absolute_entries(source)[0]).parts for source in sources]
    depths = [_depth_of_plain_name(parts) for parts in paths]
    while True:
        names = [str(PurePath(*parts[-depth:])) for parts, depth in zip(paths, depths, strict=True)]
        counts = collections.Counter(names)
        unclear = [index for index, name in enumerate(names) if counts[name] > 1 and depths[index] < len(paths[index])]
        if not unclear:
            return [name if counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(names)]
        for index in unclear:
            depths[index] += 1


def _depth_of_plain_name(parts: Sequence[str]) -> int:
    """Returns how many of a path's last parts it takes to include one without a wildcard."""
    return next((depth for depth, part in enumerate(reversed(parts), 1) if not _WILDCARD.search(part)), len(parts))


def _absolute_entries(source: files.Paths | None) -> list[str]:
    entries = files.entries(source) if source else ["text"]
    paths = (os.path.abspath(os.path.expanduser(entry)) for entry in entries)
    return [_ESCAPED_WILDCARD.sub(r"\1", path) for path in paths]  # A run escapes those in its working directory.

"""A model's result on a task, and the files in which a run keeps such results."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rebec
from rebec.core import processes, storage
from rebec.inference.benchmarks.tasks import lm_eval
from rebec.inference.model import Model
from rebec.runs import metrics
from rebec.runs.directory import RunDirectory

Aggregation = Callable[[list[Any]], Any]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Result:
    """A model's scores on a task, or on a group of tasks. A key is lm-eval's name of a metric, as in "acc,none"."""

    values: Mapping[str, float]  # By key.
    num_items: int
    higher_is_better: Mapping[str, bool | None]  # By key.
    # A group has none of these four.
    items: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)  # Each item's scores, by key.
    aggregations: Mapping[str, Aggregation] = dataclasses.field(default_factory=dict, repr=False)  # By key.
    num_fewshot: int | None = None
    num_truncated: int = 0  # The items whose context was cut to fit the model.

    @property
    def names(self) -> dict[str, str]:
        """The plain name of each key, such as "acc". A task with several filters has "exact_match/strict-match"."""
        parts = {key: key.rpartition(",") for key in self.values}
        is_plain = len({name for _, _, name in parts.values()}) == 1
        return {
            key: metric if is_plain or name == "none" else f"{metric}/{name}"
            for key, (metric, _, name) in parts.items()
        }

    @property
    def metrics(self) -> dict[str, float]:
        """The value of each metric, by its plain name."""
        return {name: self.values[key] for key, name in self.names.items()}

    @property
    def stderr(self) -> dict[str, float]:
        """The standard error of each metric that is a mean over several items, by its plain name."""
        columns = {name: self.terms(key) for key, name in self.names.items()}
        return {name: statistics.stdev(terms) / math.sqrt(len(terms)) for name, terms in columns.items() if terms[1:]}

    def terms(self, key: str) -> list[float]:
        """Returns each item's score if the metric is their finite mean, and otherwise an empty list."""
        is_mean = self.aggregations.get(key) is lm_eval("api.metrics").mean and math.isfinite(self.values[key])
        return [float(item[key]) for item in self.items] if is_mean and all(key in item for item in self.items) else []


def aggregate(aggregation: Aggregation, items: Iterable[Mapping[str, Any]], key: str) -> float:
    """Returns a metric's value over those of the items that have it."""
    scores = [item[key] for item in items if key in item]
    try:
        return float(aggregation(scores)) if scores else math.nan
    except OverflowError:  # This is the perplexity of a poor model.
        return math.inf


class Store:
    """The results of one model in its run: a file for each task, in a folder for the step. Only process 0 writes.

    What is reused is the model's responses, which the task then scores anew. They are found by a hash of the weights,
    the requests' ids, and `identity`, which holds whatever else decides them, such as the model's settings. Without
    an `identity`, nothing is reused.
    """

    def __init__(self, run: RunDirectory, model: Model, identity: Mapping[str, Any] | None = None) -> None:
        self._run = run
        self._model = model
        self._identity = identity
        self._rollback = run.last_rollback
        self._has_failed = False

    def responses(self, task: str, requests: str) -> list[Any] | None:
        """Returns the kept responses to the requests with this fingerprint, if every process finds them whole."""
        found = None
        try:
            kept = json.loads(self._file(task, requests).read_bytes())
            if self._identity is not None and kept["checksum"] == storage.checksum_of_json(kept["responses"]):
                found = [tuple(each) if isinstance(each, list) else each for each in kept["responses"]]
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return found if all(processes.gather(found is not None).values()) else None

    def keep(self, task: str, requests: str, result: Result, settings: Mapping[str, Any], responses: list[Any]) -> None:
        """Writes a result in one move. If the run cannot be written, it only warns."""
        file = self._file(task, requests)
        if not processes.is_leader() or self._has_failed or self._run.last_rollback != self._rollback:
            return
        names = result.names
        document = {
            "task": task,
            "step": self._model.step,
            "metrics": result.metrics,
            "settings": settings,
            "items": [{names[key]: score for key, score in item.items()} for item in result.items],
            "responses": responses,
            "checksum": storage.checksum_of_json(responses),
        }
        content = metrics.as_json(json.loads(json.dumps(document, default=_plain))).encode()
        try:
            if storage.content_of(file) != content:
                storage.write_whole(file, content)
        except OSError as error:
            self._has_failed = True
            _log.warning(
                "The results are not kept, since %s cannot be written: %s", file.parent, error.strerror or error
            )

    @functools.cached_property
    def _model_fingerprint(self) -> str:
        model = self._model
        return json.dumps(
            [model.checksums(), model.tokenizer.fingerprint, self._identity, rebec.__version__], default=str
        )

    def _file(self, task: str, requests: str) -> Path:
        digest = hashlib.sha256(repr((task, requests, self._model_fingerprint)).encode()).hexdigest()
        name = re.sub(r"[^\w-]", "_", task, flags=re.ASCII)[:100]
        return self._run.benchmarks_of(self._model.step) / f"{name}.{digest[:16]}.json"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

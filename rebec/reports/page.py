"""Writes one HTML page about one run or many. It reads their files, and never runs their code."""

import dataclasses
import datetime
import itertools
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from rebec.core import publishing, storage, terminal
from rebec.core.errors import ConfigError
from rebec.reports import charts, history
from rebec.resolving import differences
from rebec.runs.directory import RunDirectory, holds_a_run

MAX_RUNS = 1000
# The reports of every release have this head, so a new report may replace a file that has it.
_SIGNATURE = re.compile(r"(?s)\A\s*<!DOCTYPE html>.{,99}default-src 'none'.{,999} · Rebec</title>".encode())
_BUCKETS, _BUCKETS_IN_ALL = 500, 20_000  # Stretches of steps in a line: one for each pixel, or fewer with many runs.


@dataclasses.dataclass(frozen=True)
class _Run:
    name: str
    starts: list[dict[str, Any]]
    settings: dict[str, Any]
    history: history.History


def write(paths: Sequence[str], to: str) -> list[str]:
    """Writes the page to the file `to`, and returns the runs on it. Each path is a run, or a folder of runs."""
    found = {str(each.path): each for path in paths for each in _runs_in(path)}
    if len(found) > MAX_RUNS:
        raise ConfigError(f"A report holds at most {MAX_RUNS:,} runs, and these are {len(found):,}. Name fewer.")
    buckets = min(_BUCKETS, _BUCKETS_IN_ALL // len(found))
    runs = [
        _Run(name, each.starts, each.settings, history.read(each, buckets))
        for name, each in zip(_names(list(found)), found.values(), strict=True)
    ]
    publishing.write_named_file(storage.as_path(to), terminal.printable(_page(runs)).encode(), _SIGNATURE, "--to")
    return list(found)


def _runs_in(path: str) -> list[RunDirectory]:
    """The run in this folder, or else those in the folders within it, such as the trials of a sweep."""
    folder = storage.as_path(path)
    if not folder.is_dir():
        raise ConfigError(f"There is no folder {path}. Name a run directory, or the folder of a sweep.")
    for candidates in ([folder], folder.iterdir()):
        started = filter(holds_a_run, candidates)
        if runs := sorted(each for each in started if (each / "config.json").exists()):  # A start writes that last.
            return list(map(RunDirectory, runs))
    raise ConfigError(f"{path} holds no run that has started. Name a run directory, or the folder of a sweep.")


def _names(paths: Sequence[str]) -> list[str]:
    """As much of the end of each path as tells the runs apart."""
    parts = [Path(path).absolute().parts for path in paths]
    length = next((n for n in range(1, max(map(len, parts))) if len({p[-n:] for p in parts}) == len(parts)), 0)
    return ["/".join(each[-length:]) for each in parts] if length else list(paths)


def _page(runs: Sequence[_Run]) -> str:
    def series(*names: str) -> list[history.Points]:
        return [each.history.series[name] for each in runs for name in names]

    steps = charts.Axis(0, max(1, *(each.history.last_step for each in runs)))
    loss_axis = charts.value_axis(series("loss", "eval_loss", "spikes"), cap=charts.cap_over(series("loss")))
    meshes: dict[Any, list[int]] = {}
    for index, each in enumerate(runs):
        axes = (each.settings.get(f"model.{field}") or () for field in ("mesh_axis_names", "ici_mesh_shape"))
        meshes.setdefault(tuple(zip(*axes, strict=True)), []).append(index)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rebec.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"short": charts.short, "letter": _letter, "utc": _utc, "as_text": _as_text}
    return environment.get_template("page.html").render(
        runs=runs,
        loss=charts.Chart(steps, loss_axis, width=1080, height=300),
        highest_loss=max((points[:, 1].max() for points in series("loss", "spikes") if len(points)), default=0),
        learning_rate=charts.Chart(steps, charts.rate_axis(series("learning_rate"))),
        grad_norm=charts.Chart(steps, charts.value_axis(series("grad_norm"))),
        tokens_per_s=charts.Chart(steps, charts.value_axis(series("tokens_per_s"), from_zero=True)),
        restarts=[(index, *restart) for index, each in enumerate(runs) for restart in _restarts(each)],
        differing=_differing(runs),
        meshes={axes: members for axes, members in meshes.items() if axes},
    )


def _restarts(run: _Run) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each start but the first, with what it was given that the start before it was not."""
    given = [{"mesh": start["mesh"], "commit": start["git_commit"], **start["overrides"]} for start in run.starts]
    news = [{k: v for k, v in new.items() if old.get(k) != v} for old, new in itertools.pairwise(given)]
    return list(zip(run.starts[1:], news, strict=True))


def _differing(runs: Sequence[_Run]) -> list[str]:
    changes = (change for each in runs[1:] for change in differences.between(runs[0].settings, each.settings))
    return list(dict.fromkeys(change.path for change in changes))


def _letter(index: int) -> str:
    """A to Z, then A1: a number alone would be taken for that of a trial."""
    return f"{string.ascii_uppercase[index % 26]}{index // 26 or ''}"


def _utc(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M} UTC"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else differences.as_text(value)

"""One trial: its folder, its checks, and the record of how it ended."""

import ast
import dataclasses
import functools
import hashlib
import json
import math
import os
import re
from typing import Any, NamedTuple

from rebec import api
from rebec.cluster import launch
from rebec.core import processes, redaction
from rebec.core.errors import ConfigError
from rebec.core.mesh import Devices
from rebec.core.storage import write_whole
from rebec.data.base import outline
from rebec.experiments import init_from, inputs
from rebec.experiments.base import BaseExperiment
from rebec.layers import Config
from rebec.pax import device_counts
from rebec.resolving import pretrained, stand_in_data, stored_experiment
from rebec.resolving.resolve import Resolved, resolve
from rebec.resolving.target import Request
from rebec.resolving.user_code.code_changes import Code
from rebec.runs import provenance, settings
from rebec.runs.directory import RunDirectory
from rebec.sweeps.search import Knobs
from rebec.trainer import BaseInput, evaluation, held_out, training
from rebec.trainer.endings import DivergedError
from rebec.trainer.job import Job
from rebec.weights import checkpoints

VERSION = 2

_RECORD = "logs/outcome.json"
_OF_THE_RESULT = re.compile(r"train\.init_skip|eval_inputs(\[\d+]\.(fingerprint|eval_loop_num_batches))?")


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str  # "finished", "diverged", "failed" or "waiting".
    loss: float | None = None
    loss_of: str | None = None  # "evaluation" or "training".
    step: int | None = None
    cause: str | None = None


class Yardstick(NamedTuple):
    """Losses can be ranked only where these are the same."""

    tokenizer: str | None
    sets: list[Any]
    masked_row_lengths: list[int | None]  # Of each set, if the model draws its targets row by row.


@dataclasses.dataclass(frozen=True)
class Trial:
    index: int
    knobs: Knobs
    experiment: BaseExperiment
    sweep: Request  # The request of the whole sweep.
    options: api.StartOptions
    sweep_folder: str
    # From `check`: the knobs that name the Hub and do not vary, each with its commit.
    commits: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return f"Trial {self.index} ({', '.join(f'{name}={text}' for name, text in self.knobs.items())})"

    @property
    def values(self) -> dict[str, Any]:
        return {name: settings.flatten(ast.literal_eval(text), name)[name] for name, text in self.knobs.items()}

    @property
    def folder(self) -> str:
        """Named after the knobs and never the index, so that a changed search finds each trial where it left it."""
        pairs = sorted(self.knobs.items())
        words = ",".join(name.split(".")[-1] + "=" + re.sub(r"[^\w.+-]+", "_", text).strip("_") for name, text in pairs)
        digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]
        return os.path.join(self.sweep_folder, f"{words[:60].lstrip('.')}-{digest}")

    @property
    def request(self) -> Request:
        """The request of this trial alone."""
        overrides = dataclasses.replace(self.sweep.overrides, settings={**self.sweep.overrides.settings, **self.knobs})
        return dataclasses.replace(self.sweep, overrides=overrides, job_log_dir=self.folder)

    @functools.cached_property
    def run(self) -> RunDirectory:
        return RunDirectory(self.folder)

    @functools.cached_property
    def standing(self) -> Outcome:
        """Before any training. A result counts only if it is that of the run which is asked for now."""
        outcome = self.recorded()
        return outcome if self._is_up_to_date() or outcome.status == "failed" else Outcome("waiting")

    @property
    def is_settled(self) -> bool:
        """Whether to train it again would change nothing. Any failure but divergence may have been mended since."""
        return self.standing.status in ("finished", "diverged")

    def recorded(self) -> Outcome:
        """How the run's latest start ended."""
        try:
            record = json.loads((self.run.path / _RECORD).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):  # Training will find out again.
            return Outcome("waiting")
        if record["version"] > VERSION:
            raise ConfigError(f"{self.folder} was written by a newer Rebec. Upgrade to read it.")
        if record["version"] < VERSION and record["outcome"]["status"] == "finished":
            return Outcome("waiting")  # Its loss is that of its own first batches, so it is scored again.
        return Outcome(**record["outcome"]) if record["starts"] == len(self.run.starts) else Outcome("waiting")

    def record(self, outcome: Outcome) -> Outcome:
        if processes.is_leader():
            record = {"version": VERSION, "starts": len(self.run.starts), "outcome": vars(outcome)}
            write_whole(self.run.path / _RECORD, json.dumps(record).encode())
        return outcome

    def check(self, devices: Devices, will_start: bool, fetches: bool) -> Yardstick:
        """Refuses whatever the data and the shapes show to be wrong. It touches no device.

        The devices and the initial weights matter only if it `will_start`. With `fetches`, it downloads those weights.
        """
        is_settled = self.is_settled
        experiment, job = self._resolved(self.sweep.overrides.mesh, devices)
        source, evaluated, _ = held_out.for_training(job, self.run, self.sweep.allow_config_change)
        tokenizer = source.tokenizer_of_ids()
        sets = [_identity(evaluated[config.name], config) for config in job.eval_inputs if config.name in evaluated]
        if not is_settled:
            with device_counts.assumed(devices):
                launch.check_kernels(job)
                if will_start:
                    job.check(devices)
        if not is_settled and will_start:
            init_from.check_exists(None if checkpoints.saved(self.run.checkpoints) else job.task.train.init_from)
            pretrained.check_start(experiment, job, self.run, self.sweep.allow_config_change)
            if fetches:
                pretrained.fetch(job, self.run)
        self.commits.update({k: x for k, x in pretrained.pinned_knobs(experiment).items() if k not in self.knobs})
        lengths = [outline(config).row_length for config in job.eval_inputs] if job.model.draws_targets else []
        return Yardstick(tokenizer.fingerprint if tokenizer else None, sets, lengths)

    def train(self) -> Outcome:
        """In this process. A failure is recorded, and then raised."""
        try:
            result, _ = api.start(self.request, self.options)
            step, loss = result.step, result.metrics.get("loss")
            del result  # Its state holds memory that the evaluation needs.
            is_scored = self._has_evaluation()
            if is_scored:
                loss = api.evaluate(self.request).loss
        except DivergedError as error:
            self.record(Outcome("diverged", cause=str(error).partition(". ")[0] + "."))
            raise
        except Exception as error:
            kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
            self.record(Outcome("failed", cause=redaction.hide(f"{kind}{error}")))
            raise
        if loss is None or not math.isfinite(loss):
            return self.record(Outcome("diverged", step=step, cause="It ended without a finite loss."))
        return self.record(Outcome("finished", loss, "evaluation" if is_scored else "training", step))

    def _has_evaluation(self) -> bool:
        """Whether its latest start had anything to score."""
        return "eval_inputs[0].fingerprint" in self.run.settings

    def _is_up_to_date(self) -> bool:
        """Whether its folder holds the run that is asked for now. Checkpoints of another run are refused."""
        if not (self.run.path / "config.json").exists():  # A start writes this last.
            return False
        # On the run's own devices, which this machine may lack.
        old = self.run.settings
        mesh, hosts = old["model.ici_mesh_shape"], old["train_input.num_infeed_hosts"]
        job = self._resolved(",".join(map(str, mesh)), Devices(math.prod(mesh), hosts, hosts)).job
        new = _settings_of(job, self.run, self.sweep.allow_config_change)
        if outline(job.train_input).global_batch_size is None:
            # Pax's files size the batches of their own inputs by the devices at hand, which are not the trial's.
            new |= {path: value for path, value in old.items() if path.endswith(".batch_size")}
        changes = settings.material_changes(old, new) + _changes_of_the_result(old, new, self.recorded())
        if changes and checkpoints.saved(self.run.checkpoints):
            raise ConfigError(
                f"{self.folder} was trained with other settings:{settings.as_lines(changes)}\nGo back to those, or "
                "choose another --job_log_dir for this sweep."
            )
        edits = Code(job).edits(provenance.of_run(self.run), trains=True)
        if edits and checkpoints.saved(self.run.checkpoints):
            raise ConfigError(
                f"{self.folder} was trained with other code: {', '.join(edits)} has changed. Undo that edit, or choose "
                "another --job_log_dir for this sweep."
            )
        if old.get("train_input.num_epochs") != new.get("train_input.num_epochs"):
            return False
        return not (changes or edits) and old["train.num_train_steps"] >= new["train.num_train_steps"]

    def _resolved(self, mesh: str | None, devices: Devices) -> Resolved:
        overrides = dataclasses.replace(self.request.overrides, mesh=mesh)
        overrides = stored_experiment.with_pinned_defaults(overrides, self.run)
        resolved = resolve(self.experiment, overrides, self.sweep.cache_dir, devices=devices)
        stand_in_data.check(resolved.job, overrides, self.sweep.tfds_data_dir)
        return resolved


def _changes_of_the_result(old: dict[str, Any], new: dict[str, Any], outcome: Outcome) -> list[settings.Change]:
    """A run may carry on after these, but its loss could not be ranked with those of trials that start now."""

    def matters(path: str, was: Any, now: Any) -> bool:
        if path == "train.init_from":
            return (was and inputs.absolute("INIT_FROM", was)) != (now and inputs.absolute("INIT_FROM", now))
        if path in ("train.num_train_steps", "train_input.num_epochs"):
            return outcome.status == "finished" and (now or math.inf) < (was or 0)
        return was != now and _OF_THE_RESULT.fullmatch(path) is not None

    shared = (settings.Change(path, old[path], new[path]) for path in new if path in old)
    return [change for change in shared if matters(*change)]


def _settings_of(job: Job, run: RunDirectory, allow_change: bool) -> dict[str, Any]:
    """With fingerprints of the data, for which it is read."""
    source, evaluated, _ = held_out.for_training(job, run, allow_change)
    return job.settings() | training.fingerprints(source, evaluated)


def _identity(source: BaseInput, config: Config[BaseInput]) -> Any:
    """What a whole pass over an evaluation input holds."""
    if (identity := source.identity_of_whole_pass()) is not None:
        return identity
    # The size of a user's batches matters where a pass ends after a number of them.
    sizes = {path: size for path, size in settings.flatten(config).items() if path.endswith("batch_size")}
    return None if evaluation.must_end(config) else (sizes, config.eval_loop_num_batches)

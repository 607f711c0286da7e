"""Lists, checks, trains and ranks the trials of a search over knobs."""

import contextlib
import copy
import logging
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from rebec import api
from rebec.cluster import children, launch
from rebec.cluster.submission import setting_flags
from rebec.core import signals, storage
from rebec.core.errors import INTERRUPTED, PREEMPTED, ConfigError
from rebec.core.mesh import Devices
from rebec.resolving import fiddlers
from rebec.resolving.overrides import set_knobs
from rebec.resolving.target import Request, default_folder, find_experiment
from rebec.resolving.user_code import lookup, snapshot
from rebec.runs.directory import holds_a_run
from rebec.sweeps import search
from rebec.sweeps.trial import Outcome, Trial

Ranking = list[tuple[Trial, Outcome]]  # The best trial comes first.

_STATUS_ORDER = ("finished", "waiting", "diverged", "failed")

_log = logging.getLogger(__name__)


def list_trials(
    request: Request, options: api.StartOptions, vary: Sequence[str] = (), count: int | None = None
) -> list[Trial]:
    """Returns the trials of the experiment's SWEEP and of `vary`, whose items are written as KNOB=a,b,c.

    With a `count`, that many are sampled at random. Each trial gets a subfolder of the request's folder.
    """
    if not request.experiment:
        raise ConfigError("Name an experiment, as in: rebec sweep --exp=TinyLm --vary=LEARNING_RATE=1e-3,3e-3")
    if not options.save_checkpoints:
        raise ConfigError("A sweep scores each trial's last checkpoint. Leave --enable_checkpoint_saving out.")
    experiment = find_experiment(request.experiment)
    name = type(experiment).__name__
    with_flags = copy.copy(experiment)
    set_knobs(with_flags, request.overrides)
    space = {**(with_flags._added("SWEEP") or {}), **search.from_flags(vary)}
    if not space:
        raise ConfigError(
            f"Nothing varies. Set SWEEP in {name}, or pass a flag such as --vary=LEARNING_RATE=1e-3,3e-3."
        )
    if fixed := [knob for knob in space if knob in request.overrides.settings]:
        raise ConfigError(
            f"The sweep varies {fixed[0]}, which --fdl sets too. To fix it, pass --vary={fixed[0]}=VALUE."
        )
    folder = request.job_log_dir or default_folder(f"{name}_sweep")
    storage.check_checkpoint_path(folder)
    if holds_a_run(storage.as_path(folder)):
        raise ConfigError(f"{folder} holds a run. A sweep needs a folder of its own: choose another --job_log_dir.")
    count = count or with_flags._added("SWEEP_TRIALS")
    trial_knobs = search.drawn(space, count, with_flags._added("SEED")) if count else search.grid(space)
    return [Trial(index, knobs, experiment, request, options, folder) for index, knobs in enumerate(trial_knobs)]


def standings(trials: Sequence[Trial], devices: Devices) -> Ranking:
    """Ranks the trials by their recorded outcomes, without training any. This machine need not fit them."""
    _check(trials, devices, will_start=False, fetches=False)
    return _ranked(trials, [trial.standing for trial in trials])


def train_all(trials: Sequence[Trial], devices: Devices, flags: Sequence[str]) -> Ranking:
    """Trains each trial that has not finished or diverged, one child process at a time, and ranks all trials.

    A child runs `rebec sweep` with the experiment, its settings and `flags`, which must give it the same trials.
    """
    _check(trials, devices, will_start=True, fetches=True)
    transforms = fiddlers.users_modules(trials[0].sweep.overrides.fiddlers)
    packed = snapshot.pack(type(trials[0].experiment), transforms)  # The user may edit the code between trials.
    code = packed.code | packed.credentials
    outcomes = [trial.standing if trial.is_settled else _train_in_child(trial, flags, code) for trial in trials]
    return _ranked(trials, outcomes)


def train_one(trial: Trial) -> Ranking:
    """Trains a trial in this process, unless it has finished."""
    outcome = trial.standing if trial.standing.status == "finished" else trial.train()
    return [(trial, outcome)]


def submit(trials: Sequence[Trial], cluster: launch.Cluster, flags: Sequence[str]) -> launch.Launched:
    """Submits the trials that have not finished or diverged as one Slurm array. `flags` are as for `train_all`."""
    _check(trials, cluster.devices, will_start=True, fetches=not cluster.dry_run)
    due = [trial.index for trial in trials if not trial.is_settled]
    if not due:
        raise ConfigError("Every trial has ended. Leave out --cluster and its flags to see the table.")
    first = trials[0]
    commits = {}  # The commits on the Hub that all trials share.
    for knob, commit in first.commits.items():
        if all(trial.commits.get(knob) == commit for trial in trials):
            commits[knob] = commit
    cls = type(first.experiment)
    submission = launch.describe(first.sweep, cluster, ["sweep", *flags], cls, first.sweep_folder, commits)
    return launch.submit(submission, cluster, due)


def _check(trials: Sequence[Trial], devices: Devices, will_start: bool, fetches: bool) -> None:
    """Checks each trial, as `Trial.check` describes, and that their losses can be ranked."""
    _log.info("Checking %d %s", len(trials), "trial" if len(trials) == 1 else "trials")
    bases = []
    for trial in trials:
        with _checking(trial):
            bases.append(trial.check(devices, will_start, fetches))
    for trial, basis in zip(trials, bases, strict=True):
        if "INIT_FROM" not in trial.knobs and trial.commits.get("INIT_FROM") != trials[0].commits.get("INIT_FROM"):
            raise ConfigError(
                f"{trials[0]} and {trial} start from different commits, since the model has changed on the Hub. Set "
                "INIT_FROM to the hf:NAME@COMMIT in the config.txt of the trials that have run."
            )
        if basis.tokenizer != bases[0].tokenizer:
            raise ConfigError(
                f"{trials[0]} and {trial} have different tokenizers, so their losses per token cannot be ranked. "
                "Run a sweep for each TOKENIZER."
            )
        if basis.sets != bases[0].sets:
            raise ConfigError(
                f"{trials[0]} and {trial} would be scored on different data, so their losses cannot be ranked. Set one "
                "EVAL_DATA that TRUNCATE cuts alike for all or, on an input of your own, reset_for_eval=True."
            )
        if basis.masked_row_lengths != bases[0].masked_row_lengths:
            raise ConfigError(
                f"{trials[0]} and {trial} would be scored on different masked tokens, since masks are drawn row by "
                "row. So their losses cannot be ranked. Run a sweep for each MAX_SEQ_LEN."
            )


@contextlib.contextmanager
def _checking(trial: Trial) -> Iterator[None]:
    """Adds the trial's name to any error. Only the first trial may log warnings, as the rest would repeat them."""
    logging.disable(logging.WARNING if trial.index else logging.NOTSET)
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{trial}: {error}") from error
    finally:
        logging.disable(logging.NOTSET)


def _train_in_child(trial: Trial, flags: Sequence[str], code: Mapping[str, str]) -> Outcome:
    """Trains a trial in a child process, where it has all of the devices' memory and a crash cannot end the sweep."""
    _log.info("\n%s", trial)
    trial.record(Outcome("waiting"))
    cls = type(trial.experiment)
    experiment = lookup.importable_as(cls) if lookup.module_of(cls) else trial.sweep.experiment
    flags = [*flags, *fiddlers.as_flags(trial.sweep.overrides.fiddlers)]
    settings = setting_flags({**trial.sweep.overrides.settings, **trial.commits})
    command = children.Command(["sweep", f"--exp={experiment}", *flags, *settings, f"--trial={trial.index}"], code)
    with children.running([command], stdout=subprocess.DEVNULL) as ((process,), received):
        status = process.wait()
    # The trial has saved by now, so the sweep can stop too.
    if signal.SIGINT in received or status in (INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt
    if received or status in (PREEMPTED, -signal.SIGTERM):
        raise signals.Preempted
    if trial.recorded().status == "waiting":
        end = f"was ended by a signal: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
        trial.record(Outcome("failed", cause=f"Its process {end}."))
    return trial.recorded()


def _ranked(trials: Sequence[Trial], outcomes: Sequence[Outcome]) -> Ranking:
    """Sorts by status and then by loss. Training losses come after evaluation losses, as the two cannot be compared."""

    def rank(pair: tuple[Trial, Outcome]) -> tuple[int, str, float]:
        _, outcome = pair
        return _STATUS_ORDER.index(outcome.status), outcome.loss_of or "", outcome.loss or 0

    return sorted(zip(trials, outcomes, strict=True), key=rank)

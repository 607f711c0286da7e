"""A search over knobs: it lists its trials, checks them, trains them and ranks them."""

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

_ORDER = ("finished", "waiting", "diverged", "failed")

_log = logging.getLogger(__name__)


def list_trials(
    request: Request, options: api.StartOptions, vary: Sequence[str] = (), count: int | None = None
) -> list[Trial]:
    """Returns the trials of the experiment's SWEEP and of `vary`, whose items are written as KNOB=a,b,c.

    With a `count`, that many are drawn at random. The request's folder is the sweep's, and holds one for each trial.
    """
    if not request.experiment:
        raise ConfigError("Name an experiment, as in: rebec sweep --exp=TinyLm --vary=LEARNING_RATE=1e-3,3e-3")
    if not options.save_checkpoints:
        raise ConfigError("A sweep scores each trial's last checkpoint. Leave --enable_checkpoint_saving out.")
    experiment = find_experiment(request.experiment)
    name = type(experiment).__name__
    set_knobs(with_flags := copy.copy(experiment), request.overrides)
    space = {**(with_flags._added("SWEEP") or {}), **search.from_flags(vary)}
    if not space:
        raise ConfigError(
            f"Nothing varies. Set SWEEP in {name}, or pass a flag such as --vary=LEARNING_RATE=1e-3,3e-3."
        )
    if both := [knob for knob in space if knob in request.overrides.settings]:
        raise ConfigError(f"The sweep varies {both[0]}, which --fdl sets too. To fix it, pass --vary={both[0]}=VALUE.")
    folder = request.job_log_dir or default_folder(f"{name}_sweep")
    storage.check_checkpoint_path(folder)
    if holds_a_run(storage.as_path(folder)):
        raise ConfigError(f"{folder} holds a run. A sweep needs a folder of its own: choose another --job_log_dir.")
    count = count or with_flags._added("SWEEP_TRIALS")
    knobs = search.drawn(space, count, with_flags._added("SEED")) if count else search.grid(space)
    return [Trial(index, each, experiment, request, options, folder) for index, each in enumerate(knobs)]


def standings(every: Sequence[Trial], devices: Devices) -> Ranking:
    """Ranks the trials as they stand, and trains none. This machine need not be able to train them."""
    _check(every, devices, will_start=False, fetches=False)
    return _ranked(every, [trial.standing for trial in every])


def train_all(every: Sequence[Trial], devices: Devices, flags: Sequence[str]) -> Ranking:
    """Trains the unsettled trials in turn, each in a child process.

    A child runs `rebec sweep` with the experiment, its settings and `flags`, which must give it the same trials.
    """
    _check(every, devices, will_start=True, fetches=True)
    transforms = fiddlers.users_modules(every[0].sweep.overrides.fiddlers)
    packed = snapshot.pack(type(every[0].experiment), transforms)  # The user may edit the code between trials.
    code = packed.code | packed.credentials
    outcomes = [trial.standing if trial.is_settled else _train_in_child(trial, flags, code) for trial in every]
    return _ranked(every, outcomes)


def train_one(trial: Trial) -> Ranking:
    """Trains a trial in this process, unless it has finished."""
    return [(trial, trial.standing if trial.standing.status == "finished" else trial.train())]


def submit(every: Sequence[Trial], cluster: launch.Cluster, flags: Sequence[str]) -> launch.Launched:
    """Submits the unsettled trials as one Slurm array. `flags` are as for `train_all`."""
    _check(every, cluster.devices, will_start=True, fetches=not cluster.dry_run)
    if not (due := [trial.index for trial in every if not trial.is_settled]):
        raise ConfigError("Every trial has ended. Leave out --cluster and its flags to see the table.")
    first = every[0]
    commits = {knob: x for knob, x in first.commits.items() if all(each.commits.get(knob) == x for each in every)}
    cls = type(first.experiment)
    submission = launch.describe(first.sweep, cluster, ["sweep", *flags], cls, first.sweep_folder, commits)
    return launch.submit(submission, cluster, due)


def _check(every: Sequence[Trial], devices: Devices, will_start: bool, fetches: bool) -> None:
    """Checks each trial, as `Trial.check` describes, and that their losses can be ranked."""
    _log.info("Checking %d trial%s", len(every), "s" * (len(every) > 1))
    yardsticks = []
    for trial in every:
        with _checking(trial):
            yardsticks.append(trial.check(devices, will_start, fetches))
    for trial, yardstick in zip(every, yardsticks, strict=True):
        if "INIT_FROM" not in trial.knobs and trial.commits.get("INIT_FROM") != every[0].commits.get("INIT_FROM"):
            raise ConfigError(
                f"{every[0]} and {trial} start from different commits, since the model has changed on the Hub. Set "
                "INIT_FROM to the hf:NAME@COMMIT in the config.txt of the trials that have run."
            )
        if yardstick.tokenizer != yardsticks[0].tokenizer:
            raise ConfigError(
                f"{every[0]} and {trial} have different tokenizers, so their losses per token cannot be ranked. "
                "Run a sweep for each TOKENIZER."
            )
        if yardstick.sets != yardsticks[0].sets:
            raise ConfigError(
                f"{every[0]} and {trial} would be scored on different data, so their losses cannot be ranked. Set one "
                "EVAL_DATA that TRUNCATE cuts alike for all or, on an input of your own, reset_for_eval=True."
            )
        if yardstick.masked_row_lengths != yardsticks[0].masked_row_lengths:
            raise ConfigError(
                f"{every[0]} and {trial} would be scored on different masked tokens, since masks are drawn row by "
                "row. So their losses cannot be ranked. Run a sweep for each MAX_SEQ_LEN."
            )


@contextlib.contextmanager
def _checking(trial: Trial) -> Iterator[None]:
    """Names the trial in an error. Only the first may warn, as the others would say the same."""
    logging.disable(logging.WARNING if trial.index else logging.NOTSET)
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{trial}: {error}") from error
    finally:
        logging.disable(logging.NOTSET)


def _train_in_child(trial: Trial, flags: Sequence[str], code: Mapping[str, str]) -> Outcome:
    """There, not even a crash of the process ends the sweep, and each trial has all of the devices' memory."""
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


def _ranked(every: Sequence[Trial], outcomes: Sequence[Outcome]) -> Ranking:
    """A training loss cannot be compared with an evaluation loss, so those that have only the first come after."""
    return sorted(
        zip(every, outcomes, strict=True),
        key=lambda pair: (_ORDER.index(pair[1].status), pair[1].loss_of or "", pair[1].loss or 0),
    )

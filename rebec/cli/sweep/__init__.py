"""`rebec sweep`: trains the trials of a search over knobs, and ranks them."""

import contextlib
import copy
import functools
import logging
import os
import signal
from collections.abc import Iterator, Sequence

import jax
from etils import epath

from rebec.cli import FAILURE
from rebec.cli.invocation import Invocation
from rebec.cli.sweep import child, search
from rebec.cli.sweep.trial import Outcome, Trial
from rebec.cli.target import Output
from rebec.experiments import api, sources
from rebec.experiments.overrides import Overrides, set_knobs
from rebec.layers import ConfigError
from rebec.trainer import terminal
from rebec.trainer.mesh import Devices

_ORDER = ("finished", "waiting", "diverged", "failed")
_NEEDS = {
    "cluster": ("nodes", "gpus_per_node", "time", "partition", "account", "sbatch"),
    "trial": ("multiprocess_gpu", "server_addr", "num_hosts", "host_idx"),
}

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    for needed, names in _NEEDS.items():
        if (idle := [name for name in names if name in invocation.given]) and needed not in invocation.given:
            raise ConfigError(
                f"--{idle[0]} has nothing to do in a sweep without --{needed}. Add that, or leave it out."
            )
    if flags.trial is not None and flags.dry_run:
        raise ConfigError("--dry_run lists every trial, and --trial trains one. Leave one of them out.")
    if flags.trial is not None:
        return _train_one(_listed(invocation), flags.trial)
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the trials' own processes.
    every = trials(invocation)
    due = [trial for trial in every if not is_settled(trial)]
    if not flags.dry_run:
        for trial in due:
            _log.info("\n%s, of 0 to %d", trial, len(every) - 1)
            _train_in_child(trial)
    outcomes = [Outcome("waiting") if flags.dry_run and _is_stale(trial) else trial.outcome() for trial in every]
    has_result = flags.dry_run or any(outcome.status == "finished" for outcome in outcomes)
    return _ranking(every, outcomes)._replace(status=0 if has_result else FAILURE)


def trials(invocation: Invocation, devices: Devices | None = None) -> list[Trial]:
    """Lists the trials and checks them for `devices`, by default this machine's. It trains nothing."""
    every, count = _listed(invocation), functools.cache(lambda: invocation.flags.cpu_devices or child.count_devices())
    _log.info("Checking %d trial%s", len(every), "s" * (len(every) > 1))
    for trial in every:
        with _checking(trial):
            # One that has been tried may have been so on a cluster, and this may be its login node.
            if not trial.is_up_to_date and trial.outcome().status == "waiting":
                trial.check(devices or Devices(count()))
    return every


def is_settled(trial: Trial) -> bool:
    """Whether to train it again would change nothing. Any failure but divergence may have been mended since."""
    return trial.is_up_to_date and trial.outcome().status in ("finished", "diverged")


def _is_stale(trial: Trial) -> bool:
    return not is_settled(trial) and trial.outcome().status != "failed"


def _listed(invocation: Invocation) -> list[Trial]:
    flags = invocation.flags
    if not flags.exp:
        raise ConfigError("Name an experiment, as in: rebec sweep --exp=TinyLm --vary=LEARNING_RATE=1e-3,3e-3")
    with sources.blaming_users_code():
        experiment = sources.find(flags.exp)()
    name = type(experiment).__name__
    set_knobs(with_flags := copy.copy(experiment), Overrides(invocation.settings))
    space = {**(with_flags._added("SWEEP") or {}), **search.from_flags(flags.vary)}
    if not space:
        raise ConfigError(
            f"Nothing varies. Set SWEEP in {name}, or pass a flag such as --vary=LEARNING_RATE=1e-3,3e-3."
        )
    if both := [knob for knob in space if knob in invocation.settings]:
        raise ConfigError(f"The sweep varies {both[0]}, which --fdl sets too. To fix it, pass --vary={both[0]}=VALUE.")
    folder = flags.job_log_dir or api.default_folder(f"{name}_sweep")
    if (epath.Path(os.path.expanduser(folder)) / "experiment" / "run.json").exists():
        raise ConfigError(f"{folder} holds a run. A sweep needs a folder of its own: choose another --job_log_dir.")
    count = flags.trials or with_flags._added("SWEEP_TRIALS")
    knobs = search.drawn(space, count, with_flags._added("SEED")) if count else search.grid(space)
    return [Trial(index, each, experiment, invocation, folder) for index, each in enumerate(knobs)]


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


def _train_one(every: Sequence[Trial], index: int) -> Output:
    if index >= len(every):
        raise ConfigError(f"There is no --trial={index}: the sweep's trials are 0 to {len(every) - 1}.")
    trial = every[index]
    outcome = trial.outcome() if is_settled(trial) and trial.outcome().status == "finished" else trial.train()
    return _ranking([trial], [outcome])


def _train_in_child(trial: Trial) -> None:
    """There, not even a crash of the process ends the sweep, and each trial has all of the devices' memory."""
    trial.record(Outcome("waiting"))
    status = child.run([*_arguments(trial.sweep), f"--trial={trial.index}"])
    if trial.outcome().status == "waiting":
        end = f"was ended by a signal: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
        trial.record(Outcome("failed", cause=f"Its process {end}."))


def _arguments(invocation: Invocation) -> list[str]:
    given = [(name, invocation.flags[name].value) for name in invocation.given]
    flags = [f"--{name}={each}" for name, value in given for each in (value if isinstance(value, list) else [value])]
    return ["sweep", *flags, *(f"--fdl.{name}={text}" for name, text in invocation.settings.items())]


def _ranking(every: Sequence[Trial], outcomes: Sequence[Outcome]) -> Output:
    """A training loss cannot be compared with an evaluation loss, so those that have only the first come after."""
    ranked = sorted(
        zip(every, outcomes, strict=True),
        key=lambda pair: (_ORDER.index(pair[1].status), pair[1].loss_of or "", pair[1].loss or 0),
    )
    document = [
        {"trial": trial.index, "knobs": trial.values, **vars(outcome), "job_log_dir": trial.folder}
        for trial, outcome in ranked
    ]
    rows = [["Trial", *every[0].knobs, "Loss", "Of", "Step", "Folder"]]
    for trial, outcome in ranked:
        loss = outcome.status if outcome.loss is None else f"{outcome.loss:.4f}"
        step = "" if outcome.step is None else f"{outcome.step:,}"
        rows.append([str(trial.index), *trial.knobs.values(), loss, outcome.loss_of or "", step, trial.folder])
    causes = [f"Trial {trial.index} {outcome.status}: {outcome.cause}" for trial, outcome in ranked if outcome.cause]
    return Output(document, "\n".join([terminal.table(rows), *causes]))

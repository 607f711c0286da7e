"""`rebec sweep`: trains the trials of a search over knobs, and ranks them."""

import contextlib
import copy
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence

from rebec.cli.flags import CLUSTER_FLAGS
from rebec.cli.invocation import Invocation, Output
from rebec.core import storage, terminal
from rebec.core.errors import FAILURE, ConfigError
from rebec.core.mesh import Devices
from rebec.resolving.overrides import Overrides, set_knobs
from rebec.resolving.target import default_folder, find_experiment
from rebec.resolving.user_code import lookup, snapshot
from rebec.runs.directory import holds_a_run
from rebec.sweeps import child, search
from rebec.sweeps.trial import Outcome, Trial

_ORDER = ("finished", "waiting", "diverged", "failed")

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    """With --cluster, `launch` runs instead, and each task of its array comes back here with --trial."""
    flags = invocation.flags
    if idle := [name for name in invocation.given if name in CLUSTER_FLAGS["slurm"] and name != "dry_run"]:
        raise ConfigError(f"--{idle[0]} has nothing to do in a sweep without --cluster. Add that, or leave it out.")
    if flags.trial is not None:
        return _train_one(invocation)
    every = trials(invocation, Devices(flags.cpu_devices or child.count_devices()))
    packed = None if flags.dry_run else snapshot.pack(type(every[0].experiment))  # It may be edited between trials.
    code = packed.code | packed.credentials if packed else {}
    outcomes = [x.standing if x.is_settled or flags.dry_run else _train_in_child(x, code) for x in every]
    has_result = flags.dry_run or any(outcome.status == "finished" for outcome in outcomes)
    return _ranking(every, outcomes)._replace(status=0 if has_result else FAILURE)


def trials(invocation: Invocation, devices: Devices) -> list[Trial]:
    """Lists the trials, and checks that they can be trained on these devices."""
    every = _listed(invocation)
    _log.info("Checking %d trial%s", len(every), "s" * (len(every) > 1))
    yardsticks = []
    for trial in every:
        with _checking(trial):
            yardsticks.append(trial.check(devices))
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
    return every


def _listed(invocation: Invocation) -> list[Trial]:
    flags = invocation.flags
    if not flags.exp:
        raise ConfigError("Name an experiment, as in: rebec sweep --exp=TinyLm --vary=LEARNING_RATE=1e-3,3e-3")
    if not flags.enable_checkpoint_saving:
        raise ConfigError("A sweep scores each trial's last checkpoint. Leave --enable_checkpoint_saving out.")
    experiment = find_experiment(flags.exp)
    name = type(experiment).__name__
    set_knobs(with_flags := copy.copy(experiment), Overrides(invocation.settings))
    space = {**(with_flags._added("SWEEP") or {}), **search.from_flags(flags.vary)}
    if not space:
        raise ConfigError(
            f"Nothing varies. Set SWEEP in {name}, or pass a flag such as --vary=LEARNING_RATE=1e-3,3e-3."
        )
    if both := [knob for knob in space if knob in invocation.settings]:
        raise ConfigError(f"The sweep varies {both[0]}, which --fdl sets too. To fix it, pass --vary={both[0]}=VALUE.")
    folder = flags.job_log_dir or default_folder(f"{name}_sweep")
    if holds_a_run(storage.as_path(folder)):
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


def named_trial(invocation: Invocation) -> Trial:
    """The one that --trial names."""
    every, index = _listed(invocation), invocation.flags.trial
    if invocation.flags.dry_run:
        raise ConfigError("--dry_run lists every trial, and --trial trains one. Leave one of them out.")
    if index >= len(every):
        raise ConfigError(f"There is no --trial={index}: the sweep's trials are 0 to {len(every) - 1}.")
    return every[index]


def _train_one(invocation: Invocation) -> Output:
    trial = named_trial(invocation)
    return _ranking([trial], [trial.standing if trial.standing.status == "finished" else trial.train()])


def _train_in_child(trial: Trial, code: Mapping[str, str]) -> Outcome:
    """There, not even a crash of the process ends the sweep, and each trial has all of the devices' memory."""
    _log.info("\n%s", trial)
    trial.record(Outcome("waiting"))
    exp = lookup.importable_as(type(trial.experiment)) if code else trial.sweep.flags.exp
    flags = trial.sweep.as_arguments((x for x in trial.sweep.given if x not in ("exp", "fdl_config")), trial.commits)
    status = child.run(["sweep", f"--exp={exp}", *flags, f"--trial={trial.index}"], code)
    if trial.recorded().status == "waiting":
        end = f"was ended by a signal: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
        trial.record(Outcome("failed", cause=f"Its process {end}."))
    return trial.recorded()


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

"""`rebec sweep`: trains the trials of a search over knobs, and ranks them."""

from rebec.cli import launch, train
from rebec.cli.flags import CLUSTER_FLAGS
from rebec.cli.invocation import Invocation, Output
from rebec.cluster import children
from rebec.core import terminal
from rebec.core.errors import FAILURE, ConfigError
from rebec.core.mesh import Devices
from rebec.sweeps import sweep
from rebec.sweeps.trial import Trial


def run(invocation: Invocation) -> Output:
    """Runs or submits the sweep. Each child process or Slurm array task calls this again, with --trial."""
    flags = invocation.flags
    if flags.cluster:
        if flags.cluster != "slurm" or flags.trial is not None:
            raise ConfigError("A sweep runs here, or whole as an array with --cluster=slurm and no --trial.")
        cluster = launch.cluster_of(invocation)
        launched = sweep.submit(_trials(invocation), cluster, launch.flags_for_the_job(invocation))
        return launch.as_output(launched, cluster)
    unused = [name for name in invocation.flag_names if name in CLUSTER_FLAGS["slurm"] and name != "dry_run"]
    if unused:
        raise ConfigError(f"--{unused[0]} has nothing to do in a sweep without --cluster. Add that, or leave it out.")
    if flags.trial is not None:
        return _as_output(sweep.train_one(named_trial(invocation)))
    devices = Devices(flags.cpu_devices or children.count_devices())
    if flags.dry_run:
        return _as_output(sweep.standings(_trials(invocation), devices))
    ranking = sweep.train_all(_trials(invocation), devices, invocation.arguments_without("exp", "fiddler"))
    has_result = any(outcome.status == "finished" for _, outcome in ranking)
    return _as_output(ranking, 0 if has_result else FAILURE)


def named_trial(invocation: Invocation) -> Trial:
    """Returns the trial that --trial names."""
    trials = _trials(invocation)
    index = invocation.flags.trial
    if invocation.flags.dry_run:
        raise ConfigError("--dry_run lists every trial, and --trial trains one. Leave one of them out.")
    if index >= len(trials):
        raise ConfigError(f"There is no --trial={index}: the sweep's trials are 0 to {len(trials) - 1}.")
    return trials[index]


def _trials(invocation: Invocation) -> list[Trial]:
    flags = invocation.flags
    return sweep.list_trials(invocation.request, train.options_of(invocation), flags.vary, flags.trials)


def _as_output(ranking: sweep.Ranking, status: int = 0) -> Output:
    document = [
        {"trial": trial.index, "knobs": trial.values, **vars(outcome), "job_log_dir": trial.folder}
        for trial, outcome in ranking
    ]
    best, _ = ranking[0]
    rows = [["Trial", *best.knobs, "Loss", "Of", "Step", "Folder"]]
    for trial, outcome in ranking:
        loss = outcome.status if outcome.loss is None else f"{outcome.loss:.4f}"
        step = "" if outcome.step is None else f"{outcome.step:,}"
        rows.append([str(trial.index), *trial.knobs.values(), loss, outcome.loss_of or "", step, trial.folder])
    causes = [f"Trial {trial.index} {outcome.status}: {outcome.cause}" for trial, outcome in ranking if outcome.cause]
    return Output(document, "\n".join([terminal.table(rows), *causes]), status)

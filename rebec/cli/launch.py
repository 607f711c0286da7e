"""`rebec launch`, and `rebec sweep --cluster`: checks a job, and hands it to a cluster."""

import json
import logging
import os
import shlex
from collections.abc import Mapping, Sequence

from rebec.cli import sweep
from rebec.cli.flags import CLUSTER_FLAGS
from rebec.cli.invocation import Invocation, Output
from rebec.cluster import kubernetes, local, slurm
from rebec.cluster.submission import Submission
from rebec.core import accelerators, memory, redaction, storage
from rebec.core.errors import ConfigError
from rebec.core.mesh import Devices
from rebec.experiments import init_from
from rebec.experiments.knobs import raw_knob
from rebec.pax import device_counts
from rebec.resolving import pretrained, stand_in_data
from rebec.resolving.overrides import absolute_paths
from rebec.resolving.resolve import resolve
from rebec.resolving.target import open_experiment
from rebec.resolving.user_code import lookup, snapshot, trust
from rebec.resolving.user_code.code_changes import Code
from rebec.runs.directory import RunDirectory
from rebec.trainer import training
from rebec.trainer.job import Job
from rebec.weights import checkpoints

_LARGE_CORPUS_BYTES = 100 * 2**20

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    devices = _devices(invocation)
    return _sweep(invocation, devices) if invocation.command == "sweep" else _train(invocation, devices)


def _train(invocation: Invocation, devices: Devices) -> Output:
    with open_experiment(invocation.request, "train") as (experiment, overrides, folder):
        experiment, job = resolve(experiment, overrides, invocation.flags.cache_dir, devices=devices)
        stand_in_data.check(job, overrides, invocation.flags.tfds_data_dir)
        with device_counts.assumed(devices):
            program = job.check(devices)
        run = RunDirectory(folder)
        resumes = run.has_run and bool(checkpoints.saved(run.checkpoints))
        fingerprints = _check_files(invocation, job, folder, resumes)
        pretrained.check_start(experiment, job, run, invocation.flags.allow_config_change)
        if resumes:
            run.check_same_run(job.settings() | fingerprints, invocation.flags.allow_config_change)
        Code(job, program.abstract_batch).check_start(run, invocation.flags.allow_config_change)
        step = invocation.flags.restore_checkpoint_step
        step = None if run.last_rollback and run.last_rollback["restore_step"] == step else step  # It may be pruned.
        if resumes or step is not None:
            checkpoints.read_to_resume(run.checkpoints, step, lambda found: found.check_fit(program.abstract_state))
        paths = {knob: x for knob, x in absolute_paths(experiment).items() if x != repr(raw_knob(experiment, knob))}
        paths |= pretrained.pinned_knobs(experiment)
        if invocation.flags.cluster != "kubernetes" and not invocation.flags.dry_run:  # Pods have their own cache.
            pretrained.fetch(job, run)
        submission = _submission(invocation, "train", type(experiment), folder, paths)
    return _submit(invocation, submission)


def _sweep(invocation: Invocation, devices: Devices) -> Output:
    if invocation.flags.cluster != "slurm" or invocation.flags.trial is not None:
        raise ConfigError("A sweep runs here, or whole as an array with --cluster=slurm and no --trial.")
    trials = sweep.trials(invocation, devices)
    if not (due := [trial.index for trial in trials if not trial.is_settled]):
        raise ConfigError("Every trial has ended. Leave out --cluster and its flags to see the table.")
    cls, folder = type(trials[0].experiment), trials[0].sweep_folder
    commits = {knob: x for knob, x in trials[0].commits.items() if all(each.commits.get(knob) == x for each in trials)}
    return _submit(invocation, _submission(invocation, "sweep", cls, folder, commits), due)


def _devices(invocation: Invocation) -> Devices:
    flags = invocation.flags
    if flags.cluster is None:
        raise ConfigError("launch needs --cluster=local, slurm or kubernetes.")
    for name in set(invocation.given) - set(CLUSTER_FLAGS[flags.cluster]):
        if takers := [cluster for cluster, names in CLUSTER_FLAGS.items() if name in names]:
            raise ConfigError(f"--{name} is for --cluster={takers[0]}, and {flags.cluster} would ignore it.")
    if flags.cluster == "kubernetes" and not flags.image:
        raise ConfigError("Kubernetes needs --image. Build one from Rebec's Dockerfile, and push it to a registry.")
    if flags.cpu_devices and flags.gpus_per_node:
        raise ConfigError("--cpu_devices would leave the GPUs of --gpus_per_node idle. Give one of them.")
    return Devices(flags.nodes * (flags.gpus_per_node or flags.cpu_devices or 1), flags.nodes, flags.nodes)


def _check_files(invocation: Invocation, job: Job, folder: str, resumes: bool) -> dict[str, str]:
    """For a run that resumes, it returns the training data's fingerprint, unless that would take long."""
    inputs = [job.open_input(config) for config in (job.train_input, *job.eval_inputs)]
    try:
        init_from.check_exists(None if resumes else job.task.train.init_from)
        size = max(source.bytes_to_tokenise() for source in inputs)
    except ConfigError as error:
        if invocation.flags.cluster != "kubernetes":
            raise
        _log.warning("%s The pods must find it at that path, on their volume or in their image.", error)
        return {}
    if invocation.flags.cluster == "kubernetes":
        paths = [path for source in inputs for path in source.paths_to_mount()]
        kubernetes.warn_of_paths(paths, str(storage.absolute(folder)), invocation.flags.volume_claim)
    if size > _LARGE_CORPUS_BYTES:
        names = [name for name in invocation.given if name in ("exp", "job_log_dir", "cache_dir")]
        command = shlex.join(["rebec", "prepare", *invocation.as_arguments(names)])
        _log.warning(
            "%s of data is not tokenised yet, and the job's devices would wait for that. To do it first:\n  %s",
            memory.in_units(size),
            command,
        )
        return {}
    return training.fingerprints(inputs[0], {}) if resumes else {}


def _submission(invocation: Invocation, command: str, cls: type, folder: str, paths: dict[str, str]) -> Submission:
    """`paths` are the knobs that name files by relative paths, made absolute."""
    flags, folder = invocation.flags, str(storage.absolute(folder))
    # Without --exp, the run has its own copy.
    code, credentials, notes = snapshot.pack(cls) if flags.exp else snapshot.Snapshot({}, {}, [])
    for note in notes:
        _log.info("%s", note)
    own = {"exp", "fdl_config", "job_log_dir", "cache_dir", *(x for names in CLUSTER_FLAGS.values() for x in names)}
    arguments = [command, f"--job_log_dir={folder}"]
    arguments += [f"--exp={lookup.importable_as(cls) if code else flags.exp}"] if flags.exp else []
    arguments += invocation.as_arguments([name for name in invocation.given if name not in own], paths)
    if flags.cluster == "kubernetes" and not (flags.exp or flags.trust_remote_code) and lookup.module_of(cls):
        arguments.append("--trust_remote_code")  # The run has passed that check here, and pods run as another user.
    if flags.cluster != "local" or flags.dry_run:
        _refuse_credentials(invocation.settings | paths)
    if flags.cache_dir:
        arguments.append(f"--cache_dir={os.path.abspath(os.path.expanduser(flags.cache_dir))}")
    gpus = flags.gpus_per_node or 0
    asked = {accelerators.LAUNCHED_NODES: str(flags.nodes), accelerators.LAUNCHED_GPUS: str(flags.nodes * gpus)}
    asked |= {trust.ACCOUNT_VARIABLE: account} if (account := trust.account()) else {}
    return Submission(arguments, asked, folder, flags.nodes, gpus, code, credentials)


def _refuse_credentials(settings: Mapping[str, str]) -> None:
    if names := [name for name, text in settings.items() if redaction.is_in_flag(name, text)]:
        raise ConfigError(
            f"{names[0]} holds a credential, which others could read in the job's command line. Have the experiment "
            "take it from os.environ, or set it in the experiment's file."
        )


def _submit(invocation: Invocation, job: Submission, trials: Sequence[int] = ()) -> Output:
    flags = invocation.flags
    if flags.cluster == "local" and not flags.dry_run:
        status, printed = local.run(job)
        return Output({**json.loads(printed or "{}"), "job": job.name, "job_log_dir": job.folder}, "", status)
    if flags.cluster == "local":
        text = "\n".join(map(shlex.join, local.commands(job)))
    elif flags.cluster == "slurm":
        named = [(f"--{name}", flags[name].value) for name in ("partition", "account") if flags[name].value]
        options = slurm.options_of(job, flags.time, [*named, *slurm.parse_options(flags.sbatch)], trials)
        text = slurm.script(job, options)
    else:
        text = kubernetes.manifest(job, flags.image, flags.namespace, flags.volume_claim, is_printed=flags.dry_run)
    if flags.dry_run:
        return Output({"job": None, "job_log_dir": job.folder, "text": text}, text)
    name, advice = (
        slurm.submit(job, options) if flags.cluster == "slurm" else kubernetes.submit(job, text, flags.namespace)
    )
    return Output(
        {"job": name, "job_log_dir": job.folder}, f"Submitted job {name}, which trains in {job.folder}\n{advice}"
    )

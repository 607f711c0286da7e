"""`rebec export`: a checkpoint as one safetensors file, keyed by parameter path, or as a folder for Transformers."""

import logging
import os
from pathlib import Path

import numpy as np

from rebec.cli.invocation import Invocation, Output
from rebec.core import hub, storage, tensor_files
from rebec.core.errors import ConfigError
from rebec.data import tokenizers
from rebec.experiments import open_models
from rebec.experiments.families import folders
from rebec.resolving import pretrained
from rebec.resolving.target import find_provenance, open_target, read_weights, reads_init_from
from rebec.runs import provenance
from rebec.runs.directory import RunDirectory
from rebec.trainer.job import Job
from rebec.weights import checkpoints, exports

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.to:
        raise ConfigError("export needs --to=FOLDER.")
    if "://" in flags.to:
        raise ConfigError(f"export writes to a local folder, and --to={flags.to} is none. Copy the export afterwards.")
    step, text = (_for_transformers if flags.format == "hf" else _by_path)(invocation, Path(flags.to).expanduser())
    return Output({"to": flags.to, "step": step}, text)


def _by_path(invocation: Invocation, to: Path) -> tuple[int, str]:
    flags = invocation.flags
    if (to / "config.json").exists() and (to / tensor_files.WHOLE).exists():
        raise ConfigError(f"{to} holds a model for Transformers. Add --format=hf, or choose another folder for --to.")
    if flags.job_log_dir and not flags.exp and not invocation.settings:  # The weights alone need no code and no data.
        exports.check(to, source := _source(invocation, flags.job_log_dir), [tensor_files.WHOLE])
        run, step = RunDirectory(flags.job_log_dir), flags.restore_checkpoint_step
        checkpoint, arrays = checkpoints.read_newest(run.checkpoints, step, checkpoints.Checkpoint.weights_on_host)
        step, metadata = checkpoint.step, provenance.as_metadata(provenance.of_checkpoint(run, checkpoint.step))
    else:
        with open_target(invocation.request, "read") as ((experiment, job), _, folder):
            exports.check(to, source := _source(invocation, folder, job), [tensor_files.WHOLE])
            model = job.bound_model(job.sample_batch())
            placed, step, _ = read_weights(invocation.request, folder, job, model)
            metadata = pretrained.as_metadata(experiment, job, find_provenance(invocation.request, folder, job))
        arrays = {path: np.asarray(array) for path, array in placed.items()}
    with exports.drafted(to, source, [tensor_files.WHOLE]) as draft:
        tensor_files.write(draft / tensor_files.WHOLE, arrays.items(), {"step": str(step), **metadata})
    return step, f"Wrote the {len(arrays)} weights of step {step:,} to {to / tensor_files.WHOLE}"


def _for_transformers(invocation: Invocation, to: Path) -> tuple[int, str]:
    with open_target(invocation.request, "read") as (resolved, _, folder):
        job = resolved.job
        if (to / "experiment").is_dir():
            raise ConfigError(f"{to} holds a run, which this would spoil. Choose another --to.")
        exports.check(to, source := _source(invocation, folder, job), folders.PATTERNS)
        batch, found = job.sample_batch(), find_provenance(invocation.request, folder, job)
        length = batch.get("ids", np.empty(0)).shape[-1]
        architecture, config = open_models.describe(job.task_config.model, length, found.positions if found else None)
        if hub.is_on_hub(job.task.train.init_from):
            config["rebec_init_from"] = job.task.train.init_from
        name = pretrained.tokenizer_of(*resolved, found)
        if (tokenizer := tokenizers.load(name) if name else None) is None:
            _log.warning("The ids come from your own input or arrays, so no tokenizer is written. TOKENIZER names one.")
        model = job.bound_model(batch)
        arrays, step, _ = read_weights(invocation.request, folder, job, model)
    unrolled: dict[str, np.ndarray] = {}
    for path, weight in model.weights.items():
        slices = np.asarray(arrays.pop(path)).reshape(-1, *weight.hparams.shape)
        unrolled |= zip(weight.unrolled_paths, slices, strict=True)
    with exports.drafted(to, source, folders.PATTERNS) as draft:
        folders.write(draft, architecture, config, unrolled, tokenizer)
    return step, f"Wrote step {step:,} to {to}, as a {architecture.class_name} for Transformers"


def _source(invocation: Invocation, folder: str, job: Job | None = None) -> str:
    """Names the format and the run. A copy of a run is another, and so is a fresh start in its folder."""
    run = RunDirectory(folder)
    if job and reads_init_from(invocation.request, run, job):
        path = os.path.expanduser(str(job.task.train.init_from).removeprefix(hub.PREFIX))
        return f"{invocation.flags.format} {os.path.realpath(path) if os.path.exists(path) else path}"
    began = max((start["time"] for start in run.starts if start["step"] == 0), default=None)
    return f"{invocation.flags.format} {run.path if storage.is_remote(run.path) else run.path.resolve()} {began}"

"""`rebec export`: a checkpoint's weights as one safetensors file, keyed by parameter path."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from rebec.cli.invocation import Invocation
from rebec.cli.target import Output, open_target, read_weights
from rebec.layers import ConfigError
from rebec.trainer import checkpoints
from rebec.trainer.program import Program
from rebec.trainer.run_directory import RunDirectory


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.to:
        raise ConfigError("export needs --to=FOLDER.")
    if flags.job_log_dir and not flags.exp and not invocation.settings:  # The weights alone need no code and no data.
        saved, step = RunDirectory(flags.job_log_dir).checkpoints, flags.restore_checkpoint_step
        checkpoint, on_host = checkpoints.read_newest(saved, step, checkpoints.Checkpoint.weights_on_host)
        step = checkpoint.step
    else:
        with open_target(invocation, reads_weights=True) as ((_, job), _, folder):
            arrays, step, _ = read_weights(invocation, folder, Program(job.task, job.create_mesh(), job.sample_batch()))
        on_host = {path: np.asarray(array) for path, array in arrays.items()}

    file = Path(flags.to).expanduser() / "model.safetensors"
    contiguous = {path: np.require(array, requirements="C") for path, array in on_host.items()}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(contiguous, draft := file.with_suffix(".unfinished"), {"step": str(step)})
        draft.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{file} cannot be written ({error}). Choose another folder for --to.") from None
    return Output({"to": flags.to, "step": step}, f"Wrote the {len(on_host)} weights of step {step:,} to {file}")

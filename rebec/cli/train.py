"""`rebec train`: trains, or resumes."""

import dataclasses

import jax

from rebec import api
from rebec.cli.invocation import Invocation, Output
from rebec.resolving import stand_in_data, stored_experiment
from rebec.resolving.resolve import resolve
from rebec.resolving.target import open_experiment
from rebec.runs.directory import RunDirectory
from rebec.trainer import training


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    options = training.Options(
        restore_step=flags.restore_checkpoint_step,
        allow_config_change=flags.allow_config_change,
        save_checkpoints=flags.enable_checkpoint_saving,
        write_summaries=flags.enable_summary_writer,
    )
    with open_experiment(invocation.request, "train") as (experiment, overrides, folder):
        overrides = stored_experiment.with_kept_tokenizer(experiment, overrides, directory := RunDirectory(folder))
        resolved = resolve(experiment, overrides, flags.cache_dir)
        stand_in_data.check(resolved.job, overrides, flags.tfds_data_dir)
        if flags.profile:  # After the first steps, which are slower.
            resolved.job.task_config.train.profiler_capture_step = 3
        if not flags.eval_on_test:
            job = dataclasses.replace(resolved.job, eval_inputs=[], unscored_inputs=resolved.job.eval_inputs)
            resolved = resolved._replace(job=job)
        if flags.jax_profiler_port:
            jax.profiler.start_server(flags.jax_profiler_port)
        result = api.start(resolved, overrides, directory, options)
    return Output({"loss": None, **result.metrics, "step": result.step, "job_log_dir": folder}, "")

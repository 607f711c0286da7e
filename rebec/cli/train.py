"""`rebec train`: trains an experiment, or resumes its run."""

from rebec import api
from rebec.cli.invocation import Invocation, Output


def run(invocation: Invocation) -> Output:
    result, folder = api.start(invocation.request, options_of(invocation))
    return Output({"loss": None, **result.metrics, "step": result.step, "job_log_dir": folder}, "")


def options_of(invocation: Invocation) -> api.StartOptions:
    """Returns the options that the flags set for this start of a run."""
    flags = invocation.flags
    return api.StartOptions(
        evaluate=flags.eval_on_test,
        save_checkpoints=flags.enable_checkpoint_saving,
        write_summaries=flags.enable_summary_writer,
        profile=flags.profile,
        profiler_port=flags.jax_profiler_port,
    )

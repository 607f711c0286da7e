"""`rebec eval`: scores a checkpoint on all of the evaluation data."""

import itertools
import math

from rebec.cli.invocation import Invocation, Output
from rebec.core import processes, terminal
from rebec.core.errors import ConfigError
from rebec.resolving.target import open_target, read_weights, reads_init_from
from rebec.runs.directory import RunDirectory
from rebec.trainer import evaluation, held_out, out_of_memory
from rebec.trainer.kernels import selection

_ALREADY_SAID = ("total_loss", "avg_xent", "log_pplx", "num_predictions")


def run(invocation: Invocation) -> Output:
    with open_target(invocation.request, "score") as ((_, job), _, folder):
        if not job.eval_inputs:
            raise ConfigError(f"{job.name} has no evaluation input. Add one with is_training=False to its datasets().")
        sources = {config.name: evaluation.whole_input(job, config) for config in job.eval_inputs}
        run = RunDirectory(folder)
        trained_sets = held_out.for_scoring(
            job, None if reads_init_from(invocation.request, run, job) else run, sources
        )
        passes = {}
        for name, source in sources.items():
            batches = job.reader(source).one_pass()
            first = next(batches)
            passes[name] = terminal.counted(itertools.chain([first], batches), name)
        processes.wait_for_all()  # One may still be tokenising.
        program = job.built_on(job.mesh, first)
        selection.choose(program, refit="ATTENTION_KERNEL" not in invocation.settings)
        with out_of_memory.explained(program):
            weights = read_weights(invocation.request, folder, job, program)
            scores = {name: evaluation.score(program, weights.arrays, batches) for name, batches in passes.items()}

    limits = {name: x.eval_loop_num_batches for name, x in sources.items() if x.eval_loop_num_batches is not None}
    unit = getattr(job.task.model, "scored_unit", "token")
    lines = [f"Step {weights.step:,}, from {weights.source}"]
    for name, (loss, tokens, metrics) in scores.items():
        title = f"{name}, which the run has trained on" if name in trained_sets else name
        if name in limits:
            title += f", in part (eval_loop_num_batches={limits[name]}; None reads to the end)"
        lines.append(
            f"{title}: loss {loss:.4f} nats per {unit} ({loss / math.log(2):.4f} bits), over {tokens:,.0f} {unit}s"
        )
        lines += [f"  {metric} {value:.4f}" for metric, value in metrics.items() if metric not in _ALREADY_SAID]
    document = {
        "step": weights.step,
        "loss": evaluation.pooled_loss(scores.values()),
        "tokens": round(sum(score.tokens for score in scores.values())),
        "source": weights.source,
        "sets": {name: {**score.metrics, "loss": score.loss, "tokens": score.tokens} for name, score in scores.items()},
    }
    if limits:
        document["partial"] = limits
    if all("accuracy" in score.metrics for score in scores.values()):
        document["accuracy"] = evaluation.weighted_mean([(x.metrics["accuracy"], x.tokens) for x in scores.values()])
    return Output(document, "\n".join(lines))

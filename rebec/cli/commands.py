"""The commands. Each returns its result for --json, and the same for a person."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from rebec import pax
from rebec.cli import show
from rebec.cli.flags import Invocation
from rebec.experiments import api, origin, registry, sources
from rebec.experiments.overrides import Overrides
from rebec.experiments.resolve import Resolved, resolve
from rebec.layers import ConfigError
from rebec.trainer import TextInput, check, checkpoints, evaluation, memory, runtime, terminal, training, warm_start
from rebec.trainer import mesh as meshes
from rebec.trainer.job import Job
from rebec.trainer.learner import Arrays
from rebec.trainer.program import Program
from rebec.trainer.run_directory import RunDirectory

_CHECK_CPU_DEVICES = 8

_log = logging.getLogger(__name__)


class Output(NamedTuple):
    document: Any
    text: str
    status: int = 0


class Target(NamedTuple):
    """What a command works on."""

    resolved: Resolved
    overrides: Overrides
    run: RunDirectory | None


def run(invocation: Invocation) -> int:
    runtime.keep_freed_memory()
    terminal.show_log()
    for note in invocation.notes:
        _log.info("%s", note)
    if invocation.flags.cpu_devices or invocation.command in ("show", "export", "list"):
        jax.config.update("jax_platforms", "cpu")
    if cpu_devices := invocation.flags.cpu_devices or (_CHECK_CPU_DEVICES if invocation.command == "check" else None):
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    pax.install()
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the result.
        output = _COMMANDS[invocation.command](invocation)
    if invocation.flags.json:
        print(json.dumps(json.loads(json.dumps(output.document), parse_constant=lambda _: None)))  # NaN becomes null.
    elif output.text:
        print(terminal.printable(output.text))
    return output.status


@contextlib.contextmanager
def _target(invocation: Invocation) -> Iterator[Target]:
    flags, command = invocation.flags, invocation.command
    overrides, reads_run = Overrides(invocation.settings, next(iter(flags.mesh), None)), command in ("eval", "export")
    if not flags.exp and not flags.job_log_dir:
        raise ConfigError("Name an experiment, such as --exp=TinyLm, or an existing run with --job_log_dir.")
    with contextlib.ExitStack() as stack:
        run = RunDirectory(flags.job_log_dir) if flags.job_log_dir else None
        if flags.exp:
            cls = sources.find(flags.exp)
            with sources.blaming_users_code():
                experiment = cls()
            if command == "train" or reads_run:
                run = run or RunDirectory(api.default_folder(cls.__name__))
        else:
            assert run is not None
            experiment = stack.enter_context(origin.rebuilt(run))
        # Only to train does --exp with its flags say everything; a reader wants the model that the run has.
        if run and run.has_run and run.starts[-1]["name"] == type(experiment).__name__ and (reads_run or not flags.exp):
            stored = origin.stored_overrides(run)
            overrides = overrides.over(Overrides(stored.settings) if reads_run else stored)
        yield Target(resolve(experiment, overrides, flags.cache_dir, refit=reads_run), overrides, run)


def _train(invocation: Invocation) -> Output:
    flags = invocation.flags
    options = training.Options(
        restore_step=flags.restore_checkpoint_step,
        allow_config_change=flags.allow_config_change,
        save_checkpoints=flags.enable_checkpoint_saving,
        write_summaries=flags.enable_summary_writer,
    )
    with _target(invocation) as (resolved, overrides, run):
        assert run is not None
        if flags.profile:  # After the first steps, which are slower.
            resolved.job.task_config.train.profiler_capture_step = 3
        if not flags.eval_on_test:
            resolved = resolved._replace(job=dataclasses.replace(resolved.job, eval_inputs=[]))
        if flags.jax_profiler_port:
            jax.profiler.start_server(flags.jax_profiler_port)
        result = api.start(resolved, overrides, run, options)
    return Output({"loss": None, **result.metrics, "step": result.step, "job_log_dir": str(run.path)}, "")


def _weights(invocation: Invocation, job: Job, run: RunDirectory | None, program: Program) -> tuple[Arrays, int, str]:
    """The weights to read, their step, and where they came from: the run, or INIT_FROM if none was named or exists."""
    assert run is not None
    step, abstract = invocation.flags.restore_checkpoint_step, program.abstract_state.weights
    names_run = invocation.flags.job_log_dir or step is not None or checkpoints.saved(run.checkpoints)
    if not names_run and job.task.train.init_from:
        return (
            program.initial_weights(warm_start.first_weights(job.task.train, program.weights)),
            0,
            str(job.task.train.init_from),
        )
    checkpoint, weights = checkpoints.read_newest(run.checkpoints, step, lambda found: found.read("weights", abstract))
    return weights, checkpoint.step, str(checkpoint.folder)


def _eval(invocation: Invocation) -> Output:
    with _target(invocation) as ((_, job), _, run):
        if not job.eval_inputs:
            raise ConfigError(f"{job.name} has no evaluation input. Add one with is_training=False to its datasets().")
        passes = {}
        for config in job.eval_inputs:
            is_text = issubclass(config.cls, TextInput)  # Any other input may be endless, and keeps its own limit.
            source = job.open_input(config.clone().set(eval_loop_num_batches=None) if is_text else config)
            batches = evaluation.one_pass(source)
            if (first := next(batches, None)) is None:
                raise ConfigError(f"The evaluation input {config.name} gave no batch.")
            passes[config.name] = itertools.chain([first], batches)
        runtime.use_compilation_cache()
        program = Program(job.task, job.create_mesh(), first)
        with memory.explained(program):
            weights, step, origin_of_weights = _weights(invocation, job, run, program)
            scores = {name: evaluation.score(program, weights, terminal.counted(x, name)) for name, x in passes.items()}
    loss, tokens = evaluation.pooled_loss(scores.values()), round(sum(score.tokens for score in scores.values()))
    lines = [f"Step {step:,}, from {origin_of_weights}"]
    for name, score in scores.items():
        lines.append(
            f"{name}: loss {score.loss:.4f} nats per token ({score.loss / math.log(2):.4f} bits), over {score.tokens:,.0f} tokens"
        )
        lines += [f"  {metric} {value:.4f}" for metric, value in score.metrics.items() if metric not in _SAME_AS_LOSS]
    sets = {name: {**score.metrics, "loss": score.loss, "tokens": score.tokens} for name, score in scores.items()}
    return Output(
        {"step": step, "loss": loss, "tokens": tokens, "source": origin_of_weights, "sets": sets}, "\n".join(lines)
    )


def _export(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.to:
        raise ConfigError("export needs --to=FOLDER.")
    if (
        flags.job_log_dir and not flags.exp and not invocation.settings
    ):  # The weights alone need none of the user's code.
        folder, step = RunDirectory(flags.job_log_dir).checkpoints, flags.restore_checkpoint_step
        checkpoint, arrays = checkpoints.read_newest(folder, step, checkpoints.Checkpoint.weights_on_host)
        step = checkpoint.step
    else:
        with _target(invocation) as ((_, job), _, run):
            weights, step, _ = _weights(invocation, job, run, Program(job.task, job.create_mesh(), job.sample_batch()))
        arrays = jax.device_get(weights)
    file = Path(flags.to).expanduser() / "model.safetensors"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        contiguous = {path: np.require(array, requirements="C") for path, array in arrays.items()}
        safetensors.numpy.save_file(contiguous, draft := file.with_suffix(".unfinished"), {"step": str(step)})
        draft.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{file} cannot be written ({error}). Choose another folder for --to.") from None
    return Output({"to": flags.to, "step": step}, f"Wrote the {len(arrays)} weights of step {step:,} to {file}")


def _show(invocation: Invocation) -> Output:
    with _target(invocation) as target:
        document = show.describe(target.resolved)
    return Output(document, show.as_text(document))


def _check(invocation: Invocation) -> Output:
    with _target(invocation) as ((_, job), _, _):
        others = [meshes.parse_shape(text, job.axis_names, jax.device_count()) for text in invocation.flags.mesh[1:]]
        runtime.use_compilation_cache()
        verdicts = check.compare_meshes(job, [job.mesh_shape, *others], add_more=not invocation.flags.mesh)
    is_ok = all(verdict.first_difference is None for verdict in verdicts)
    rows = [["Mesh", "Largest gap", "Verdict", "Collectives in a step"]]
    for verdict in verdicts:
        collectives = ", ".join(f"{count} {kind}" for kind, count in verdict.collectives.items()) or "none"
        outcome = "DIFFERS" if verdict.first_difference else "rounding" if verdict.max_difference else "equal"
        rows.append([",".join(map(str, verdict.mesh)), f"{verdict.max_difference:.1e}", outcome, collectives])
    lines = [f"On {','.join(map(str, v.mesh))}, {v.first_difference}." for v in verdicts if v.first_difference]
    document = {"ok": is_ok, "meshes": [{**vars(v), "ok": v.first_difference is None} for v in verdicts]}
    return Output(
        document, "\n".join([show.table(rows), *(lines or ["Every mesh gives the same run."])]), int(not is_ok)
    )


def _list(invocation: Invocation) -> Output:
    classes = sorted(registry.get_all().values(), key=lambda cls: cls.__name__)
    entries = [{"name": cls.__name__, "about": inspect.cleandoc(cls.__doc__ or "").split("\n")[0]} for cls in classes]
    return Output(entries, show.table([[entry["name"], entry["about"]] for entry in entries]))


_SAME_AS_LOSS = ("total_loss", "avg_xent", "log_pplx", "num_predictions")
_COMMANDS = {"train": _train, "eval": _eval, "export": _export, "show": _show, "check": _check, "list": _list}

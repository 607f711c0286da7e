"""Times what surrounds the steps: starting, compiling, and the loop's own work.

python benchmarks/overheads.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 100


def seconds_of(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def first_step_s(folder, *flags):
    start = time.time()
    seconds_of("-m", "rebec", "--exp=TinyLm", f"--job_log_dir={folder}", "--fdl.EVAL_INTERVAL_STEPS=0", *flags)
    return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["time"] - start


def compile_s(layers):
    from rebec.experiments import TinyLm
    from rebec.resolving.overrides import Overrides
    from rebec.resolving.resolve import resolve

    start = time.perf_counter()
    job = resolve(TinyLm(), Overrides({"NUM_LAYERS": str(layers), "USE_REPEATED_LAYER": "True"})).job
    program = job.program(job.sample_batch())
    program.train_step.lower(program.abstract_state, program.abstract_batch).compile()
    return time.perf_counter() - start


def host_seconds(folder):
    """Of one batch, one row of metrics, and the part of one save that holds up the loop, for the default model."""
    import jax

    from rebec.experiments import TransformerLmSpmdAdafactor
    from rebec.resolving.resolve import resolve
    from rebec.runs.directory import RunDirectory
    from rebec.runs.metrics import MetricsLog
    from rebec.trainer.callbacks import Run
    from rebec.trainer.callbacks.tensorboard import TensorBoard
    from rebec.weights.checkpoints import Progress, Saver

    job = resolve(TransformerLmSpmdAdafactor()).job
    source, log = job.open_input(job.train_input), MetricsLog(Path(folder), 0)
    program = job.program(source.get_next())
    state, saver = jax.block_until_ready(program.initial_state()), Saver(Path(folder, "checkpoints"))
    step = program.train_step.lower(program.abstract_state, program.abstract_batch).compile()

    run, events = Run(program, RunDirectory(folder), 0, {}, False, False, False), TensorBoard()
    events.on_start(run)

    def write_row(index):
        row = {"step": index, **{name: float(value) for name, value in metrics.items()}}
        log.write(row)
        events.on_metrics(run, row)

    def timed(action, times):
        start = time.perf_counter()
        results = [action(index) for index in range(times)]
        return (time.perf_counter() - start) / times, results[-1]

    input_s, batch = timed(lambda _: program.model.put(source.get_next()), STEPS)
    state, _ = jax.block_until_ready(step(state, batch))
    step_s, (state, metrics) = timed(lambda _: jax.block_until_ready(step(state, batch)), 1)
    log_s, _ = timed(write_row, STEPS)
    save_s, _ = timed(lambda _: saver.save(state, Progress(2)), 1)
    saver.close()
    train = job.task.train
    return step_s, input_s, log_s / train.summary_interval_steps, save_s / train.save_interval_steps


if __name__ == "__main__":
    bare, help_s, list_s = (
        min(seconds_of(*arguments) for _ in range(3))
        for arguments in (["-c", "import flax.linen, optax"], ["-m", "rebec", "--help"], ["-m", "rebec", "list"])
    )
    print(f"--help: {help_s:.2f} s. list: {list_s:.2f} s, {list_s / bare:.2f}x importing Flax and Optax alone")
    with tempfile.TemporaryDirectory() as scratch:
        _, few, many = map(compile_s, (2, 4, 48))  # The first pays for imports.
        print(f"Compiling 48 repeated layers: {many:.1f} s, {many / few:.2f}x the time for 4")
        os.environ["XDG_CACHE_HOME"] = scratch
        cold, warm = (first_step_s(f"{scratch}/run", f"--fdl.NUM_TRAIN_STEPS={steps}") for steps in (1, 2))
        print(f"TinyLm's first step after a restart: {warm:.1f} s, {warm / cold:.2f}x that from a cold cache")
        step_s, *others = host_seconds(f"{scratch}/large")
        shares = ", ".join(
            f"{name} {s / step_s:.3%}" for name, s in zip(("input", "logging", "saving"), others, strict=True)
        )
        print(f"Beside the default model's step of {step_s:.2f} s, at the default intervals: {shares}")

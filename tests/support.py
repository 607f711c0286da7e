"""Helpers for the tests."""

import contextlib
import io
import json
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import traverse_util

import rebec
from rebec import cli, experiments
from rebec.core import mesh as meshes
from rebec.core import terminal
from rebec.core.stored_arrays import StoredArray
from rebec.experiments import init_from
from rebec.layers.stacks import innermost_stack
from rebec.weights import warm_start

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "pax_reference"

SMALL = {"NUM_LAYERS": 1, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "DIMS_PER_HEAD": 4, "BATCH_SIZE": 8, "MAX_SEQ_LEN": 16}
SMALL |= {"NUM_TRAIN_STEPS": 6, "WARMUP_STEPS": 2, "SUMMARY_INTERVAL_STEPS": 1, "ICI_MESH_SHAPE": [1, 1, 1]}


def experiment(base=experiments.TinyLm, **knobs):
    return type(base.__name__, (base,), knobs)()


def small(data, **knobs):
    """A language model that compiles in a moment."""
    return experiment(**SMALL | {"TRAIN_DATA": str(data)} | knobs)


def small_flags(data, **knobs):
    return [
        "--exp=TinyLm",
        *(f"--fdl.{name}={value}" for name, value in (SMALL | {"TRAIN_DATA": data} | knobs).items()),
    ]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@contextlib.contextmanager
def captured_log():
    stream = io.StringIO()
    terminal.show_log()
    logging.getLogger("rebec").addHandler(handler := logging.StreamHandler(stream))
    try:
        yield stream
    finally:
        logging.getLogger("rebec").removeHandler(handler)


def command(*arguments):
    """Runs the command line in this process."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        captured_log() as err,
        contextlib.redirect_stderr(io.StringIO()) as raw,
    ):
        status = cli.main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue() or raw.getvalue())


def start_process(*arguments, **options):
    line = [sys.executable, ROOT / "main.py", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def process(*arguments, **options):
    """Runs the command line as a user does."""
    with start_process(*arguments, **options) as running:
        out, err = running.communicate(timeout=600)
    return Outcome(running.returncode, out, err)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, *needed, seconds=300):
    """Waits until the condition holds, while the needed processes live."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError, ValueError):  # As for a file that is not yet written.
            if condition():
                return
        assert time.monotonic() < deadline, "The wait timed out."
        assert not (dead := [each for each in needed if each.poll() is not None]), (dead[0].args, dead[0].communicate())
        time.sleep(0.2)


@contextlib.contextmanager
def servers(*commands):
    with open("servers.log", "a") as log:
        running = [subprocess.Popen(line, stdout=log, stderr=log) for line in commands]
    try:
        yield running
    finally:
        for each in running:
            each.kill()
            each.wait()


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def flat(tree):
    return traverse_util.flatten_dict(tree, sep="/")


def nested(arrays):
    return traverse_util.unflatten_dict(arrays, sep="/")


def assert_close(actual, expected, atol):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=atol, rtol=0, err_msg=name)


def restack(stored, weights):
    """The stored arrays as these weights are stacked."""
    matched = warm_start.matched_slices({path: StoredArray.of(x) for path, x in stored.items()}, weights, skip=())
    return {path: np.reshape(list(map(np.asarray, slices)), weights[path].shape) for path, slices in matched.items()}


def weights_in(source):
    """The weights that a value of INIT_FROM names."""
    return {path: np.asarray(array) for path, array in init_from.read(source).items()}


def apply_edits(task, edits):
    for path, value in edits.items():
        *parents, field = path.split(".")
        node = task
        for parent in parents:
            node = getattr(node, parent)
        setattr(node, field, value)
    if any(path.endswith("num_experts") for path in edits):
        experiments.maybe_setup_moe_params(innermost_stack(task.model.lm_tpl.stacked_transformer_tpl))
    return task


def task_config(case):
    """The config of a case that was recorded from Pax."""
    return apply_edits(
        experiment(getattr(experiments, case["experiment"]), **case["knobs"]).task(), case.get("edits", {})
    )


class Case:
    def __init__(self, name):
        self.folder = REFERENCE / name
        self.description = json.loads((self.folder / "case.json").read_text())
        self.arrays = dict(np.load(self.folder / "arrays.npz"))

    def under(self, prefix):
        return {key.removeprefix(f"{prefix}/"): x for key, x in self.arrays.items() if key.startswith(f"{prefix}/")}

    def batch(self, prefix="batch"):
        batch = rebec.NestedMap(self.under(prefix))
        if self.description.get("loss") == "avg_xent":  # Pax's MLP scores against its inputs.
            batch.labels = batch.ids
        return batch

    def task(self):
        return rebec.instantiate(task_config(self.description))


def cases(group):
    return [f"{group}/{name}" for name in sorted(os.listdir(REFERENCE / group))]


def mesh(*shape, names=("replica", "data", "mdl")):
    return meshes.create(shape, names)


def one_weight(steps=None, run="run"):
    """The flags of a run whose every start is quick."""
    length = [] if steps is None else [f"--fdl.NUM_TRAIN_STEPS={steps}"]
    return [f"--exp={ROOT}/tests/end_to_end/one_weight.py:OneWeight", f"--job_log_dir={run}", *length]


def steps_saved(run="run"):
    return sorted(int(path.name.split("_")[1]) for path in Path(run).glob("checkpoints/*"))

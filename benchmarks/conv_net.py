"""Trains a small conv net through FlaxExperiment, and with a hand-written jitted loop, in turn in one process.

python benchmarks/conv_net.py [--batch_size=32] [--rounds=5]
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from measuring import ratio

import rebec

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from digits import Net, digits

FIRST_TIMED, STEPS = 100, 600
DATA = {name: np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)) for name, array in digits().items()}
MARKS = []  # The wall and CPU times at the first timed step and at the last step.


def mark(step):
    if step in (FIRST_TIMED, STEPS):
        MARKS.append(np.array([time.perf_counter(), time.process_time()]))


def speeds():
    """Returns the steps per second of wall time, and per second of CPU time, since the previous call."""
    last, first = MARKS.pop(), MARKS.pop()
    return (STEPS - FIRST_TIMED) / (last - first)


class Clock(rebec.Callback):
    def on_metrics(self, run, row):
        mark(run.step)


def with_rebec(batch_size):
    experiment = rebec.experiments.FlaxExperiment(
        MODEL=rebec.Config(Net),
        TRAIN_DATA=rebec.Config(rebec.ArrayInput, arrays=DATA),
        BATCH_SIZE=batch_size,
        NUM_TRAIN_STEPS=STEPS,
        WEIGHT_DECAY=1e-4,
        EVAL_INTERVAL_STEPS=0,
        CALLBACKS=[rebec.Config(Clock)],
    )
    with tempfile.TemporaryDirectory() as folder:
        rebec.train(experiment, folder)
    return speeds()


def by_hand(batch_size):
    net = Net()
    optimizer = optax.adamw(optax.warmup_exponential_decay_schedule(0, 1e-3, 60, STEPS - 60, 0.1), weight_decay=1e-4)

    @jax.jit(donate_argnums=0)
    def train_step(state, step, inputs, labels):
        params, statistics, optimizer_state = state
        rngs = {"dropout": jax.random.fold_in(jax.random.key(0), step)}

        def loss_of(params):
            variables = {"params": params, "batch_stats": statistics}
            logits, updated = net.apply(variables, inputs, train=True, rngs=rngs, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated["batch_stats"]

        (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), statistics, optimizer_state), loss

    variables = jax.jit(net.init, static_argnums=2)(jax.random.key(0), DATA["inputs"][:1], False)
    state = variables["params"], variables["batch_stats"], optimizer.init(variables["params"])
    random = np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        rows = random.integers(len(DATA["labels"]), size=batch_size)
        state, loss = train_step(state, step, DATA["inputs"][rows], DATA["labels"][rows])
        if step % 100 == 0:
            float(loss)
            mark(step)
    return speeds()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    ratios = []
    for _ in range(args.rounds):
        ours, theirs = with_rebec(args.batch_size), by_hand(args.batch_size)
        print(f"FlaxExperiment {ours[0]:,.0f} steps/s, by hand {theirs[0]:,.0f}")
        ratios.append(ours / theirs)
    wall, cpu = zip(*ratios, strict=True)
    print(f"Steps per second: {ratio(wall)}. Steps per CPU second: {ratio(cpu)}.")

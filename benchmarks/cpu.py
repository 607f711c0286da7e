"""Times Rebec's real loop on the CPU, from a cold cache, beside the step's matrix products alone.

python benchmarks/cpu.py TEXT_FILE
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

LAYERS, DIMS, HIDDEN, HEAD_DIMS, VOCAB, BATCH, LENGTH = 4, 256, 1024, 64, 8192, 8, 256
# Pax 1.4.0 at its best on two cloud cores. It cannot be installed beside today's JAX, so it is not run here.
PAX_STEP_S, PAX_FIRST_STEP_S = 1.8, 85


def train(text_file, scratch):
    """Seconds from starting the process to the first step's end, and seconds per step."""
    knobs = {"NUM_LAYERS": LAYERS, "MODEL_DIMS": DIMS, "HIDDEN_DIMS": HIDDEN, "DIMS_PER_HEAD": HEAD_DIMS}
    knobs |= {"VOCAB_SIZE": VOCAB, "BATCH_SIZE": BATCH, "MAX_SEQ_LEN": LENGTH, "FPROP_DTYPE": "float32"}
    knobs |= {"NUM_TRAIN_STEPS": 35, "SUMMARY_INTERVAL_STEPS": 5, "EVAL_INTERVAL_STEPS": 0, "TRAIN_DATA": text_file}
    command = [sys.executable, "-m", "rebec", "--exp=TransformerLmSpmdAdafactor", f"--job_log_dir={scratch}/run"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled"}
    flags = [f"--cache_dir={scratch}", *(f"--fdl.{name}={value}" for name, value in knobs.items())]
    start = time.time()
    subprocess.run([*command, *flags], env=environment, check=True)
    rows = [json.loads(line) for line in Path(scratch, "run", "metrics.jsonl").read_text().splitlines()]
    return rows[0]["time"] - start, BATCH * LENGTH / statistics.median(row["tokens_per_s"] for row in rows[1:])


def product_seconds(*shapes):
    """A product and the two of its backward pass, each at its best of seven."""
    a, b = (jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32)) for shape in shapes)
    c, total = a @ b, 0.0
    for left, right in [(a, b), (c, b.mT), (a.mT, c)]:
        seconds = []
        for _ in range(8):
            start = time.perf_counter()
            (left @ right).block_until_ready()
            seconds.append(time.perf_counter() - start)
        total += min(seconds[1:])
    return total


def products_alone():
    def dense(inputs, outputs):
        return product_seconds((BATCH * LENGTH, inputs), (inputs, outputs))

    heads = BATCH * DIMS // HEAD_DIMS
    attention = 2 * product_seconds((heads, LENGTH, HEAD_DIMS), (heads, HEAD_DIMS, LENGTH))
    return LAYERS * (4 * dense(DIMS, DIMS) + 2 * dense(DIMS, HIDDEN) + attention) + dense(DIMS, VOCAB)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        first_step_s, step_s = train(sys.argv[1], scratch)
    floor_s = products_alone()
    print(f"jax {jax.__version__}, {os.cpu_count()} cores")
    print(f"A step: {step_s:.3f} s, {step_s / floor_s:.2f}x its matrix products alone ({floor_s:.3f} s)")
    print(f"Against Pax's recorded {PAX_STEP_S} s: {PAX_STEP_S / step_s:.2f}x its steps per second")
    print(f"First step: {first_step_s:.1f} s, {PAX_FIRST_STEP_S / first_step_s:.1f}x sooner than {PAX_FIRST_STEP_S} s")

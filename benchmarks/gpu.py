"""Times Rebec's real loop beside tuned PyTorch on one GPU, each in its own process, and prints ratios.

python benchmarks/gpu.py              # every row
python benchmarks/gpu.py 8x2048 gpt2  # some of them
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import rebec
from rebec import experiments, layers

HERE = Path(__file__).parent
MEAN_DOCUMENT = 1024


class Adafactor(experiments.TransformerLmSpmdAdafactor):
    BATCH_SIZE = 8
    MAX_SEQ_LEN = 2048
    NUM_TRAIN_STEPS = 40
    SUMMARY_INTERVAL_STEPS = 10
    EVAL_INTERVAL_STEPS = 0
    ICI_MESH_SHAPE = [1, 1, 1]


class Adam(Adafactor):
    def task(self):
        task = super().task()
        experiments.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        return task


class LongRows(Adam):
    BATCH_SIZE = 2
    MAX_SEQ_LEN = 8192


class Deterministic(Adam):
    def task(self):
        task = super().task()
        task.train.deterministic = True
        return task


class Gpt2Shapes(Adam):
    NUM_LAYERS = 12
    MODEL_DIMS = 768
    HIDDEN_DIMS = 3072
    DIMS_PER_HEAD = 64
    VOCAB_SIZE = 50304
    BATCH_SIZE = 32
    MAX_SEQ_LEN = 1024
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = 1024
    ACTIVATION_CLS = layers.GELU
    ATTEN_LOGIT_CAP = None
    SOFTMAX_CAP_LOGITS = None
    PACKED_INPUT = False  # Whole rows, as in the peer.

    def task(self):
        task = super().task()
        lm = task.model.lm_tpl
        lm.softmax_tpl.feed_forward_tpl.has_bias = False
        attention = lm.stacked_transformer_tpl.transformer_layer_params_tpl.tr_atten_tpl
        attention.set(use_bias=True, internal_enable_per_dim_scale=False)
        return task


def ours(experiment):
    return [__file__, f"--measure={experiment.__name__}"]


# For each row: our command, and the peer's.
ROWS = {
    "8x2048": (ours(Adam), [HERE / "torch_lm.py"]),
    "adafactor": (ours(Adafactor), ours(Adam)),
    "2x8192": (ours(LongRows), [HERE / "torch_lm.py", "--batch=2", "--length=8192"]),
    "gpt2": (ours(Gpt2Shapes), [HERE / "torch_gpt2.py"]),
    "deterministic": (ours(Deterministic), ours(Adam)),
}


def write_documents(folder):
    """Random text, in documents whose lengths have the distribution of the peer's segments."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for index, length in enumerate(random.geometric(1 / MEAN_DOCUMENT, 1500)):
        (folder / f"{index}.txt").write_bytes(random.integers(32, 127, length, np.uint8).tobytes())


def measure(name, kernel):
    with tempfile.TemporaryDirectory() as scratch:
        write_documents(Path(scratch, "text"))
        experiment = globals()[name]()
        experiment.TRAIN_DATA, experiment.ATTENTION_KERNEL = f"{scratch}/text", kernel
        rebec.train(experiment, f"{scratch}/run")
        rows = [json.loads(line) for line in Path(scratch, "run", "metrics.jsonl").read_text().splitlines()][2:]
    figures = {key: statistics.median(row[key] or 0 for row in rows) for key in ("tokens_per_s", "mfu")}
    device = jax.devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use", float("nan")) / 2**30
    print(json.dumps({"device": device.device_kind, **figures, "peak_gib": peak}))


def main(names, kernel):
    results = {}
    for name in names or ROWS:
        for command in map(tuple, ROWS[name]):
            if command not in results:
                line = [sys.executable, *command, *[f"--kernel={kernel}"] * (command[0] == __file__)]
                output = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
                results[command] = json.loads(output.splitlines()[-1])
        mine, peer = (results[tuple(command)] for command in ROWS[name])
        print(
            f"{name} on {mine['device']}: {mine['tokens_per_s'] / peer['tokens_per_s']:.3f}x the tokens/s of "
            f"{peer.get('peer', 'Rebec with Adam')} ({mine['tokens_per_s']:,.0f} and {peer['tokens_per_s']:,.0f}), "
            f"{mine['peak_gib'] / peer['peak_gib']:.2f}x its memory ({mine['peak_gib']:.1f} and {peer['peak_gib']:.1f} "
            f"GiB), MFU {mine['mfu']:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--kernel", default="auto", help="ATTENTION_KERNEL")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure, args.kernel)
    else:
        main(args.rows, args.kernel)

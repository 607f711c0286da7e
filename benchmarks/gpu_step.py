"""Times Rebec's real loop, with its data, clipping, optimizer and logging. The last line printed is JSON."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np

import rebec
from rebec import experiments
from rebec.runs.directory import RunDirectory

MEAN_DOCUMENT, STEPS = 1024, 40


class DefaultModel(experiments.TransformerLmSpmdAdafactor):
    SUMMARY_INTERVAL_STEPS = 10
    EVAL_INTERVAL_STEPS = 0
    NUM_TRAIN_STEPS = STEPS
    ICI_MESH_SHAPE = [1, 1, 1]
    IS_DETERMINISTIC = False

    def task(self):
        task = super().task()
        task.train.deterministic = self.IS_DETERMINISTIC
        return task


class Gpt2(DefaultModel, experiments.Gpt2):
    PACKED_INPUT = False  # Whole rows, as in the peer.


def write_documents(file, tokens):
    """Random text, in documents whose lengths have the distribution of the peer's segments."""
    random = np.random.default_rng(0)
    lengths = random.geometric(1 / MEAN_DOCUMENT, 100 + tokens // MEAN_DOCUMENT)
    texts = (random.integers(32, 127, length, np.uint8).tobytes().decode() for length in lengths)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("layers", "dims", "head_dims", "vocab", "batch", "length"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--model", choices=["default", "gpt2"], default="default")
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--deterministic", action="store_true")
    args = parser.parse_args()

    experiment = Gpt2() if args.model == "gpt2" else DefaultModel()
    vars(experiment).update(NUM_LAYERS=args.layers, MODEL_DIMS=args.dims, HIDDEN_DIMS=4 * args.dims)
    vars(experiment).update(NUM_HEADS=args.dims // args.head_dims, DIMS_PER_HEAD=args.head_dims, VOCAB_SIZE=args.vocab)
    vars(experiment).update(BATCH_SIZE=args.batch, MAX_SEQ_LEN=args.length, OPTIMIZER=args.optimizer)
    vars(experiment).update(ATTENTION_KERNEL=args.kernel, IS_DETERMINISTIC=args.deterministic)
    with tempfile.TemporaryDirectory() as scratch:
        experiment.TRAIN_DATA, run = Path(scratch, "text.jsonl"), Path(scratch, "run")
        write_documents(experiment.TRAIN_DATA, STEPS * args.batch * args.length)
        rebec.train(experiment, run)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][2:]
        kernel = next(iter(RunDirectory(run).chosen["attention"].values()), args.kernel)
    figures = {key: statistics.median(row[key] or 0 for row in rows) for key in ("tokens_per_s", "mfu")}
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    name = f"Rebec ({args.optimizer}, {kernel}{', deterministic' if args.deterministic else ''})"
    print(json.dumps({"name": name, **figures, "peak_gib": peak and peak / 2**30}))


if __name__ == "__main__":
    main()

"""Times a multiple-choice task beside lm-eval's `hf` model, in float32. It needs the `eval` and `reference` extras.

python benchmarks/multiple_choice.py [--items=100] [--batch_size=N] [--model=NAME_OR_FOLDER]

The task is made here, in the shape of ARC: a question of about 40 tokens, and four answers of 3 to 12. Both sides write
their prompts, tokenise, and score. Both run on the GPU if JAX finds one.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

import jax
import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import rebec
from rebec.inference import benchmarks

TOOLS = {
    "cut a loaf of bread": "a long knife with a saw edge",
    "find out how warm the water is": "a thermometer",
    "look at the craters of the moon": "a small telescope on a tripod",
    "drive a nail into a board": "a hammer",
    "weigh some flour for a cake": "the scales that stand on the kitchen table",
    "stay dry in the rain": "an umbrella",
    "find north in a thick forest": "a magnetic compass",
    "see the cells of an onion": "a microscope with a glass slide and a lamp",
}
NAMES = ["Ana", "Bilal", "Chen", "Dara", "Emeka", "Freya", "Goran", "Hana"]
SCENES = ["", "It is late in the day. ", "The shops are shut, and nobody else is at home to ask for help. "]


def write_task(folder, count):
    generator = random.Random(0)
    with open(folder / "items.jsonl", "w") as file:
        for number in range(count):
            aims, label = generator.sample(list(TOOLS), 4), generator.randrange(4)
            question = (
                f"{generator.choice(SCENES)}On day {number + 1}, {generator.choice(NAMES)} wants to {aims[label]}."
            )
            print(
                json.dumps({"question": question, "choices": [TOOLS[aim] for aim in aims], "label": label}), file=file
            )
    task = {"task": "tools", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "test"}
    task["dataset_kwargs"] = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")}
    task["doc_to_text"] = "Question: {{question}} Which of these is the best thing to use?\nAnswer:"
    (folder / "tools.yaml").write_text(json.dumps(task | {"doc_to_choice": "choices", "doc_to_target": "label"}))


def timed(function):
    """Returns the function's result, and its seconds on the clock and on the CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = function()
    return result, np.array([time.perf_counter(), time.process_time()]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--batch_size", type=int, help="The peer's. The default is 16 on a CPU, and 128 on a GPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    batch_size = arguments.batch_size or (128 if device == "cuda" else 16)
    jax.config.update("jax_default_matmul_precision", "highest")  # As PyTorch does, for float32.

    with tempfile.TemporaryDirectory() as scratch:
        write_task(Path(scratch), arguments.items)
        model = rebec.load_model(f"hf:{arguments.model}", FPROP_DTYPE="float32")
        first, second = (benchmarks.Suite("tools", scratch) for _ in range(2))
        _, (first_call, _) = timed(lambda: first.run(model))
        results, ours = timed(lambda: second.run(model))

        peer = HFLM(arguments.model, dtype="float32", device=device, batch_size=batch_size)
        tasks = TaskManager(include_path=scratch, include_defaults=False).load(["tools"])
        lm_eval.evaluate(peer, tasks, limit=2, bootstrap_iters=0)
        expected, theirs = timed(lambda: lm_eval.evaluate(peer, tasks, bootstrap_iters=0))

    items = zip(results["tools"].items, expected["samples"]["tools"], strict=True)
    same = sum(item == {f"{name},none": sample[name] for name in sample["metrics"]} for item, sample in items)
    clock, cpu = theirs / ours
    print(
        f"{clock:.2f}x the speed of lm-eval's hf model in batches of {batch_size} ({cpu:.2f}x by CPU time): "
        f"{ours[0]:.1f} s and {theirs[0]:.1f} s. {same} of {arguments.items} items have the same scores, and acc is "
        f"{results['tools'].metrics['acc']:.3f}. The first call, which may compile, took {first_call:.1f} s."
    )
    if same < arguments.items:
        sys.exit("Some scores differ.")


if __name__ == "__main__":
    main()

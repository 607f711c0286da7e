"""Trains three tiny runs, and keeps them with their token cache for every later version to resume.

python tools/store_release.py
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import tokenizers

import rebec
from rebec import cli

STORED_STEPS, LAST_STEP = 3, 6
EXPERIMENTS = """from rebec import experiments


class Small:
    NUM_LAYERS = 2
    MODEL_DIMS = 8
    HIDDEN_DIMS = 16
    VOCAB_SIZE = 288
    BATCH_SIZE = 4
    MAX_SEQ_LEN = 32
    DROPOUT_PROB = 0.1
    WARMUP_STEPS = 1
    LEARNING_RATE = 0.02
    SUMMARY_INTERVAL_STEPS = 1
    EVAL_INTERVAL_STEPS = 0
    TRAIN_DATA = "sums.txt"


class Adafactor(Small, experiments.TinyLm):
    DIMS_PER_HEAD = 4
    USE_REPEATED_LAYER = True


class Masked(Small, experiments.TinyBert):
    NUM_LAYERS = 1
    NUM_HEADS = 2
    OPTIMIZER = "adam"


class Examples(Small, experiments.Llama):
    NUM_LAYERS = 1
    NUM_HEADS = 2
    FPROP_DTYPE = "float32"
    OPTIMIZER = "muon"
    TOKENIZER = "tokenizer.json"
    TRAIN_DATA = "sums.jsonl"
"""


def write_inputs() -> None:
    sums = [{"prompt": f"{n} plus {n % 7} is", "completion": f" {n + n % 7}."} for n in range(60)]
    Path("sums.jsonl").write_text("".join(json.dumps(example) + "\n" for example in sums))
    Path("sums.txt").write_text("".join(f"{example['prompt']}{example['completion']}\n" for example in sums))
    words = ["<|endoftext|>", "[UNK]", "plus", "is", ".", *map(str, range(70))]
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(words[:1])
    tokenizer.save("tokenizer.json", pretty=False)
    Path("lab.py").write_text(EXPERIMENTS)


def train(name: str, steps: int) -> list[float]:
    flags = [f"--exp=lab.py:{name}", f"--fdl.NUM_TRAIN_STEPS={steps}", "--cache_dir=cache", "--mesh=1,1,1"]
    if status := cli.main([*flags, "--enable_summary_writer=false"]):
        raise SystemExit(status)
    return [json.loads(line)["loss"] for line in Path("runs", name, "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    stored = Path(__file__).absolute().parent.parent / "tests" / "release" / "stored" / rebec.__version__
    names = ("Adafactor", "Masked", "Examples")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        for name in names:
            train(name, STORED_STEPS)
        # The runs must do without the originals of their code and their tokenizer.
        left_out = {"lab.py", "tokenizer.json", "__pycache__"}
        shutil.copytree(".", stored, ignore=lambda at, found: left_out if at == "." else {"unfinished"})
        losses = {name: train(name, LAST_STEP) for name in names}
    (stored / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Shows how `rebec prepare`, and the wait for a prepared run's first step, grow with the data.

python benchmarks/prepare.py [--megabytes 100 1000] [--formats txt jsonl] [--tokenizer bytes] [--workers N]

It needs three times the largest size free in the temporary folder.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

WORDS_IN_A_DOCUMENT = 500


class Cost(NamedTuple):
    started: float
    wall_s: float
    cpu_s: float
    peak_mb: float


def write_corpus(path, megabytes):
    """Words of this project's manual, drawn at random: the cache would store text that repeats only once."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    words, draw = [word for page in pages for word in page.read_text().split() if word.isalpha()], random.Random(0)
    sentences = [" ".join(draw.choices(words, k=20)) + "." for _ in range(50_000)]
    with open(path, "wb") as file:
        while file.tell() < megabytes * 10**6:
            text = " ".join(draw.choices(sentences, k=WORDS_IN_A_DOCUMENT // 20))
            file.write((json.dumps({"text": text}) if path.suffix == ".jsonl" else text).encode() + b"\n")


def cost_of(*arguments):
    started = time.time()
    with subprocess.Popen([sys.executable, "-m", "rebec", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"rebec {' '.join(arguments)} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(started, time.time() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measure(suffix, megabytes, options):
    """One row of the table."""
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(data := Path(scratch, f"corpus.{suffix}"), megabytes)
        flags = ["--exp=TinyLm", f"--cache_dir={scratch}", f"--fdl.TRAIN_DATA={data}"]
        flags += [f"--fdl.TOKENIZER={options.tokenizer}", f"--fdl.VOCAB_SIZE={options.vocab_size}"]
        prepare = cost_of("prepare", *flags, *[f"--workers={options.workers}"] * bool(options.workers))
        run = cost_of(*flags, f"--job_log_dir={scratch}/run", "--fdl.NUM_TRAIN_STEPS=1", "--fdl.EVAL_INTERVAL_STEPS=0")
        first_step_s = json.loads(Path(scratch, "run", "metrics.jsonl").read_text())["time"] - run.started
    figures = f"{prepare.wall_s:.1f} s", f"{prepare.cpu_s:.1f} s", f"{prepare.peak_mb:.0f} MB"
    return f"{megabytes:g} MB of .{suffix}", *figures, f"{first_step_s:.1f} s", f"{run.cpu_s:.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", choices=["txt", "jsonl"], nargs="+", default=["txt", "jsonl"])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--vocab_size", type=int, default=288)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    measure("txt", 0.01, options)  # Fills the compilation cache.
    rows = [measure("txt", 0.01, options)]  # What starting costs.
    rows += [measure(suffix, megabytes, options) for suffix in options.formats for megabytes in options.megabytes]
    header = "Data", "`prepare`", "Its CPU time", "Its peak memory", "Wait for the first step", "CPU time of that run"
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")

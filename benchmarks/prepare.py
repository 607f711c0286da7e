"""Measures `rebec prepare`.

python benchmarks/prepare.py [--megabytes 100 1000] [--formats txt jsonl] [--tokenizer bytes] [--workers N]
    shows how it, and the wait for a prepared run's first step, grow with the data. It needs three times the largest
    size free in the temporary folder.
python benchmarks/prepare.py --peers [--megabytes 20] [--rounds 3]
    compares it with `datasets.map` and Transformers' tokenizer, on chats and on text, with SmolLM2's tokenizer. It also
    times one chat of 1,000 messages against one of 100. It needs `datasets` and `trl`.
"""

import argparse
import functools
import importlib.resources
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import measuring

WORDS_IN_A_DOCUMENT = 500
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cost(NamedTuple):
    started: float
    wall_s: float
    cpu_s: float
    peak_mb: float


@functools.cache
def sentences():
    """Words of this project's manual, drawn at random: the cache would store text that repeats only once."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    words, draw = [word for page in pages for word in page.read_text().split() if word.isalpha()], random.Random(0)
    return [" ".join(draw.choices(words, k=20)) + "." for _ in range(50_000)]


def write_corpus(path, megabytes):
    draw = random.Random(0)
    with open(path, "wb") as file:
        while file.tell() < megabytes * 10**6:
            text = " ".join(draw.choices(sentences(), k=WORDS_IN_A_DOCUMENT // 20))
            file.write((json.dumps({"text": text}) if path.suffix == ".jsonl" else text).encode() + b"\n")


def conversation(draw, length):
    """Questions of 20 to 40 words, and answers of 20 to 160."""
    turns = [("user", 2), ("assistant", 8)] * (length // 2)
    return [
        {"role": role, "content": " ".join(draw.choices(sentences(), k=draw.randint(1, most)))} for role, most in turns
    ]


def write_chats(path, megabytes):
    draw = random.Random(0)
    with open(path, "w") as file:
        while file.tell() < megabytes * 10**6:
            print(json.dumps({"messages": conversation(draw, draw.choice([2, 4, 6, 8]))}), file=file)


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


def timed(work):
    """Returns the seconds that the work takes on the clock, and in CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def by_rebec(data, workers):
    from rebec.trainer import TextInput

    with tempfile.TemporaryDirectory() as cache:
        source = TextInput(paths=str(data), batch_size=1, seq_len=8192, tokenizer=f"hf:{SMOLLM2}", cache_dir=cache)
        (entry,) = source.dataset.entries
        return timed(lambda: entry.corpus(workers))


def by_datasets(data, tokenizer, template, batched):
    """Chats get their ids and the assistant's mask. In batches, the tokenizer uses every core."""
    import datasets

    def encode(rows):
        if "text" in rows:
            return tokenizer(rows["text"], return_attention_mask=False)
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"return_attention_mask": False}}
        return tokenizer.apply_chat_template(rows["messages"], chat_template=template, **options)

    def work():
        rows = datasets.Dataset.from_json(str(data), cache_dir=cache)
        rows.map(encode, batched=batched, remove_columns=rows.column_names)

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        return timed(work)


def compare_with_peers(options):
    """Both go from a JSONL file to tokens on disk. Imports and the loading of the tokenizer are not timed."""
    import transformers

    from rebec.data import chat, tokenizers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    # This is SmolLM2's template with the tags that Transformers needs for a mask.
    template = (importlib.resources.files("trl") / "chat_templates" / "smollm2_training.jinja").read_text()
    print("| Data | Peer | Rebec's speed against it | The same in CPU time |\n|---|---|---|---|")
    for name, write in (("Chats", write_chats), ("Text", write_corpus)):
        with tempfile.TemporaryDirectory() as scratch:
            rounds = []
            # The first round is small, and only warms both up.
            for megabytes in [0.1, *[options.megabytes[0]] * options.rounds]:
                write(data := Path(scratch, "data.jsonl"), megabytes)
                peers = [by_datasets(data, tokenizer, template, batched) for batched in (False, True)]
                rounds.append([by_rebec(data, options.workers), *peers])
        for column, peer in enumerate(["`map`", "`map(batched=True)`"], 1):
            ratios = (measuring.ratio(times[column][n] / times[0][n] for times in rounds[1:]) for n in (0, 1))
            print(f"| {name} | {peer} | {' | '.join(ratios)} |")

    def cpu_seconds(length):
        ours, messages = tokenizers.load(f"hf:{SMOLLM2}"), conversation(random.Random(0), 100) * (length // 100)
        return min(timed(lambda: list(chat.encode_chats(ours, [[messages, None]])))[1] for _ in range(9))

    short, long = cpu_seconds(100), cpu_seconds(1000)
    print(f"A chat of 1,000 messages takes {long:.3f} s of CPU time, which is {long / short:.1f}x one of 100.")


def show_growth(options):
    measure("txt", 0.01, options)  # Fills the compilation cache.
    rows = [measure("txt", 0.01, options)]  # What starting costs.
    rows += [measure(suffix, megabytes, options) for suffix in options.formats for megabytes in options.megabytes]
    header = "Data", "`prepare`", "Its CPU time", "Its peak memory", "Wait for the first step", "CPU time of that run"
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=float, nargs="+")
    parser.add_argument("--formats", choices=["txt", "jsonl"], nargs="+", default=["txt", "jsonl"])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--vocab_size", type=int, default=288)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    options.megabytes = options.megabytes or ([20] if options.peers else [100, 1000])
    (compare_with_peers if options.peers else show_growth)(options)

"""Fine-tunes DistilBERT on texts of uneven length, with Rebec's defaults and with Transformers, on the CPU.

It needs the `reference` extra. The texts are the paragraphs of TEXT_FILE, and their labels are arbitrary.

python benchmarks/classification.py TEXT_FILE
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import measuring

BATCH_SIZE = 32  # This is Rebec's default.
UNTIMED_STEPS = 2


def write_records(text_file, most_words, count, file):
    paragraphs = [" ".join(text.split()[:most_words]) for text in Path(text_file).read_text().split("\n\n")]
    texts = random.Random(0).sample(sorted(filter(None, set(paragraphs))), count)
    file.write_text("".join(json.dumps({"text": text, "label": n % 2}) + "\n" for n, text in enumerate(texts)))


def transformers_examples_per_s(name, file):
    """Each batch is padded to its longest text. Like Rebec, it has float32, clipping, AdamW and no dropout."""
    import torch
    import transformers

    # In evaluation mode there is no dropout, and gradients are computed all the same.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    records = [json.loads(line) for line in Path(file).read_text().splitlines()]
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    seconds = []
    for first in range(0, len(records), BATCH_SIZE):
        batch = records[first : first + BATCH_SIZE]
        inputs = tokenizer([record["text"] for record in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([record["label"] for record in batch])
        start = time.perf_counter()
        model(inputs.input_ids, attention_mask=inputs.attention_mask, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return BATCH_SIZE * len(seconds[UNTIMED_STEPS:]) / sum(seconds[UNTIMED_STEPS:])


def rebec_examples_per_s(name, file):
    """One epoch of the real command. The file is also the evaluation set, so that nothing is held out."""
    knobs = {"TRAIN_DATA": file, "EVAL_DATA": file, "NUM_EPOCHS": 1, "SUMMARY_INTERVAL_STEPS": 1}
    knobs |= {"EVAL_INTERVAL_STEPS": 0}
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--exp=hf:{name}", f"--job_log_dir={run}", *(f"--fdl.{knob}={x}" for knob, x in knobs.items())]
        _, peak_gib = measuring.run([sys.executable, "-m", "rebec", *flags])
        times = [json.loads(line)["time"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return BATCH_SIZE * len(times[UNTIMED_STEPS:]) / (times[-1] - times[UNTIMED_STEPS - 1]), peak_gib


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--words", type=int, default=80, help="Longer paragraphs are cut to so many words.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        print(transformers_examples_per_s(args.model, args.text_file))
        return
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "records.jsonl")
        write_records(args.text_file, args.words, args.steps * BATCH_SIZE, file)
        for _ in range(args.rounds):
            ours, our_gib = rebec_examples_per_s(args.model, file)
            output, their_gib = measuring.run([sys.executable, __file__, str(file), f"--model={args.model}", "--peer"])
            theirs = float(output)
            print(f"{ours:.1f} examples/s in {our_gib:.2f} GiB, and Transformers {theirs:.1f} in {their_gib:.2f} GiB")
            ratios.append(ours / theirs)
    print("Examples per second, over Transformers':", measuring.ratio(ratios))


if __name__ == "__main__":
    main()

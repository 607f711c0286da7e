"""Trains a small Llama on the CPU on long rows of one document, with sliding windows and without.

python benchmarks/windows.py TEXT_FILE
"""

import argparse
import functools

import measuring

MODEL = {"NUM_LAYERS": 2, "MODEL_DIMS": 256, "HIDDEN_DIMS": 704, "NUM_HEADS": 4, "VOCAB_SIZE": 264}
MODEL |= {"USE_REPEATED_LAYER": True, "FPROP_DTYPE": "float32", "BATCH_SIZE": 1, "NUM_TRAIN_STEPS": 6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    train = functools.partial(measuring.train, "Llama", TRAIN_DATA=args.text_file, MAX_SEQ_LEN=args.length, **MODEL)
    for window in (args.window, [args.window, None]):
        pairs = measuring.compare(args.rounds, functools.partial(train, SLIDING_WINDOW=window), train)
        speed = measuring.ratio(a.tokens_per_s / b.tokens_per_s for a, b in pairs)
        print(f"Speed with SLIDING_WINDOW={window}, over that with none: {speed}")


if __name__ == "__main__":
    main()

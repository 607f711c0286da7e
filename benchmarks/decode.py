"""Times generation beside Transformers, in float32, after compiling. It needs the `reference` extra.

python benchmarks/decode.py [one] [batch] [uneven] [--model=NAME_OR_FOLDER]

Both run on the GPU if JAX finds one. Each workload also checks that the two write the same tokens.
"""

import argparse
import functools
import itertools
import os
import random
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import torch
import transformers
from measuring import ratio

import rebec

THINGS = ["a lighthouse", "a fox", "a baker", "the moon", "an old map", "a violin", "a river", "a robot"]
COUNTRIES = ["France", "Japan", "Egypt", "Peru", "Italy", "Kenya", "Spain", "Canada", "India", "Norway"]
STORIES = ["Write a long story about {}.", "Tell me a long tale in which {} gets lost on a winter night."]
STORIES += ["Describe {} in great detail, for someone who has never seen one.", "Write an essay on {}."]
QUESTIONS = ["What is the capital of {}?", "Which language is spoken in {}? Be brief.", "On which continent is {}?"]
LONG = [text.format(thing) for text in STORIES for thing in THINGS]
SHORT = [text.format(country) for text in QUESTIONS for country in COUNTRIES]
UNEVEN = random.Random(0).sample(LONG + list(itertools.islice(itertools.cycle(SHORT), 168)), 200)
# Each workload's prompts, its most new tokens, and how many times it is timed.
WORKLOADS = {"one": (LONG[:1], 48, 5), "batch": (LONG, 48, 3), "uneven": (UNEVEN, 128, 1)}
PEER_BATCH = 32


def theirs(model, tokenizer, prompts, max_tokens):
    """Returns the new ids of each prompt, without the end token."""
    answers = []
    for start in range(0, len(prompts), PEER_BATCH):
        batch = tokenizer.pad({"input_ids": prompts[start : start + PEER_BATCH]}, padding_side="left")
        batch = batch.convert_to_tensors("pt").to(model.device)
        written = model.generate(**batch, max_new_tokens=max_tokens, do_sample=False)
        for ids in written[:, batch.input_ids.shape[1] :].tolist():
            answers.append(list(itertools.takewhile(lambda token: token != tokenizer.eos_token_id, ids)))
    return answers


def ours(model, prompts, max_tokens):
    return [answer.ids for answer in model.generate(prompts, max_tokens=max_tokens, watch=lambda draft: None)]


def timed(generate):
    start = time.perf_counter()
    answers = generate()
    return sum(map(len, answers)) / (time.perf_counter() - start), answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    jax.config.update("jax_default_matmul_precision", "highest")  # As PyTorch does, for float32.
    our_model = rebec.load_model(f"hf:{arguments.model}", FPROP_DTYPE="float32")
    their_model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token

    for name in arguments.workloads:
        texts, max_tokens, rounds = WORKLOADS[name]
        prompts = [our_model.encode(text, chat=True).ids for text in texts]
        run_ours = functools.partial(ours, our_model, prompts, max_tokens)
        run_theirs = functools.partial(theirs, their_model, tokenizer, prompts, max_tokens)
        start = time.perf_counter()
        run_ours()
        first_call = time.perf_counter() - start
        theirs(their_model, tokenizer, prompts[:PEER_BATCH], 2)
        pairs = [(timed(run_ours), timed(run_theirs)) for _ in range(rounds)]
        (speed, answers), (their_speed, their_answers) = pairs[-1]
        lengths = sorted(map(len, answers))
        print(
            f"{name}: {ratio(mine[0] / peer[0] for mine, peer in pairs)} Transformers' tokens per second, last "
            f"{speed:.1f} and {their_speed:.1f}. {sum(map(list.__eq__, answers, their_answers))} of {len(prompts)} "
            f"answers are the same, of {lengths[0]} to {lengths[-1]} tokens (median {lengths[len(lengths) // 2]}). "
            f"The first call took {first_call:.0f} s.",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Compares open models in Rebec with the same in Transformers. It needs the `reference` extra, and the Hub.

python benchmarks/open_models.py TEXT_FILE [NAME...]    # By default, GPT-2 and SmolLM2.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
import torch
import transformers
from flax import traverse_util

import rebec
from rebec import cli, experiments

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = "The capital of France is"
POSITIONS = 256
NEW_TOKENS = 48
TOLERANCE = 1e-3


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if status := cli.main([*arguments, "--json"]):
            sys.exit(status)
    return json.loads(out.getvalue())


def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def our_logits(task, params, ids):
    def logits(model):
        return model.lm(ids, np.zeros_like(ids)).logits

    return np.asarray(jax.jit(lambda params: task.model.apply({"params": params}, method=logits))(params))


def compare_greedy_text(model, tokenizer, source, chat):
    if chat:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)
    else:
        prompt = tokenizer(PROMPT)
    ids = torch.tensor([prompt["input_ids"]])
    written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
    theirs = tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)
    ours = command("decode", source, f"--prompt={PROMPT}", f"--max_tokens={NEW_TOKENS}", f"--chat={chat}")["text"]
    print(f"  {'chat' if chat else 'text'}: {'identical' if ours == theirs else f'{theirs!r} there, but'} {ours!r}")


def compare_logits(label, logits, reference):
    gaps = np.abs(logits - reference).max(axis=-1)
    over = f"{(gaps > TOLERANCE).sum()} of {gaps.size} positions over {TOLERANCE}"
    scores, expected = (torch.tensor(x).double().log_softmax(-1) for x in (logits, reference))
    print(
        f"  {label}: largest {gaps.max():.1e}, at the median position {np.median(gaps):.1e}, {over}; "
        f"in log-probabilities {(scores - expected).abs().max():.1e}"
    )


def compare(name, text_file, scratch):
    model, tokenizer = load(name)
    ids = np.array([tokenizer(Path(text_file).read_text()[: 8 * POSITIONS])["input_ids"][:POSITIONS]])
    before, source, run = their_logits(model, ids), f"--exp=hf:{name}", f"--job_log_dir={scratch}/run"
    print(f"{name}, whose logits reach {np.abs(before).max():.0f}")
    command("export", source, f"--to={scratch}")
    params = traverse_util.unflatten_dict(safetensors.numpy.load_file(f"{scratch}/model.safetensors"), sep="/")
    task = rebec.instantiate(experiments.open_model(name)().task())
    compare_logits("imported", our_logits(task, params, ids), before)
    chats = [False, True] if tokenizer.chat_template else [False]
    for chat in chats:
        compare_greedy_text(model, tokenizer, source, chat)
    compare_logits("Transformers itself, in float64", their_logits(model.double(), ids), before)

    knobs = [f"TRAIN_DATA={text_file}", "BATCH_SIZE=2", "MAX_SEQ_LEN=64", "EVAL_INTERVAL_STEPS=0", "NUM_TRAIN_STEPS=5"]
    command(source, run, *(f"--fdl.{knob}" for knob in knobs))
    command("export", run, f"--to={scratch}/export", "--format=hf")
    model, tokenizer = load(f"{scratch}/export")
    after = their_logits(model, ids)
    compare_logits("moved by 5 steps", after, before)
    compare_logits("exported", our_logits(*rebec.load(f"{scratch}/run"), ids), after)
    compare_greedy_text(model, tokenizer, run, chats[-1])
    compare_logits("Transformers itself, in float64", their_logits(model.double(), ids), after)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for name in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, sys.argv[1], scratch)

"""Compares open models in Rebec with the same in Transformers. It needs the `reference` extra, and the Hub.

python benchmarks/open_models.py TEXT_FILE [NAME...]    # By default, those in MODELS.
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
from rebec.experiments.encoders import EncoderExperiment

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "answerdotai/ModernBERT-base",
]
PROMPT = "The capital of France is"
POSITIONS = 256
NEW_TOKENS = 48
TOLERANCE = 1e-3
TEXTS = 32  # A classifier gives few logits for each text, so it reads this many paragraphs.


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


def imported(name, scratch):
    command("export", f"--exp=hf:{name}", f"--to={scratch}")
    params = traverse_util.unflatten_dict(safetensors.numpy.load_file(f"{scratch}/model.safetensors"), sep="/")
    return rebec.instantiate(experiments.open_model(name)().task()), params


def fine_tune_and_export(name, data, scratch):
    run = f"--job_log_dir={scratch}/run"
    knobs = [f"TRAIN_DATA={data}", "BATCH_SIZE=2", "MAX_SEQ_LEN=64", "EVAL_INTERVAL_STEPS=0", "NUM_TRAIN_STEPS=5"]
    command(f"--exp=hf:{name}", run, *(f"--fdl.{knob}" for knob in knobs))
    command("export", run, f"--to={scratch}/export", "--format=hf")


def compare_decoder(name, text_file, scratch):
    model, tokenizer = load(name)
    ids = np.array([tokenizer(Path(text_file).read_text()[: 8 * POSITIONS])["input_ids"][:POSITIONS]])
    before, source, run = their_logits(model, ids), f"--exp=hf:{name}", f"--job_log_dir={scratch}/run"
    print(f"{name}, whose logits reach {np.abs(before).max():.0f}")
    compare_logits("imported", our_logits(*imported(name, scratch), ids), before)
    chats = [False, True] if tokenizer.chat_template else [False]
    for chat in chats:
        compare_greedy_text(model, tokenizer, source, chat)
    compare_logits("Transformers itself, in float64", their_logits(model.double(), ids), before)

    fine_tune_and_export(name, text_file, scratch)
    model, tokenizer = load(f"{scratch}/export")
    after = their_logits(model, ids)
    compare_logits("moved by 5 steps", after, before)
    compare_logits("exported", our_logits(*rebec.load(f"{scratch}/run"), ids), after)
    compare_greedy_text(model, tokenizer, run, chats[-1])
    compare_logits("Transformers itself, in float64", their_logits(model.double(), ids), after)


def our_encoder_logits(task, params, inputs, classifies):
    ids, paddings = inputs["input_ids"], 1 - inputs["attention_mask"]

    def logits(model):
        if not classifies:
            return model.lm(ids, paddings, type_ids=inputs.get("token_type_ids")).logits
        labels, weights = np.zeros(len(ids), np.int32), np.ones(len(ids), np.float32)
        batch = rebec.NestedMap(ids=ids, paddings=paddings, labels=labels, weights=weights)
        return model.compute_predictions(batch).logits

    return np.asarray(jax.jit(lambda params: task.model.apply({"params": params}, method=logits))(params))


def compare_encoder_logits(label, source, ours, inputs, classifies):
    """Compares `ours` with the logits of Transformers' model at `source`, in float32 and in float64."""
    auto_class = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForMaskedLM
    model = auto_class.from_pretrained(source, dtype=torch.float32).eval()
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}
    with torch.no_grad():
        single = model(**tensors).logits.numpy()
        double = model.double()(**tensors).logits.numpy()
    agreement = (ours.argmax(-1) == single.argmax(-1)).mean()
    print(f"  {label}: logits reach {np.abs(single).max():.0f}, and {agreement:.1%} of the predictions are the same")
    compare_logits("  against Transformers", ours, single)
    compare_logits("  against Transformers in float64", ours, double)
    compare_logits("  Transformers itself, in float64", double, single)


def compare_encoder(name, text_file, scratch, classifies):
    """A classifier reads padded paragraphs. Any other encoder reads a pair of texts with every seventh token masked."""
    print(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text, data = Path(text_file).read_text(), text_file
    if classifies:
        texts = text.split("\n\n")[:TEXTS]
        inputs = dict(tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="np"))
        inputs.pop("token_type_ids", None)
        data = Path(scratch, "labelled.jsonl")  # The labels are arbitrary, since they only have to move the weights.
        data.write_text("".join(json.dumps({"text": x[:100], "label": n % 2}) + "\n" for n, x in enumerate(texts)))
    else:
        pair = text[: 4 * POSITIONS], text[4 * POSITIONS : 8 * POSITIONS]
        inputs = dict(tokenizer(*pair, truncation=True, max_length=POSITIONS, return_tensors="np"))
        inputs["input_ids"][:, 3::7] = tokenizer.mask_token_id

    before = our_encoder_logits(*imported(name, scratch), inputs, classifies)
    compare_encoder_logits("imported", name, before, inputs, classifies)
    fine_tune_and_export(name, data, scratch)
    after = our_encoder_logits(*rebec.load(f"{scratch}/run"), inputs, classifies)
    compare_logits("moved by 5 steps", after, before)
    compare_encoder_logits("exported", f"{scratch}/export", after, inputs, classifies)


def compare(name, text_file, scratch):
    experiment = experiments.open_model(name)
    classifies = issubclass(experiment, experiments.BertClassifier)
    if classifies or issubclass(experiment, EncoderExperiment):
        compare_encoder(name, text_file, scratch, classifies)
    else:
        compare_decoder(name, text_file, scratch)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for name in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, sys.argv[1], scratch)

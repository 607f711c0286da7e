"""Compares a family of decoders with Transformers, on a tiny random model. Tests that use this are slow."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest

from rebec import NestedMap, load_model
from rebec.data import tokenizers
from rebec.resolving.overrides import Overrides
from rebec.resolving.target import Request, open_target, read_weights
from support import assert_close, command, weights_in

SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 1}
LLAMA_SIZES = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}

# One row is a whole document. The other packs a short one and a long one, and ends in padding.
ROW_LENGTH = 24
DOCUMENTS = [(0, slice(0, 24)), (1, slice(0, 5)), (1, slice(5, 21))]
IDS, LABELS = np.random.default_rng(0).integers(2, 258, (2, 2, ROW_LENGTH), np.int32)


def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def their_config(config):
    return transformers().AutoConfig.for_model(**copy.deepcopy(config))  # Transformers edits nested entries.


def save_random(folder, config, auto_class="AutoModelForCausalLM"):
    """Saves a model with the byte tokenizer. Every weight is drawn, since biases of 0 and scales of 1 hide a mix-up."""
    library = transformers()
    library.set_seed(0)
    model = getattr(library, auto_class).from_config(their_config(config))
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1) / 2, 0.2)
    _save(model, folder)


def _save(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    for name, content in tokenizers.load("bytes").files.items():
        Path(folder, name).write_bytes(content)


def their_model(folder, auto_class="AutoModelForCausalLM"):
    """Only the eager attention applies a cap."""
    load = getattr(transformers(), auto_class).from_pretrained
    model, report = load(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    return model


def their_logits(model, ids):
    import torch

    return model(torch.tensor(ids[None]).long()).logits[0]


def their_packed_logits(model):
    """Transformers reads each document alone."""
    import torch

    return torch.cat([their_logits(model, IDS[document]) for document in DOCUMENTS])


def packed_batch():
    segments, positions = np.zeros((2, *IDS.shape), np.int32)
    for number, document in enumerate(DOCUMENTS, start=1):
        segments[document] = number
        positions[document] = np.arange(len(IDS[document]))
    weights = np.float32(segments > 0)
    batch = NestedMap(ids=IDS, labels=LABELS, weights=weights, paddings=1 - weights)
    batch.update(segment_ids=segments, segment_pos=positions)
    return batch


class Ours(NamedTuple):
    model: object  # A BoundModel.
    weights: dict


def ours(experiment=None, run=None):
    request = Request(experiment, job_log_dir=run, overrides=Overrides(mesh="1,1,1"))
    with open_target(request, "read") as ((_, job), _, folder):
        model = job.bound_model(job.sample_batch())
        return Ours(model, read_weights(request, folder, job, model)[0])


def packed_pass(model):
    """Returns a function from weights to the gradients of the mean cross-entropy, and the documents' logits."""
    batch = packed_batch()

    def loss_and_logits(weights):
        predictions = model.model.apply(model.variables(weights), batch, method="compute_predictions")
        return predictions.avg_xent, predictions.logits[batch.segment_ids > 0]

    return jax.jit(jax.grad(loss_and_logits, has_aux=True))


def knob_flags(**knobs):
    return [f"--fdl.{name}={value}" for name, value in knobs.items()]


def training_flags(experiment, text_file, **knobs):
    knobs = {"TRAIN_DATA": text_file, "MAX_SEQ_LEN": ROW_LENGTH, "NUM_TRAIN_STEPS": 1, "BATCH_SIZE": 2} | knobs
    knobs |= {"LEARNING_RATE": 0.01, "WARMUP_STEPS": 0, "EVAL_INTERVAL_STEPS": 0}
    return [f"--exp={experiment}", *knob_flags(**knobs), "--json"]


def train_and_export(experiment, text_file, **knobs):
    """Trains the run "run" for a step, exports it to "out", and returns the export's config.json."""
    flags = training_flags(experiment, text_file, **knobs)
    assert command(*flags, "--job_log_dir=run", "--mesh=1,1,1").json["step"] == 1
    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out", "--json").json["step"] == 1
    return json.loads(Path("out/config.json").read_text())


def assert_generates_alike(model, theirs):
    """In one batch, each greedy token is Transformers' likeliest after the text before it, and as likely."""
    prompts = [IDS[0, :length].tolist() for length in (1, 6, 15)]
    for prompt, answer in zip(prompts, model.generate(prompts, max_tokens=8), strict=True):
        for index, (token, logprob) in enumerate(zip(answer.ids, answer.logprobs, strict=True)):
            expected = their_logits(theirs, np.array(prompt + answer.ids[:index]))[-1].detach().log_softmax(-1)
            assert token == 1 + expected[1:258].argmax() and logprob == pytest.approx(expected[token].item(), abs=3e-5)


def assert_matches_transformers(config, text_file):
    """Compares logits, gradients and cached decoding, and then the logits after a step of training and an export."""
    import torch

    save_random("model", config)
    theirs = their_model("model")
    model, weights = ours("hf:model")
    run = packed_pass(model)
    gradients, logits = run(weights)
    expected = their_packed_logits(theirs)
    np.testing.assert_allclose(logits, expected.detach(), atol=3e-5)

    assert_generates_alike(load_model("model", mesh=[1, 1, 1]), theirs)

    # Their gradients are saved as a model, so that the import arranges them like our weights.
    labels = np.concatenate([LABELS[document] for document in DOCUMENTS])
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels).long()).backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    _save(theirs, "gradients")
    assert_close(gradients, ours("hf:gradients").weights, atol=3e-5)

    assert train_and_export("hf:model", text_file)["model_type"] == config["model_type"]
    _, trained_logits = run(ours(run="run").weights)
    np.testing.assert_allclose(trained_logits, their_packed_logits(their_model("out")).detach(), atol=3e-5)
    assert np.abs(trained_logits - logits).max() > 0.05


def assert_meshes_and_restarts_change_nothing(config, text_file):
    """Runs `rebec check`, and compares a run that was resumed with one that never stopped."""
    save_random("model", config)
    verdict = command("check", *training_flags("hf:model", text_file), "--mesh=1,2,2", "--mesh=2,1,4").json
    assert verdict["ok"] and len(verdict["meshes"]) == 3

    for run, steps in [("straight", 2), ("resumed", 1), ("resumed", 2)]:
        flags = training_flags("hf:model", text_file, NUM_TRAIN_STEPS=steps)
        assert command(*flags, f"--job_log_dir={run}", "--mesh=1,1,1").json["step"] == steps
    chex.assert_trees_all_equal(weights_in("resumed"), weights_in("straight"))

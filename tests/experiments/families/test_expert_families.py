"""What the families with experts have beyond the other decoders, whose tests they share."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers_side as side
from transformers_side import IDS, LABELS, LLAMA_SIZES

from rebec import ConfigError, NestedMap, experiments
from rebec.experiments.open_models import matching
from rebec.experiments.open_models.importing import OpenModel
from rebec.resolving.resolve import resolve
from support import assert_close, experiment


@pytest.mark.slow
def test_the_balance_loss_and_its_gradient_are_transformers_in_microbatches_too(text_file):
    import torch

    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 3.0}
    side.save_random("model", LLAMA_SIZES | routing | {"model_type": "mixtral"})
    theirs = side.their_model("model")
    is_real = np.arange(side.ROW_LENGTH) < np.array([[24], [7]])
    labels = torch.tensor(np.where(is_real, LABELS, -100)).long()
    ids, mask = torch.tensor(IDS).long(), torch.tensor(is_real).long()
    expected = theirs(ids, attention_mask=mask, labels=labels, shift_labels=labels)
    expected.loss.backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    shutil.copytree("model", "gradients", ignore=shutil.ignore_patterns("model*"))
    theirs.save_pretrained("gradients", save_original_format=False)  # All experts of a layer are in two tensors.

    knobs = {"TRAIN_DATA": text_file, "MAX_SEQ_LEN": side.ROW_LENGTH, "BATCH_SIZE": 2, "GRAD_ACCUM_STEPS": 2}
    batch = NestedMap(ids=IDS, labels=LABELS, weights=np.float32(is_real), paddings=np.float32(~is_real))
    batch.update(segment_ids=np.int32(is_real), segment_pos=np.indices(IDS.shape, np.int32)[1])
    program = resolve(experiment(experiments.open_model("model"), **knobs)).job.on_mesh((1, 1, 1)).program(batch)
    state = program.initial_state()._replace(weights=jax.device_get(side.ours("hf:model").weights))
    grads, _, metrics = jax.jit(program.gradients)(state, batch)
    assert metrics["aux_loss"] == pytest.approx(3 * expected.aux_loss.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert_close(grads, side.ours("hf:gradients").weights, atol=3e-5)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ({"model_type": "olmoe", "num_experts": 8, "num_local_experts": 4}, "differs from num_local_experts"),
        ({"model_type": "olmoe", "num_experts_per_tok": 0}, "num_experts_per_tok=0"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers=1"),
    ],
)
def test_routing_that_rebec_lacks_is_refused_by_name(config, words):
    Path("config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=words):
        OpenModel("hf:.")


def exported_config(name, **knobs):
    model = experiment(getattr(experiments, name), **knobs)
    return matching.match(model.task().model, 16, experiment=type(model)).config


def test_an_export_lists_the_dense_layers_of_the_whole_model():
    knobs = {"NUM_LAYERS": 6, "DENSE_LAYERS": [0, 3], "NUM_EXPERTS": 4, "EXPERT_HIDDEN_DIMS": 64}
    config = exported_config("Qwen3", **knobs, USE_REPEATED_LAYER=True)
    assert (config["model_type"], config["mlp_only_layers"]) == ("qwen3_moe", [0, 3])
    assert (config["intermediate_size"], config["moe_intermediate_size"]) == (2048, 64)


@pytest.mark.parametrize(
    ("name", "knobs", "words"),
    [
        ("Mixtral", {"NORMALIZE_GATES": False}, "NORMALIZE_GATES, at"),
        ("Mixtral", {"DENSE_LAYERS": [0]}, "moe_layers"),
        ("Mixtral", {"USE_FFN_BIAS": True}, "USE_FFN_BIAS, at"),
        ("Olmoe", {"DIMS_PER_HEAD": 128}, "cannot express"),
        ("Gpt2", {"NUM_EXPERTS": 4}, "NUM_EXPERTS, at"),
    ],
)
def test_experts_that_no_family_has_are_not_exported(name, knobs, words):
    with pytest.raises(ConfigError, match=words):
        exported_config(name, **knobs)


def test_paxs_experts_are_not_exported():
    model = experiment(experiments.Llama, NUM_LAYERS=1).task().model
    model.lm_tpl.stacked_transformer_tpl.set(num_experts=4, moe_layers=[0])
    with pytest.raises(ConfigError, match="TransformerFeedForwardMoe, where it needs DroplessMoe"):
        matching.match(model, 16)

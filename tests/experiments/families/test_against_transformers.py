"""Tiny random models that Transformers makes or loads."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers_side as side
from transformers_side import LLAMA_SIZES, SIZES

from rebec.data import tokenizers
from rebec.data.chat import encode_prompt
from rebec.experiments.open_models.importing import OpenModel
from support import command

pytestmark = pytest.mark.slow

LENGTH = "original_max_position_embeddings"
# Of a head's four timescales, the first is kept, the second lies between the limits, and the rest are stretched.
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, LENGTH: 32}
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 16}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 4.0, 9.0]}
LONG_LLAMA = {
    "type": "longrope",
    "short_factor": [1, 1, 2, 2],
    "long_factor": [2, 3, 5, 9],
    "factor": 3,
    LENGTH: 12,
}
BY_LAYER_TYPE = {
    "full_attention": YARN | {"rope_theta": 70.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
WINDOW = {"sliding_window": 4}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3}
GEMMA = WINDOW | {"head_dim": 6, "query_pre_attn_scalar": 11, "num_hidden_layers": 3}

FAMILIES = {
    "llama": {
        "rope_theta": 50.0,
        "rope_scaling": LLAMA_3,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
    },
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 12, "attention_bias": True, "rope_theta": 20.0, "rope_scaling": YARN},
    "mistral": WINDOW,
    "olmo2": {"rope_scaling": YARN | {"truncate": False, "beta_fast": 2, "mscale": 2.0, "mscale_all_dim": 0.5}},
    "olmo3": WINDOW | {"num_hidden_layers": 5, "rope_parameters": BY_LAYER_TYPE},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 30.0},
    # The short document takes LongRoPE's short factors, and decoding crosses from those to the long ones.
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, LENGTH: 12},
    "smollm3": WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2, "num_hidden_layers": 3},
    "mixtral": WINDOW | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 20, "decoder_sparse_step": 2, "num_hidden_layers": 4},
    "olmoe": EXPERTS | {"clip_qkv": 0.7, "attention_bias": True, "norm_topk_prob": True},
}
CONFIGS = {name: LLAMA_SIZES | entries | {"model_type": name} for name, entries in FAMILIES.items()}
CONFIGS["gpt2"] = SIZES | {"model_type": "gpt2", "layer_norm_epsilon": 0.01}


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_gradients_decoding_and_an_export_match(text_file, name):
    side.assert_matches_transformers(CONFIGS[name], text_file)


# Between them, these have every kind of layer that is sharded in its own way.
@pytest.mark.parametrize("name", ["olmo2", "gemma3_text", "qwen3_moe"])
def test_neither_a_mesh_nor_a_restart_changes_a_run(text_file, name):
    side.assert_meshes_and_restarts_change_nothing(CONFIGS[name], text_file)


def knobs_of(config):
    Path("config.json").write_text(json.dumps(config))
    knobs = OpenModel("hf:.").knobs
    implied = {"DIMS_PER_HEAD": knobs["MODEL_DIMS"] // knobs["NUM_HEADS"], "NUM_KV_HEADS": knobs["NUM_HEADS"]}
    return knobs | {knob: knobs.get(knob) or value for knob, value in implied.items()}


@pytest.mark.parametrize("name", CONFIGS)
def test_old_and_missing_entries_mean_what_they_do_to_transformers(name):
    """`CONFIGS` mostly has the spelling of Transformers 4. Transformers 5 writes its own, with all defaults."""
    for config in (CONFIGS[name], {"model_type": name}):
        assert knobs_of(config) == knobs_of(side.their_config(config).to_dict())


def test_an_olmo_3_of_transformers_4_has_one_base_and_scales_only_its_full_layers():
    knobs = knobs_of({"model_type": "olmo3", "rope_theta": 70.0, "rope_scaling": YARN})
    assert (knobs["ROTARY_BASE"], knobs["WINDOW_ROTARY_BASE"], knobs["ROTARY_SCALING"]) == (70, 70, YARN)


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("gemma3", CONFIGS["gemma3_text"] | {"final_logit_softcapping": 2.0}, "siglip_vision_model"),
        ("mistral3", CONFIGS["mistral"], "pixtral"),
        ("llava", CONFIGS["llama"], "clip_vision_model"),
        ("llava_next", CONFIGS["mistral"], "clip_vision_model"),
        ("llava_onevision", CONFIGS["qwen2"], "siglip_vision_model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_text_model_is_read_out_of_a_multimodal_checkpoint(wrapper, text, vision):
    config = {"model_type": wrapper, "text_config": text, "vision_config": VISION | {"model_type": vision}}
    side.save_random("model", config | {"mm_tokens_per_image": 4}, "AutoModelForImageTextToText")
    assert command("export", "--exp=hf:model", "--format=hf", "--to=out").status == 0
    expected = side.their_logits(side.their_model("model", "AutoModelForImageTextToText"), side.IDS[0])
    found = side.their_logits(side.their_model("out"), side.IDS[0])
    np.testing.assert_allclose(found.detach(), expected.detach(), atol=1e-5)


def test_greedy_decoding_gives_the_same_ids():
    side.save_random("model", CONFIGS["gemma3_text"])
    decoded = command("decode", "--exp=hf:model", "--mesh=1,1,1", "--prompt=3 times", "--max_tokens=8", "--json").json
    ids = side.transformers().AutoTokenizer.from_pretrained("model")("3 times", return_tensors="pt").input_ids
    no_text = list(range(tokenizers.load("bytes").vocab_size, SIZES["vocab_size"]))  # Rebec never draws these.
    written = side.their_model("model").generate(ids, max_new_tokens=8, do_sample=False, suppress_tokens=no_text)
    assert decoded["ids"] == written[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("experiment", "knobs", "model_type"),
    [
        (
            "Llama",
            {"ACTIVATION_CLS": "SquaredReLU", "ROTARY_BASE": 30, "NORM_EPSILON": 0.01, "VOCAB_SIZE": 301},
            "llama",
        ),
        ("Llama", {"QK_NORM": True, "SLIDING_WINDOW": [None, 5], "ROTARY_SCALING": YARN, "Z_LOSS": 0.01}, "qwen3"),
        ("Llama", {"ROTARY_SCALING": LONG_LLAMA, "CONTEXT_LEN": 64}, "llama"),
        ("Mistral", {"SLIDING_WINDOW": [5, None]}, "ministral"),
        ("Llama", {"NUM_EXPERTS": 3, "EXPERT_HIDDEN_DIMS": 20}, "mixtral"),
        ("Gpt2", {"ACTIVATION_CLS": "ReLU", "COMBINE_QKV": True, "SEPARATE_EMBEDDING": True}, "gpt2"),
    ],
)
def test_an_export_follows_the_models_settings(text_file, experiment, knobs, model_type):
    knobs = {"NUM_LAYERS": 2, "MODEL_DIMS": 32, "HIDDEN_DIMS": 48, "NUM_HEADS": 4, "VOCAB_SIZE": 258} | knobs
    config = side.train_and_export(experiment, text_file, **knobs, INIT_STDDEV=0.2, FPROP_DTYPE="float32")
    assert config["model_type"] == model_type
    model, weights = side.ours(run="run")
    predictions = model.model.apply(model.variables(weights), side.packed_batch(), method="compute_predictions")
    expected = side.their_logits(side.their_model("out"), side.IDS[0]).detach()
    np.testing.assert_allclose(predictions.logits[0], expected, atol=2e-5)

    ours, theirs = tokenizers.load("bytes"), side.transformers().AutoTokenizer.from_pretrained("out")
    text = " Grüße,\r\n日本 ."
    assert theirs(text).input_ids == ours.prompt(text).tolist() and theirs.decode(ours.encode(text)) == text
    messages = [{"role": "user", "content": text}]
    their_chat = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert their_chat == encode_prompt(ours, messages).tolist()

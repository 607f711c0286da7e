"""Tiny random models that Transformers makes or loads."""

import numpy as np
import pytest
import transformers_side as side
from transformers_side import LLAMA_SIZES, SIZES

from rebec.data import tokenizers
from rebec.data.chat import encode_prompt
from support import command

pytestmark = pytest.mark.slow

LENGTH = "original_max_position_embeddings"
# Of a head's four timescales, the first is kept, the second lies between the limits, and the rest are stretched.
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, LENGTH: 32}
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 16}
LINEAR = {"rope_type": "linear", "factor": 3.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 4.0, 9.0]}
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
    "olmo3": WINDOW | {"num_hidden_layers": 5, "rope_theta": 70.0, "rope_scaling": YARN},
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

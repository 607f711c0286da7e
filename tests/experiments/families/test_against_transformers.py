"""Tiny random models that Transformers makes or loads."""

from pathlib import Path

import numpy as np
import pytest

import rebec
from rebec.data import tokenizers
from rebec.data.chat import encode_prompt
from support import command

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 258, (2, 16))
SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 1}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 48, "num_key_value_heads": 2}
BIASED = {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "tie_word_embeddings": True, "hidden_act": "gelu"}

# Of a head's four timescales, the first is kept, the second lies between the limits, and the rest are stretched.
STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def save_random(transformers, folder, config):
    """Every weight is drawn, since biases of 0 and scales of 1 would hide a mix-up."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1) / 2, 0.2)
    model.save_pretrained(folder, max_shard_size="40KB")
    for name, content in tokenizers.load("bytes").files.items():
        Path(folder, name).write_bytes(content)


def their_logits(transformers, folder):
    import torch

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor(IDS)).logits.detach().numpy()


def our_logits(run, step=None):
    task, params = rebec.load(run, step)
    return task.model.apply({"params": params}, method=lambda model: model.lm(IDS, np.zeros_like(IDS)).logits)


def their_greedy_ids(transformers, folder, prompt, count):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    no_text = list(range(tokenizers.load("bytes").vocab_size, model.config.vocab_size))  # Rebec never draws these.
    written = model.generate(ids, max_new_tokens=count, do_sample=False, suppress_tokens=no_text)
    return written[0, ids.shape[1] :].tolist()


def train(experiment, text_file, **knobs):
    knobs |= {"TRAIN_DATA": text_file, "MAX_SEQ_LEN": 16, "NUM_TRAIN_STEPS": 2, "CHECKPOINT_EVERY_N_STEPS": 1}
    knobs |= {"LEARNING_RATE": 0.01, "WARMUP_STEPS": 1, "EVAL_INTERVAL_STEPS": 0}
    flags = [f"--fdl.{name}={value}" for name, value in knobs.items()]
    assert command(f"--exp={experiment}", "--job_log_dir=run", "--mesh=1,1,1", *flags, "--json").json["step"] == 2
    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out", "--json").json["step"] == 2


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **STRETCH}},
        LLAMA | BIASED,
        SIZES | {"model_type": "gpt2", "layer_norm_epsilon": 0.01},
    ],
    ids=["grouped_llama_3", "tied_llama_with_biases", "gpt2"],
)
def test_import_one_step_and_export_match_at_all_positions(transformers, text_file, config):
    save_random(transformers, "model", config)
    decoded = command("decode", "--exp=hf:model", "--mesh=1,1,1", "--prompt=3 times", "--max_tokens=8", "--json").json
    assert decoded["ids"] == their_greedy_ids(transformers, "model", "3 times", 8)
    train("hf:model", text_file)
    before, after = their_logits(transformers, "model"), their_logits(transformers, "out")
    np.testing.assert_allclose(our_logits("run", step=1), before, atol=2e-5)  # The first step's rate is 0.
    np.testing.assert_allclose(our_logits("run"), after, atol=2e-5)
    assert np.abs(after - before).max() > 0.1


@pytest.mark.parametrize(
    ("experiment", "knobs"),
    [
        ("Llama", {"ACTIVATION_CLS": "SquaredReLU", "ROTARY_BASE": 30, "NORM_EPSILON": 0.01, "VOCAB_SIZE": 301}),
        ("Gpt2", {"ACTIVATION_CLS": "ReLU", "COMBINE_QKV": True, "SEPARATE_EMBEDDING": True, "VOCAB_SIZE": 258}),
    ],
)
def test_an_export_follows_the_models_settings(transformers, text_file, experiment, knobs):
    sizes = {"NUM_LAYERS": 2, "MODEL_DIMS": 32, "HIDDEN_DIMS": 48, "NUM_HEADS": 4}
    train(experiment, text_file, **sizes, **knobs, INIT_STDDEV=0.2, FPROP_DTYPE="float32")
    np.testing.assert_allclose(our_logits("run"), their_logits(transformers, "out"), atol=2e-5)
    ours, theirs = tokenizers.load("bytes"), transformers.AutoTokenizer.from_pretrained("out")
    text = " Grüße,\r\n日本 ."
    assert theirs(text).input_ids == ours.prompt(text).tolist() and theirs.decode(ours.encode(text)) == text
    messages = [{"role": "user", "content": text}]
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat == encode_prompt(ours, messages).tolist()

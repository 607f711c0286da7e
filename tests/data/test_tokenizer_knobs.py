"""EXTRA_TOKENS and CHAT_TEMPLATE, from the first step to the export, and what an export keeps of the original."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from data_files import CHATML, json_lines, word_tokenizer, write
from safetensors.numpy import load_file

import rebec
from rebec import ConfigError, experiments
from rebec.data import chat, tokenizers
from support import command, small_flags, weights_in

MARKERS = ["<|im_start|>", "<|im_end|>"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Bye <tool>"}]
TEMPLATES = {"default": CHATML, "tool_use": "Tools " + CHATML}


def chats():
    return write("chats.jsonl", json_lines([{"messages": CHAT}] * 8))


def test_extra_tokens_take_the_next_ids_and_a_known_one_keeps_its_own():
    name = tokenizers.amended(word_tokenizer("t.json", ["a", "b"]), ["<tool>", "b", "<tool>", "new"])
    tokenizer = tokenizers.load(name)
    assert tokenizer.encode("a<tool> b new").tolist() == [2, 4, 3, 5]
    assert (tokenizer.vocab_size, tokenizer.decode([2, 4])) == (6, "a <tool>")


@pytest.mark.parametrize(("vocab_size", "expected"), [(258, 260), (288, 288)])
def test_the_vocabulary_grows_only_if_it_has_no_room(vocab_size, expected):
    job = rebec.resolve(experiments.TinyLm(VOCAB_SIZE=vocab_size, EXTRA_TOKENS=MARKERS))
    assert job.task.model.lm_tpl.vocab_size == expected


def test_an_extra_mask_token_becomes_the_mask():
    bert = experiments.TinyBert(TOKENIZER=word_tokenizer("t.json", ["a"]), EXTRA_TOKENS=["[MASK]"])
    assert rebec.resolve(bert).task.model.mask_token_id == 3


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"EXTRA_TOKENS": "<tool>"}, "EXTRA_TOKENS"),
        ({"EXTRA_TOKENS": [" "]}, "not blank"),
        ({"CHAT_TEMPLATE": "absent.jinja"}, "must name a file"),
        ({"CHAT_TEMPLATE": CHATML * 9}, "must name a file"),
        ({"CHAT_TEMPLATE": "notes.txt"}, "is no chat template"),
        ({"CHAT_TEMPLATE": "broken.jinja"}, "broken.jinja"),
    ],
)
def test_bad_values_are_refused(knobs, message):
    write("notes.txt", "Use ChatML.")
    write("broken.jinja", "{% for m in messages %}")
    with pytest.raises(ConfigError, match=message):
        tokenizers.load(rebec.resolve(experiments.TinyLm(**knobs)).train_input.tokenizer)


def test_a_template_saved_on_windows_gives_the_same_ids():
    def ids(content):
        name = tokenizers.amended("bytes", MARKERS, write("t.jinja", content))
        return chat.encode_prompt(tokenizers.load(name), CHAT).tolist()

    assert ids("\ufeff" + CHATML.replace("\n", "\r\n") + "\r\n") == ids(CHATML)


@pytest.mark.slow
def test_a_run_keeps_its_template_and_its_tokens():
    template = write("t.jinja", CHATML)
    knobs = {"CHAT_TEMPLATE": template, "EXTRA_TOKENS": MARKERS, "VOCAB_SIZE": 258, "MAX_SEQ_LEN": 40}
    flags = [*small_flags(chats(), **knobs, EVAL_INTERVAL_STEPS=0, FIT_SCHEDULE=False), "--job_log_dir=run", "--json"]
    assert command(*flags).json["step"] == 6
    ask = ["--prompt=Hi", "--chat", "--max_tokens=2", "--json"]
    answer = command("decode", "--job_log_dir=run", *ask).json["ids"]

    write(template, "Changed " + CHATML)
    for refused in (command(*flags, "--fdl.NUM_TRAIN_STEPS=7"), command("decode", *flags[:-1], *ask)):
        assert refused.status and "--allow_config_change" in refused.err
    assert command("decode", "--job_log_dir=run", *ask).json["ids"] == answer
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=7", "--json").json["step"] == 7

    os.remove(template)
    assert command(*flags, "--fdl.NUM_TRAIN_STEPS=8").json["step"] == 8
    os.rename("run", "moved")
    assert command("--job_log_dir=moved", "--fdl.NUM_TRAIN_STEPS=9", "--json").json["step"] == 9
    assert command("export", "--job_log_dir=moved", "--to=out", "--json").json["step"] == 9
    for tokenizer in (rebec.load_tokenizer("moved"), tokenizers.load("out/model.safetensors")):
        assert tokenizer.chat_templates == {"default": CHATML}
        assert tokenizer.encode("".join(MARKERS)).tolist() == [258, 259]


@pytest.mark.slow
def test_a_larger_vocabulary_keeps_the_rows_of_init_from(text_file):
    knobs = {"NUM_TRAIN_STEPS": 1, "EVAL_INTERVAL_STEPS": 0, "LEARNING_RATE": 0, "VOCAB_SIZE": 258}
    command(*small_flags(text_file, **knobs | {"EXTRA_TOKENS": ["<a>"], "SEED": 1}), "--job_log_dir=first")
    knobs |= {"INIT_FROM": "first"}
    for run, change in {"tokens": {"EXTRA_TOKENS": ["<b>", "<c>"]}, "size": {"VOCAB_SIZE": 261}}.items():
        assert command(*small_flags(text_file, **knobs | change), f"--job_log_dir={run}", "--json").json["step"] == 1
        old, new = (weights_in(name)["lm/softmax/logits_ffn/linear/w"] for name in ("first", run))
        assert (old.shape, new.shape) == ((16, 259), (16, 261))
        np.testing.assert_array_equal(new[:, :259], old)

    for run, change in {"inherited": {}, "named": {"TOKENIZER": "bytes"}}.items():
        for steps in (1, 2):
            flags = small_flags(text_file, **knobs | change | {"NUM_TRAIN_STEPS": steps, "FIT_SCHEDULE": False})
            assert command(*flags, f"--job_log_dir={run}", "--json").json["step"] == steps
        assert rebec.load_tokenizer(run).encode("<a>").tolist() == [258]
        np.testing.assert_array_equal(weights_in(run)["lm/softmax/logits_ffn/linear/w"], old)

    # Here <b> would take over the row that was trained for <a>.
    clash = command(*small_flags(text_file, **knobs, TOKENIZER="bytes", EXTRA_TOKENS=["<b>"]), "--job_log_dir=clash")
    assert clash.status and "tokenizer:" in clash.err


@pytest.fixture
def transformers():
    """Transformers, after it has saved an untied Llama of seven tokens in the folder `model`."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=7, bos_token_id=0, eos_token_id=[0, 2], pad_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    os.remove("model/generation_config.json")
    file = word_tokenizer("t.json", ["Hi", "Bye"], special=["<|endoftext|>", "<pad>", "<|im_end|>", "<|im_start|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|endoftext|>", pad_token="<pad>")
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained("model")
    return transformers


@pytest.mark.slow
def test_an_export_keeps_what_transformers_read_from_the_original(transformers):
    assert command("export", "--exp=hf:model", "--format=hf", "--to=out", "--json").json["step"] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (0, [0, 2], 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.chat_template, tokenizer.pad_token_id) == (TEMPLATES, 1)


@pytest.mark.slow
def test_an_open_model_gains_tokens_and_a_template_and_exports_them(transformers):
    template = "<start>" + CHATML
    knobs = {"EXTRA_TOKENS": ["<tool>", "<start>"], "CHAT_TEMPLATE": write("t.jinja", template), "TRAIN_DATA": chats()}
    knobs |= {"MAX_SEQ_LEN": 16, "NUM_TRAIN_STEPS": 1, "LEARNING_RATE": 0, "EVAL_INTERVAL_STEPS": 0}
    flags = [f"--fdl.{name}={value}" for name, value in knobs.items()]
    assert command("--exp=hf:model", "--job_log_dir=run", "--mesh=1,1,1", *flags, "--json").json["step"] == 1
    os.remove("t.jinja")
    os.rename("model", "original")
    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out", "--json").json["step"] == 1

    old, new = load_file("original/model.safetensors"), load_file("out/model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        np.testing.assert_array_equal(new[name][:7], old[name])
        np.testing.assert_allclose(new[name][7:], [old[name].mean(axis=0)] * 2, atol=1e-7)
    config = json.loads(Path("out/config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"], config["pad_token_id"]) == (9, [0, 2], 1)
    ids = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(CHAT)["input_ids"]
    assert ids == [8, 3, 4, 5, 2, 3, 4, 6, 7, 2]
    assert ids == chat.encode_prompt(rebec.load_tokenizer("run"), CHAT, add_generation_prompt=False).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--exp=hf:bert"], ["--exp=BertClassifier", "--fdl.INIT_FROM=hf:bert"]])
def test_an_open_encoder_gains_tokens(transformers, flags):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    original = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=6, **sizes))
    original.save_pretrained("bert")
    write("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\n")
    labels = [{"label": n % 2} if "--exp=BertClassifier" in flags else {} for n in range(40)]
    write("a.jsonl", json_lines({"text": f"the zebra {n}", **label} for n, label in enumerate(labels)))
    knobs = {"EXTRA_TOKENS": ["Zebra"], "TRAIN_DATA": "a.jsonl", "MAX_SEQ_LEN": 8, "BATCH_SIZE": 2}
    knobs |= {"NUM_TRAIN_STEPS": 1, "LEARNING_RATE": 0, "EVAL_INTERVAL_STEPS": 0}
    flags = [*flags, *(f"--fdl.{name}={value}" for name, value in knobs.items())]
    assert command(*flags, "--job_log_dir=run", "--mesh=1,1,1", "--json").json["step"] == 1
    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out", "--json").json["step"] == 1

    assert transformers.AutoTokenizer.from_pretrained("out")("the ZEBRA").input_ids == [2, 5, 6, 3]
    rows = transformers.AutoModel.from_pretrained("out").get_input_embeddings().weight.detach()
    assert len(rows) == 7
    np.testing.assert_array_equal(rows[:6], original.get_input_embeddings().weight.detach())

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
from data_files import CHATML, json_lines, segments, sentencepiece_model, text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from rebec.data import chat, cutting, tokenizers

TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(50))
WORDS = ["user", "assistant", "system", "Hi", "Hello", "there", "Bye"]
TURNS = [("system", "Hi"), ("user", "Hello"), ("assistant", " Hello there "), ("user", "Bye"), ("assistant", "Bye")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]


def chat_tokenizer(template=CHATML):
    settings = {"eos_token": {"content": "<|im_end|>"}, "chat_template": [{"name": "default", "template": template}]}
    write("chat/tokenizer_config.json", json.dumps(settings))
    word_tokenizer("chat/tokenizer.json", WORDS, special=["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return "chat"


def test_bytes_come_back_and_id_0_is_never_text():
    tokenizer, text = tokenizers.load("bytes"), "\0é語 <|endoftext|>"
    assert tokenizer.decode(ids := tokenizer.encode(text)) == text and ids.min() == 2 and tokenizer.vocab_size == 258


def test_sentencepiece_gives_the_library_s_ids():
    library = sentencepiece.SentencePieceProcessor(model_file=(file := sentencepiece_model("my.model", TEXT)))
    assert tokens_of(write("a.txt", TEXT), tokenizer=file) == [*library.encode(TEXT), library.eos_id()]
    assert tokenizers.load(file).prompt("1 times").tolist() == library.encode("1 times", add_bos=True)


@pytest.mark.parametrize("options", [{"model_type": "unigram"}, {"byte_fallback": True, "user_defined_symbols": "<x>"}])
def test_a_sentencepiece_model_keeps_its_ids_in_an_export(options):
    options |= {"vocab_size": 330, "hard_vocab_limit": False}
    file = sentencepiece_model("my.model", TEXT, **options)
    for name, content in tokenizers.load(file).files_for_export("llama").items():
        write(f"out/{name}", content)
    text = TEXT + "  日本<x>語 "
    expected = sentencepiece.SentencePieceProcessor(model_file=file).encode(text, add_bos=True)
    assert tokenizers.load("out/tokenizer.json").prompt(text).tolist() == expected
    file = sentencepiece_model("suffix.model", TEXT, **options, treat_whitespace_as_suffix=True)
    with pytest.raises(ConfigError, match="would give other ids"):
        tokenizers.load(file).files_for_export("llama")


@pytest.mark.parametrize("text", [TEXT * 160, "".join(TEXT.split()) * 260], ids=["words", "no_spaces"])
def test_a_long_document_gives_the_ids_of_the_whole(text):
    file = sentencepiece_model("my.model", text[:2000], remove_extra_whitespaces=False)
    expected = sentencepiece.SentencePieceProcessor(model_file=file).encode(text, add_eos=True)
    assert len(text) > 2 * cutting.PART_CHARS
    assert tokens_of(write("a.txt", text), tokenizer=file) == expected
    assert tokens_of(write("a.jsonl", json_lines([{"text": text}])), tokenizer=file) == expected


def test_bpe_dropout_is_switched_off():
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]], "dropout": 0.5}
    file = word_tokenizer("t.json", [], special=[], model=model)
    assert tokenizers.load(file).encode("ab " * 50).tolist() == [2] * 50


def test_padding_and_truncation_that_were_saved_with_a_tokenizer_are_not_applied():
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]"}
    file = word_tokenizer("t.json", ["a"], truncation=truncation, padding=padding)
    assert tokenizers.load(file).encode("a a a").tolist() == [2, 2, 2]


def test_the_end_token_comes_from_the_settings_then_the_model_then_its_name_or_is_added():
    assert tokenizers.load(word_tokenizer("bare.json", ["a"], special=[])).end_id == 2
    file = word_tokenizer("t/tokenizer.json", [], special=["<a>", "<b>", "</s>"])
    assert tokenizers.load(file).end_id == 2
    write("t/config.json", json.dumps({"eos_token_id": 1}))
    assert tokenizers.load(file).end_id == 1
    write("t/tokenizer_config.json", json.dumps({"eos_token": "<a>"}))
    assert tokenizers.load(file).end_id == tokenizers.load("t").end_id == tokenizers.load("hf:t").end_id == 0
    write("t/generation_config.json", json.dumps({"eos_token_id": ["2", "0"]}))
    assert repr(chat.stop_ids(tokenizers.load(file), in_chat=False)) == "[0, 2]"


@pytest.mark.parametrize("make", [lambda: "bytes", chat_tokenizer, lambda: sentencepiece_model("my.model", TEXT)])
def test_a_tokenizer_s_files_load_as_the_same_tokenizer(make):
    original = tokenizers.load(make())
    for name, content in original.files.items():
        write(f"copy/{name}", content)
    copy = tokenizers.load("copy")
    assert (copy.fingerprint, copy.files) == (original.fingerprint, original.files)
    np.testing.assert_array_equal(chat.encode_prompt(copy, CHAT), chat.encode_prompt(original, CHAT))


def test_files_saved_on_windows_give_the_same_tokenizer():
    write("chat/chat_template.jinja", CHATML)
    clean = chat.encode_prompt(tokenizers.load(chat_tokenizer()), CHAT).tolist()
    for file in Path("chat").iterdir():
        write(file, "\ufeff" + file.read_text().replace("\n", "\r\n"))
    assert chat.encode_prompt(tokenizers.load("chat"), CHAT).tolist() == clean


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n"])
def test_older_vocabularies_read_alike_with_any_line_ends(newline):
    write("bert/vocab.txt", newline.join(["[UNK]", "[CLS]", "[SEP]", "a", "##b", ""]))
    assert tokenizers.load("bert").for_encoder("Ab c").ids.tolist() == [1, 3, 4, 0, 2]
    write("gpt/vocab.json", json.dumps({"a": 0, "b": 1, "ab": 2, "aba": 3}))
    write("gpt/merges.txt", newline.join(["#version: 0.2", "a b", "ab a", ""]))
    assert tokenizers.load("gpt").encode("abaa").tolist() == [3, 0]


def test_a_vocabulary_without_its_unknown_token_names_the_cause():
    with pytest.raises(ConfigError, match=r"cannot encode a text: .*\[UNK\]"):
        tokenizers.load(write("vocab.txt", "a\n")).encode("b")


def test_training_scores_what_follows_the_prompt_that_decoding_gives():
    source = text_input(write("a.jsonl", json_lines([{"messages": CHAT}])), tokenizer=chat_tokenizer(), seq_len=32)
    ((inputs, labels, weights),), tokenizer = segments(source), source.tokenizer_of_ids()
    assert list(np.compress(weights, labels)) == list(tokenizer.encode("Hello there <|im_end|> Bye <|im_end|>"))
    assert inputs[: weights.index(1) + 1] == chat.encode_prompt(tokenizer, CHAT[:2]).tolist()


def test_calls_from_parquet_gain_no_arguments_of_other_calls():
    calls = [{"role": "assistant", "tool_calls": [{name: "x"}]} for name in ("city", "query")]
    pq.write_table(pa.Table.from_pylist(chats := [{"messages": [call], "tools": "[]"} for call in calls]), "a.parquet")
    for name, content in tokenizers.load("bytes").files.items():
        write(f"t/{name}", content)
    write("t/chat_template.jinja", "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}")
    assert tokens_of("a.parquet", tokenizer="t") == tokens_of(write("a.jsonl", json_lines(chats)), tokenizer="t")


@pytest.mark.parametrize(("prompt", "completion"), [("3 is 1", "2."), ("3 times", " 3"), ("3 ti", "mes"), ("", "3")])
def test_no_space_comes_or_goes_after_a_prompt(prompt, completion):
    file = sentencepiece_model("my.model", TEXT, remove_extra_whitespaces=False)
    record = {"prompt": prompt, "completion": completion}
    source = text_input(write("a.jsonl", json_lines([record])), tokenizer=file, seq_len=32)
    ((_, labels, weights),), tokenizer = segments(source), source.tokenizer_of_ids()
    before, answer = labels[: weights.index(1)], labels[weights.index(1) :]
    assert tokenizer.decode(labels) == prompt + completion and prompt.startswith(tokenizer.decode(before))
    assert tokenizer.decode(before) + tokenizer.decode_after(before, answer) == prompt + completion


def test_a_model_may_lack_a_token_that_was_added_for_padding():
    file = word_tokenizer("t/tokenizer.json", ["a"])
    description = json.loads(Path(file).read_text())
    description["added_tokens"].append(description["added_tokens"][0] | {"id": 3, "content": "[PAD]"})
    tokenizer = tokenizers.load(write(file, json.dumps(description)))
    assert (tokenizer.vocab_size, tokenizer.needed_ids) == (4, 3)
    write("t/tokenizer_config.json", json.dumps({"eos_token": "[PAD]"}))
    assert tokenizers.load(file).needed_ids == 4


def test_rows_of_ids_that_are_padded_with_the_end_token_give_no_blank_documents():
    np.save("a.npy", [[2, 0, 0, 0], [2, 0, 2, 0]])
    assert tokens_of("a.npy", tokenizer=word_tokenizer("t.json", ["a"])) == [2, 0, 2, 0, 2, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("byte", "leads to no tokenizer. Did you mean bytes"),
        ("notes", "leads to no tokenizer: it has none of .* vocab.json"),
        ("vocab.json", "is no tokenizer: it needs its merges.txt"),
        ("notes/a.txt", "is no tokenizer"),
        ("chat", "tokenizer_config.json is not JSON: .* line 2"),
    ],
)
def test_what_is_no_tokenizer_is_refused(name, message):
    write("vocab.json", '{"a": 0}')
    write("notes/a.txt", "a\nb\n")
    write(f"{chat_tokenizer()}/tokenizer_config.json", '{"eos_token": "a",\n}')
    with pytest.raises(ConfigError, match=message):
        tokenizers.load(name)

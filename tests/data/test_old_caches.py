"""The token cache of release 1.0.0 is converted where its tokens were right, and is never changed."""

import hashlib
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from data_files import END, ids, text_input, tokens_of, word_tokenizer, write
from stored_runs import STORED, files

from rebec.data import tokenizers


@pytest.fixture
def release(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "1.0.0", "copy", ignore=shutil.ignore_patterns("runs")))


def store_as_1_0_0_did(text, tokens, tokenizer="bytes"):
    fingerprint = tokenizers.load(tokenizer).source_fingerprint
    name = hashlib.sha256(f"{fingerprint}text True {len(text)} {text}".encode()).hexdigest()[:32]
    arrays = {"ends": np.array([len(tokens)], "<i8"), "tokens": np.array(tokens, "<u2")}
    summary = {"digest": 1}
    checksums = [zlib.crc32(part) for part in (json.dumps(summary).encode(), *map(bytes, arrays.values()))]
    content = safetensors.numpy.save(arrays, {"summary": json.dumps([summary, checksums])})
    write(f"cache/tokens/v1/chunks/{name}.safetensors", content)


def test_text_is_converted_to_what_tokenising_it_gives(release, tokenised):
    before = files("cache/tokens/v1")
    assert tokens_of("sums.txt") == ids(Path("sums.txt").read_text()) and not tokenised
    assert files("cache/tokens/v1") == before
    tokens_of("sums.txt", cache_dir="fresh")
    (converted,), (fresh,) = (Path(cache).glob("tokens/v2/chunks/*/*") for cache in ("cache", "fresh"))
    assert converted.read_bytes() == fresh.read_bytes() and tokenised


def test_a_damaged_chunk_is_not_converted(release, tokenised):
    for file in Path("cache/tokens/v1/chunks").iterdir():
        file.write_bytes(file.read_bytes()[:-9] + b"\x07" + file.read_bytes()[-8:])
    assert tokens_of("sums.txt") == ids(Path("sums.txt").read_text()) and tokenised


def test_examples_are_tokenised_again(release, tokenised):
    (corpus,) = text_input("sums.jsonl").dataset.corpora
    assert corpus.holds_examples and len(tokenised) == corpus.documents


def test_a_second_end_token_is_not_carried_over():
    store_as_1_0_0_did("converted", [7, END])  # Tokenising would not give these ids, so they show where they came from.
    store_as_1_0_0_did("twice", [7, END, END])
    assert tokens_of(write("a.txt", "converted")) == [7, END]
    assert tokens_of(write("b.txt", "twice")) == ids("twice")


def test_ids_that_ignored_an_added_token_are_not_carried_over():
    word_tokenizer("words/tokenizer.json", ["a"])
    write("words/added_tokens.json", json.dumps({"<tool>": 3}))
    store_as_1_0_0_did("a <tool>", [2, 2, 0], "words")
    assert tokens_of(write("a.txt", "a <tool>"), tokenizer="words") == [2, 3, 0]

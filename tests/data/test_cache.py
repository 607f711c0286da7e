import concurrent.futures
import errno
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from data_files import ids, json_lines, text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from rebec.data import cache, chunks, documents, tokenizers
from support import captured_log

TEXTS = [f"This is record number {n}." for n in range(103)]
RECORDS = json_lines({"text": text} for text in TEXTS)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 1000)


@pytest.fixture
def tokenised(monkeypatch):
    """The pieces that are tokenised."""
    seen, encode = [], documents.DocumentReader.encode_all
    monkeypatch.setattr(
        documents.DocumentReader, "encode_all", lambda self, pieces: seen.extend(pieces) or encode(self, pieces)
    )
    return seen


def stored(kind, folder="cache"):
    return sorted(Path(folder).glob(f"tokens/v1/{kind}/*"))


def test_the_number_of_workers_changes_nothing():
    found = []
    for workers in (1, 3):
        source = text_input(write("a.jsonl", RECORDS), cache_dir=str(workers))
        source.dataset.workers = workers
        assert [token for batch in source for token in batch.labels[batch.weights == 1]] == ids(*TEXTS)
        found.append({file.name: file.read_bytes() for file in stored("chunks", str(workers))})
    assert found[0] == found[1] and len(found[0]) > 5


def test_prepared_files_are_not_read_again(monkeypatch):
    file = write("a.jsonl", RECORDS)
    assert text_input(file).bytes_to_tokenise() == len(RECORDS) and not os.path.exists("cache")
    tokens_of(file)
    monkeypatch.delattr(documents.DocumentReader, "pieces")
    assert text_input(file).bytes_to_tokenise() == 0 and tokens_of(file) == ids(*TEXTS)


@pytest.mark.parametrize(
    "texts",
    [[*TEXTS, "Appended."], ["Inserted.", *TEXTS], [text.replace("50", "05") for text in TEXTS]],
    ids=["appended", "inserted", "edited in place"],
)
def test_only_what_changed_in_a_file_is_tokenised_again(tokenised, texts):
    tokens_of(file := write("a.jsonl", RECORDS))
    before = os.stat(file)
    tokenised.clear()
    time.sleep(0.02)  # The file system's clock must tick.
    os.utime(write(file, json_lines({"text": text} for text in texts)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(file) == ids(*texts) and 0 < len(tokenised) < 30


def test_an_insertion_into_one_long_text_leaves_the_rest_of_its_tokens(tokenised):
    text = " ".join(map(str, np.random.default_rng(0).integers(10**9, size=100_000)))
    tokens_of(write("a.txt", text))
    whole = len(tokenised)
    assert tokens_of(write("a.txt", "A new title\n" + text)) == ids("A new title\n" + text)
    assert len(tokenised) - whole <= 3 < whole / 4


def test_many_small_files_share_chunks_and_a_new_one_changes_few(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 2**21)
    for n in range(2000):
        write(f"data/{n:04}.txt", f"{n:04}")
    assert tokens_of("data") == ids(*(f"{n:04}" for n in range(2000))) and len(stored("chunks")) < 20
    write("data/0100-new.txt", "new!")
    assert 0 < text_input("data").bytes_to_tokenise() < 4 * 2000 / 3


def test_stopped_work_resumes_within_a_file(monkeypatch, tokenised):
    pieces = documents.DocumentReader.pieces

    def stopping(self, file):
        yield from list(pieces(self, file))[:80]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(documents.DocumentReader, "pieces", stopping)
        (source := text_input(write("a.jsonl", RECORDS))).dataset.workers = 1
        source.get_next()
    tokenised.clear()
    assert tokens_of("a.jsonl") == ids(*TEXTS) and len(tokenised) < 60


def flip_last_bit(file):
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


def miscount(file):
    file.write_bytes(file.read_bytes().replace(b'"tokens": ', b'"tokens": 1'))


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        *(("chunks", damage) for damage in (os.remove, lambda file: os.truncate(file, 100), flip_last_bit)),
        *(("lists", damage) for damage in (os.remove, lambda file: os.truncate(file, 100), miscount)),
    ],
)
def test_damage_is_mended(tokenised, kind, damage):
    tokens_of(file := write("a.jsonl", RECORDS))
    tokenised.clear()
    time.sleep(0.02)
    damage(stored(kind)[0])
    assert tokens_of(file) == ids(*TEXTS) and len(tokenised) < 20 and text_input(file).bytes_to_tokenise() == 0


def test_a_read_only_cache_serves_what_it_has_and_refuses_the_rest(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    tokens_of(write("a.jsonl", RECORDS))
    shutil.copy("a.jsonl", "moved.jsonl")
    write("new.txt", "new")
    monkeypatch.setattr(Path, "mkdir", refuse)  # Permissions would not stop root.
    assert tokens_of("a.jsonl") == tokens_of("moved.jsonl") == ids(*TEXTS)
    with pytest.raises(ConfigError, match=r"cannot be written: Read-only file system.*XDG_CACHE_HOME"):
        tokens_of("new.txt")


def test_one_builds_while_another_says_so_and_waits(monkeypatch, tokenised):
    has_started, pieces = threading.Event(), documents.DocumentReader.pieces

    def held_back(self, file):
        has_started.set()
        for _ in range(1000):
            time.sleep(0 if "Waiting" in log.getvalue() else 0.01)
        return pieces(self, file)

    monkeypatch.setattr(documents.DocumentReader, "pieces", held_back)
    with captured_log() as log, concurrent.futures.ThreadPoolExecutor(1) as pool:
        file, reader = Path(write("a.jsonl", RECORDS)).absolute(), documents.DocumentReader(tokenizers.load("bytes"))
        first = pool.submit(cache.Entry([file], reader, "cache").corpus)
        has_started.wait(60)
        assert tokens_of("a.jsonl") == ids(*TEXTS) and first.result().documents == len(TEXTS)
    assert len(tokenised) == len(TEXTS) and log.getvalue().count("Tokenising") == log.getvalue().count("Waiting") == 1


def test_the_fingerprint_follows_the_content_and_not_the_files():
    def fingerprint(paths, **fields):
        return text_input(paths, **fields).fingerprint_of_data()

    whole = fingerprint(write("a.jsonl", RECORDS))
    assert fingerprint([write(f"{n}.txt", text) for n, text in enumerate(TEXTS)]) == whole
    assert fingerprint({"a.jsonl": 1, "0.txt": 3}) == fingerprint({"a.jsonl": 0.25, "0.txt": 0.75})
    others = [
        fingerprint(write("swapped.jsonl", json_lines({"text": text} for text in [TEXTS[1], TEXTS[0], *TEXTS[2:]]))),
        fingerprint("a.jsonl", tokenizer=word_tokenizer("tokenizer.json", ["This"])),
        fingerprint({"a.jsonl": 1, "0.txt": 3}),
        fingerprint({"a.jsonl": 1, "0.txt": 2}),
        fingerprint(write("b.jsonl", json_lines([{"prompt": "a", "completion": "bc"}]))),
        fingerprint(write("c.jsonl", json_lines([{"prompt": "ab", "completion": "c"}]))),
    ]
    assert len({whole, *others}) == 7

import concurrent.futures
import errno
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from data_files import cut_short, flip_a_bit, ids, json_lines, text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from rebec.data import cache, documents, tokenizers
from rebec.data.stores import chunks
from support import captured_log

TEXTS = [f"This is record number {n}." for n in range(103)]
RECORDS = json_lines({"text": text} for text in TEXTS)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 1000)


def stored(kind, folder="cache"):
    return sorted(Path(folder).glob(f"tokens/v2/{kind}/*/*"))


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


def miscount(file):
    file.write_bytes(file.read_bytes().replace(b'"tokens": ', b'"tokens": 1'))


def swap_for_another(file):
    shutil.copy(next(other for other in stored("chunks") if other != file), file)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        *(("chunks", damage) for damage in (os.remove, cut_short, flip_a_bit, swap_for_another)),
        *(("indexes", damage) for damage in (os.remove, cut_short, flip_a_bit)),
        *(("lists", damage) for damage in (os.remove, cut_short, miscount)),
    ],
)
def test_damage_is_mended(tokenised, kind, damage):
    tokens_of(file := write("a.jsonl", RECORDS))
    tokenised.clear()
    intact = stored(kind)[0].read_bytes()
    damage(damaged := stored(kind)[0])
    assert tokens_of(file) == ids(*TEXTS) and len(tokenised) < 20 and damaged.read_bytes() == intact


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit])
def test_damage_in_the_middle_of_a_run_changes_no_batch(damage):
    file = write("a.jsonl", RECORDS)
    straight, disturbed = (text_input(file, is_training=True, batch_size=16) for _ in range(2))
    expected = [straight.get_next().ids.tolist() for _ in range(40)]
    batches = [disturbed.get_next().ids.tolist() for _ in range(20)]
    for chunk in stored("chunks"):
        damage(chunk)
    with captured_log() as log:
        batches += [disturbed.get_next().ids.tolist() for _ in range(20)]
    assert batches == expected and "has been made again" in log.getvalue()


@pytest.mark.parametrize("change", [os.remove, lambda file: write(file, RECORDS.upper().replace("TEXT", "text"))])
def test_a_damaged_chunk_is_refused_if_its_data_has_gone_or_changed_during_the_run(change):
    (corpus,) = text_input(file := write("a.jsonl", RECORDS)).dataset.corpora
    flip_a_bit(chunk := stored("chunks")[0])
    change(file)
    with pytest.raises(ConfigError, match=rf"{chunk.name} is damaged.*a\.jsonl\. Put the data back"):
        corpus.read(0, corpus.size)


def test_chmod_reads_nothing_again_and_touch_tokenises_nothing_again(tokenised):
    tokens_of(file := write("a.jsonl", RECORDS))
    tokenised.clear()
    time.sleep(0.02)
    os.chmod(file, 0o600)
    assert text_input(file).bytes_to_tokenise() == 0 and tokens_of(file) == ids(*TEXTS)
    Path(file).touch()
    assert tokens_of(file) == ids(*TEXTS) and not tokenised


def test_an_edit_that_keeps_the_size_and_the_time_does_not_pass_for_a_chmod():
    tokens_of(file := write("a.txt", "before"))
    before = os.stat(file)
    time.sleep(0.02)
    os.utime(write(file, "after!"), ns=(before.st_atime_ns, before.st_mtime_ns))
    os.chmod(file, 0o600)
    assert tokens_of(file) == ids("after!")


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="It needs Linux's /proc.")
def test_64_sources_keep_no_file_open_and_map_none():
    texts = [[f"Source {source} has record {n}." for n in range(20)] for source in range(64)]
    mixture = {write(f"{n}.jsonl", json_lines({"text": text} for text in own)): 1 for n, own in enumerate(texts)}
    source = text_input(mixture, is_training=True, batch_size=64 * 4, seq_len=256)
    batch = source.get_next()
    assert set(batch.labels[batch.weights == 1].tolist()) == set(ids(*texts[-1]))
    open_files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    folder = os.path.realpath("cache")
    assert len(stored("chunks")) > 3 * 64 and folder not in Path("/proc/self/maps").read_text() + str(open_files)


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

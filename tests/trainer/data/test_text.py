import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rebec import ConfigError
from rebec.trainer import TextInput
from rebec.trainer.data import cache, rows

END = 1


def text_input(paths, **fields):
    return TextInput(**{"paths": paths, "batch_size": 2, "seq_len": 8, "cache_dir": "cache"} | fields)


def tokens_of(paths):
    return text_input(paths).corpus.tokens.tolist()


def ids(*documents):
    return [token for text in documents for token in (*(byte + 2 for byte in text.encode()), END)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@given(lengths=st.lists(st.integers(1, 26), min_size=1, max_size=6), length=st.integers(1, 9), seed=st.integers(0, 9))
def test_each_epoch_scores_every_token_once_and_no_target_crosses_a_boundary(lengths, length, seed):
    offsets = np.cumsum([0, *(n + 1 for n in lengths)])
    tokens = np.arange(offsets[-1]) + 2  # Each token says where it stands.
    tokens[offsets[1:] - 1] = END
    corpus, part, windows = cache.Corpus(tokens, offsets, ""), range(len(tokens)), -(-len(tokens) // length)
    training, in_order = rows.shuffled(part, length, seed), rows.in_order(part, length)
    for source, first in [(in_order, 0), (training, 0), (training, windows)]:
        batch = rows.pack(corpus, [source[first + i] for i in range(windows)], (windows, length), END)
        is_real = batch.weights == 1
        assert sorted(batch.labels[is_real]) == sorted(tokens)
        before = dict(zip(tokens, np.roll(tokens, 1), strict=True))
        is_text = is_real & (batch.labels != END)
        assert [before[label] for label in batch.labels[is_text]] == list(batch.ids[is_text])
        starts = np.diff(batch.segment_ids, prepend=0) != 0
        assert (starts == ((batch.ids == END) | (np.arange(length) == 0)))[is_real].all()
        assert (batch.segment_pos == np.where(starts, 0, np.roll(batch.segment_pos, 1, axis=1) + 1))[is_real].all()
        assert (batch.paddings == (batch.segment_ids == 0)).all()


def test_documents_of_every_awkward_length_are_accounted_for(tmp_path):
    documents = ["", "a", "b" * 8, "c" * 25]
    for index, text in enumerate(documents):
        write(tmp_path / "data" / f"{index}.txt", text)
    batches = list(text_input("data"))
    assert [token for batch in batches for token in batch.labels[batch.weights == 1]] == ids(*documents[1:])
    assert {batch.ids.shape for batch in batches} == {(2, 8)}


def test_rows_depend_on_the_seed_and_their_index_alone(text_file):
    def stream(seed, batch_size, count, skip=0):
        source = text_input(text_file, is_training=True, input_random_seed=seed, batch_size=batch_size, seq_len=512)
        source.skip(skip)
        return np.concatenate([source.get_next().labels for _ in range(count)])

    whole = stream(1, 2, 12)
    np.testing.assert_array_equal(whole[8:], stream(1, 4, 4, skip=2))
    assert not np.array_equal(whole, stream(2, 2, 12))
    assert len({row.tobytes() for row in whole}) == len(whole)  # Two epochs, cut at different offsets.


def test_held_out_text_is_never_trained_on(text_file):
    kept, held_out = (text_input(text_file, part=part).span for part in ("kept", "held_out"))
    assert (kept.start, kept.stop, held_out.stop) == (0, held_out.start, text_file.stat().st_size + 1)
    assert len(held_out) == held_out.stop // 100


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "\ufeffé one\n\ntwo\n"), ("A.TXT", "é one\r\n\r\ntwo\r\n"), ("my files [1]/a b.txt", "é one\r\rtwo\r")],
)
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, name, content):
    assert tokens_of(write(tmp_path / name, content)) == ids("é one\n\ntwo\n")


def test_folders_globs_and_lists(tmp_path):
    for name in ("d/b.txt", "d/a.md", "d/sub/c.txt", "d/.hidden", "d/.git/config"):
        write(tmp_path / name, name)
    assert tokens_of("d") == ids("d/a.md", "d/b.txt", "d/sub/c.txt")
    assert tokens_of("d/**/*.txt") == ids("d/b.txt", "d/sub/c.txt")
    assert tokens_of(["d/b.txt", "d/*.*"]) == ids("d/b.txt", "d/a.md")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \r\n", "is empty"),
        ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt holds NUL bytes"),
        ("a.JSONL", '{"text": "a"}', "not plain text"),
    ],
)
def test_unusable_files_are_refused_by_name_and_leave_nothing(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        tokens_of(write(tmp_path / name, content))
    assert not list(tmp_path.glob("cache/tokens/*"))


def test_the_cache_is_reused_until_a_file_changes_or_it_is_damaged(tmp_path):
    file = write(tmp_path / "a.txt", "one")
    first = text_input(file).corpus
    (stored,) = tmp_path.glob("cache/tokens/*/tokens.bin")
    os.utime(stored, ns=(0, 0))
    assert tokens_of(file) == ids("one") and stored.stat().st_mtime_ns == 0
    assert text_input(write(tmp_path / "moved.txt", "one")).corpus.fingerprint == first.fingerprint
    os.truncate(stored, 2)
    assert tokens_of(file) == ids("one")
    assert tokens_of(write(file, "other")) == ids("other")
    assert text_input(file).corpus.fingerprint != first.fingerprint

"""What is held out, and which files stay out of training."""

import collections
import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from data_files import json_lines, segments, text_input, write

from rebec import ConfigError, experiments
from rebec.core.mesh import Devices
from rebec.data import splits
from rebec.data.stores import chunks
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.trainer import held_out
from support import captured_log, experiment


def words(count, seed=0, length=12):
    return ["".join(map(chr, row)) for row in np.random.default_rng(seed).integers(97, 123, (count, length))]


def labelled(texts):
    return json_lines({"text": text, "label": n % 2} for n, text in enumerate(texts))


def served(paths, part, **fields):
    return [tuple(labels) for _, labels, _ in segments(text_input(paths, part=part, batch_size=64, **fields))]


def spans(source):
    return [span for each in source.sources for index in range(len(each)) for span in each.spans(index)]


def inputs(base=experiments.BertClassifier, overrides=None, **knobs):
    model = experiment(base, MAX_SEQ_LEN=16, **knobs)
    return held_out.for_training(resolve(model, overrides, cache_dir="cache", devices=Devices(1)).job)


def texts_of(source):
    rows = (each.row(index) for each in source.sources for index in range(len(each)))
    return [source.tokenizer_of_ids().decode(row.tokens.ids) for row in rows]


def test_blocks_are_held_out_across_the_corpus_whatever_the_order_of_its_files():
    big, small = write("big.txt", words(1, length=100_000)[0]), write("small.txt", "0123456789" * 90)
    held = spans(text_input([big, small], part="held_out", seq_len=128))
    kept = spans(text_input([big, small], part="kept", seq_len=100))
    assert sorted(token for span in held + kept for token in span) == list(range(100_902))
    assert 800 < sum(map(len, held)) <= 1009 and len({span.start // 25_000 for span in held}) > 2
    assert sum(len(span) for span in kept if span.start > 100_000) > 600
    assert served([big, small], "held_out") == served([small, big], "held_out")


def test_no_epoch_reaches_what_is_held_out():
    file = write("a.txt", words(1, length=999)[0])
    held = {token for span in spans(text_input(file, part="held_out")) for token in span}
    (kept,) = text_input(file, part="kept", seq_len=50).sources
    for epoch in range(5):
        trained = [token for index in range(len(kept)) for span in kept.spans(index, [epoch]) for token in span]
        assert held and sorted(trained) == sorted(set(range(1000)) - held)


@pytest.mark.parametrize("fields", [("text",), ("prompt", "completion")])
def test_copies_of_a_record_fall_on_one_side_also_across_sources(fields):
    records = [dict.fromkeys(fields, text) for text in words(300, length=5)]
    mixture = {write("a.jsonl", json_lines(records * 2)): 1, write("b.jsonl", json_lines(records[::-1][:200])): 1}
    starts = {}
    for part in ("kept", "held_out"):
        source = text_input(mixture, part=part, seq_len=6 if len(fields) == 1 else 11, batch_size=64)
        starts[part] = {tuple(labels) for _, labels, _ in segments(source)}
    assert starts["held_out"] and not starts["held_out"] & starts["kept"]
    assert len(starts["held_out"] | starts["kept"]) == 300


def test_a_split_finds_its_blocks_in_a_larger_corpus_that_is_cut_into_other_chunks(monkeypatch):
    old = write("old.jsonl", json_lines({"text": text} for text in words(20, length=300)))
    first = text_input(old, part="held_out", seq_len=64)
    monkeypatch.setattr(chunks, "LEAST_BYTES", 1000)
    monkeypatch.setattr(splits, "_CANDIDATES", 3)  # So that the old keys are no longer among the lowest.
    monkeypatch.setattr("rebec.data.corpus._STRETCH_TOKENS", 500)
    new = write("new.jsonl", json_lines({"text": text} for text in words(200, seed=1, length=300)))
    for _ in range(2):
        later = text_input([new, old], part="held_out", seq_len=64)
        later.dataset.split = first.dataset.split
        first.reset()
        assert segments(later) == segments(first) != []
        for file in Path("cache").rglob("*.npz"):  # A damaged result is worked out again.
            file.write_bytes(file.read_bytes()[:-40])


def test_too_few_distinct_records_leave_training_without_evaluation():
    with captured_log() as log:
        training, evaluation, _ = inputs(TRAIN_DATA=write("reviews.jsonl", labelled(["dull", "fine"] * 100)))
    assert collections.Counter(texts_of(training)) == {"dull": 100, "fine": 100} and evaluation == {}
    assert "too few distinct records" in log.getvalue() and "EVAL_DATA" in log.getvalue()


def test_evaluation_files_are_left_out_of_training_unless_both_name_the_same():
    train, test = words(20), words(20, seed=1)
    write("ds/train.jsonl", labelled(train)), write("ds/test.jsonl", labelled(test))
    os.symlink("ds/test.jsonl", "link.jsonl")
    for data in (
        "ds/test.jsonl",
        "link.jsonl",
        write("copy.jsonl", labelled(test)),
        {"all": "ds", "test": "ds/test.*"},
    ):
        assert sorted(texts_of(inputs(TRAIN_DATA="ds", EVAL_DATA=data).training)) == sorted(train)
    assert sorted(texts_of(inputs(TRAIN_DATA="ds", EVAL_DATA="ds/*").training)) == sorted(train + test)
    with pytest.raises(ConfigError, match=r"EVAL_DATA names every file of ds/train\.jsonl"):
        inputs(TRAIN_DATA="ds/train.jsonl", EVAL_DATA="ds")
    with pytest.raises(ConfigError, match=r"link\.jsonl is in two sources"):
        inputs(TRAIN_DATA={"ds": 1, "link.jsonl": 1})


def test_evaluation_records_are_left_out_of_other_training_files():
    train, test = words(20), words(5, seed=1)
    knobs = {"TRAIN_DATA": write("all.jsonl", labelled(test[:3] + train + test[:1]))}
    training = inputs(EVAL_DATA=write("test.jsonl", labelled(test)), **knobs).training
    assert sorted(texts_of(training)) == sorted(train)
    assert (
        training.fingerprint_of_data()
        != inputs(EVAL_DATA=write("few.jsonl", labelled(test[1:])), **knobs).training.fingerprint_of_data()
    )
    assert inputs(experiments.TinyLm, EVAL_DATA="test.jsonl", **knobs).training.sources[0].tokens == 20 * 13


@pytest.mark.parametrize("name", ["test.jsonl", "test.txt"])
def test_a_compressed_copy_of_an_evaluation_file_is_left_out_of_training(name):
    content = labelled(words(5)) if name.endswith(".jsonl") else words(1, length=20_000)[0]
    write("ds/train.txt", "0123456789"), write(f"ds/{name}.gz", gzip.compress(content.encode()))
    training = inputs(experiments.TinyLm, TRAIN_DATA="ds", EVAL_DATA=write(f"ds/{name}", content)).training
    assert spans(training) == [range(training.dataset.corpora[0].size - 11, training.dataset.corpora[0].size)]


def test_labelled_texts_that_are_cut_to_one_row_fall_on_one_side():
    starts = words(40, length=16)
    knobs = {"TRAIN_DATA": write("a.jsonl", labelled(x + end for x in starts for end in "123")), "TRUNCATE": True}
    training, evaluation, _ = inputs(**knobs)
    held = set(texts_of(evaluation["held_out"]))
    assert held and collections.Counter(texts_of(training)) == dict.fromkeys(set(starts) - held, 3)

    # The second record differs from a training record in the last token that a row holds.
    test = write("test.jsonl", labelled([starts[0] + "4", starts[1][:15] + "?1"]))
    assert collections.Counter(texts_of(inputs(EVAL_DATA=test, **knobs).training)) == dict.fromkeys(starts[1:], 3)


def test_examples_that_are_cut_to_one_row_fall_on_one_side_and_any_length_holds_out_the_same():
    answers = [x + last + end for x in words(50, length=6) for last in "ab" for end in "12"]
    file = write("a.jsonl", json_lines({"prompt": "?", "completion": answer} for answer in answers))
    held, kept = (served(file, part, truncate=True) for part in ("held_out", "kept"))
    assert held and not set(held) & set(kept) and len(kept) == 200 - 2 * len(set(held))
    assert sorted(held) == sorted(row[:8] for row in served(file, "held_out", seq_len=16, truncate=True))


def test_an_evaluation_during_training_reads_the_same_tokens_at_any_batch_size():
    file = write("a.txt", words(1, length=20_000)[0])
    knobs = {"base": experiments.TinyLm, "TRAIN_DATA": file, "EVAL_DATA": file}
    sets = [inputs(BATCH_SIZE=size, **knobs).evaluation["eval"] for size in (100, 256)]
    one, other = ([token for _, labels, _ in segments(source) for token in labels] for source in sets)
    assert one == other and len(one) == 16_384


def test_a_run_of_release_1_trains_on_its_files_as_before_and_is_not_scored_on_them():
    write("ds/train.jsonl", labelled(words(20))), write("ds/test.jsonl", labelled(words(20, seed=1)))
    pinned = Overrides(defaults={"TextInput": {"holds_out_by": "'position'"}})
    for knobs, count in [
        ({"EVAL_DATA": "ds/test.jsonl"}, 40),
        ({"TRAIN_DATA": {"ds": 1, "ds/test.jsonl": 1}}, 38 + 19),
    ]:
        training, evaluation, _ = inputs(overrides=pinned, **{"TRAIN_DATA": "ds"} | knobs)
        assert len(texts_of(training)) == count and evaluation == {}

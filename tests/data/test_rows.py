import collections

import numpy as np
import pytest
from data_files import END, ids, json_lines, segments, text_input, word_tokenizer, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rebec import ConfigError
from rebec.data.stores import chunks
from support import captured_log


def pairs(count):
    return [{"prompt": f"q{n}:", "completion": "a" * (n % 9) + str(n)} for n in range(count)]


def text_of(tokens):
    return bytes(token - 2 for token in tokens if token != END).decode()


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(lengths=st.lists(st.integers(1, 14), min_size=1, max_size=6), length=st.integers(1, 9), seed=st.integers(0, 9))
def test_each_epoch_scores_every_token_once_and_no_target_crosses_a_boundary(monkeypatch, lengths, length, seed):
    monkeypatch.setattr(chunks, "LEAST_BYTES", 100)  # So that rows also cross chunks.
    letters = iter(map(chr, range(33, 127)))  # Each stands once.
    texts = ["".join(next(letters) for _ in range(n)) for n in lengths]
    file, tokens = write(f"{lengths}.jsonl", json_lines({"text": text} for text in texts)), ids(*texts)
    shape = {"batch_size": -(-len(tokens) // length), "seq_len": length}
    training = text_input(file, is_training=True, input_random_seed=seed, **shape)
    for batch in (text_input(file, **shape).get_next(), training.get_next(), training.get_next()):
        is_real = batch.weights == 1
        assert sorted(batch.labels[is_real]) == sorted(tokens)
        before = dict(zip(tokens, np.roll(tokens, 1), strict=True))
        is_text = is_real & (batch.labels != END)
        assert [before[label] for label in batch.labels[is_text]] == list(batch.ids[is_text])
        starts = np.diff(batch.segment_ids, prepend=0) != 0
        assert (starts == ((batch.ids == END) | (np.arange(length) == 0)))[is_real].all()
        assert (batch.segment_pos == np.where(starts, 0, np.roll(batch.segment_pos, 1, axis=1) + 1))[is_real].all()
        assert (batch.paddings == ~is_real).all() and (is_real == (batch.segment_ids > 0)).all()


def test_documents_of_every_awkward_length_are_accounted_for():
    documents = ["", "a", "b" * 8, "c" * 25]
    batches = list(text_input(write("a.jsonl", json_lines({"text": text} for text in documents))))
    assert [token for batch in batches for token in batch.labels[batch.weights == 1]] == ids(*documents[1:])
    assert {batch.ids.shape for batch in batches} == {(2, 8)}


def test_a_document_starts_from_the_start_token_and_an_end_token_within_it_ends_nothing():
    tokenizer = word_tokenizer("tokenizer.json", ["a", "b"], special=["<s>", "</s>"])
    file = write("a.jsonl", json_lines([{"text": "a </s> b"}, {"text": "b"}]))
    found = [(inputs, labels) for inputs, labels, _ in segments(text_input(file, tokenizer=tokenizer))]
    assert found == [([0, 3, 1, 4], [3, 1, 4, 1]), ([0, 4], [4, 1])]


def test_rows_depend_on_the_seed_and_their_index_alone(text_file):
    def stream(seed, batch_size, count, row=0):
        source = text_input(text_file, is_training=True, input_random_seed=seed, batch_size=batch_size, seq_len=512)
        source.set_state(row)
        return np.concatenate([source.get_next().labels for _ in range(count)])

    whole = stream(1, 2, 12)
    np.testing.assert_array_equal(whole[8:], stream(1, 4, 4, row=8))
    assert not np.array_equal(whole, stream(2, 2, 12))
    assert len({row.tobytes() for row in whole}) == len(whole)  # Two epochs, cut at different offsets.


@pytest.mark.parametrize("fields", [{}, {"is_training": True, "num_epochs": 1}])
def test_a_process_reads_its_own_rows_and_ends_with_the_others(fields):
    file = write("a.txt", "abcdefg" * 5)  # Five rows.
    whole, own = (text_input(file, batch_size=4, **fields) for _ in range(2))
    own.serve_own_rows(lambda shape: [3, 0])
    for expected, batch in zip(whole, own, strict=True):
        assert all(np.array_equal(batch[name], expected[name][[3, 0]]) for name in expected)
    assert batch.paddings[0].all() and batch.weights[1].any()
    assert {name: (x.shape, x.dtype) for name, x in own.batch_for_shapes().items()} == {
        name: (x.shape, x.dtype) for name, x in expected.items()
    }


def test_examples_are_packed_whole_and_only_answers_and_their_ends_are_scored():
    source = text_input(write("a.jsonl", json_lines(pairs(101))), batch_size=8, seq_len=32)
    found = []
    for inputs, labels, weights in segments(batches := list(source)):
        assert inputs == [END, *labels[:-1]] and labels[-1] == END and weights == sorted(weights)
        answer = weights.index(1)
        found.append({"prompt": text_of(labels[:answer]), "completion": text_of(labels[answer:])})
    assert sorted(found, key=str) == sorted(pairs(101), key=str)
    paddings = np.concatenate([batch.paddings for batch in batches])
    assert paddings[~paddings.all(axis=1)].mean() < 0.1


def test_every_answer_of_a_conversation_is_scored():
    turns = [("system", "S"), ("user", "U"), ("assistant", "one"), ("user", "V"), ("assistant", "two"), ("user", "W")]
    record = {"messages": [{"role": role, "content": content} for role, content in turns]}
    ((_, labels, weights),) = segments(text_input(write("a.jsonl", json_lines([record])), seq_len=64))
    assert text_of(labels) == "system:\nS\nuser:\nU\nassistant:\none\nuser:\nV\nassistant:\ntwo"
    assert list(np.compress(weights, labels)) == ids("one", "two")


@pytest.mark.parametrize(("count", "held"), [(1, 0), (9, 0), (10, 1), (300, 3)])
def test_whole_examples_are_held_out_whatever_the_seed_and_the_length(count, held):
    file = write("a.jsonl", json_lines(pairs(count)))

    def examples(**fields):
        return sorted(text_of(labels) for _, labels, _ in segments(text_input(file, **fields)))

    kept = examples(part="kept", seq_len=20, is_training=True, num_epochs=1, input_random_seed=5)
    held_out = examples(part="held_out", seq_len=40)
    assert len(held_out) == held
    assert sorted(kept + held_out) == sorted(pair["prompt"] + pair["completion"] for pair in pairs(count))


def test_sorted_examples_are_mixed_and_each_epoch_has_its_own_order():
    source = text_input(write("a.jsonl", json_lines(pairs(200))), seq_len=32, is_training=True, num_epochs=2)
    order = [int(text_of(labels).split(":")[0][1:]) for _, labels, _ in segments(source)]
    assert sorted(order[:200]) == sorted(order[200:]) == list(range(200)) and order[:200] != order[200:]
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.1


def test_an_overlong_example_is_refused_by_line_unless_it_may_be_cut():
    records = [("ab", "cdefg"), ("ab", "cdefghijk"), ("abcdefghi", "j")]
    file = write("a.jsonl", "\n" + json_lines({"prompt": prompt, "completion": answer} for prompt, answer in records))
    with pytest.raises(ConfigError, match=r"a.jsonl, line 3 has 12 tokens.* 2 of the 3 .*MAX_SEQ_LEN=12.*TRUNCATE"):
        text_input(file).get_next()
    with captured_log() as log:
        found = segments(text_input(file, truncate=True))
    assert sorted(labels for _, labels, _ in found) == [ids("abcdefg"), ids("abcdefgh")[:-1]]
    assert "cuts 2 of 3 examples, and 1 of those are left out" in log.getvalue()
    with pytest.raises(ConfigError, match="leaves no answer"):
        text_input(file, truncate=True, seq_len=2, is_training=True).get_next()


def test_a_mixture_gives_rows_by_weight_whatever_the_sizes():
    examples = write("c.jsonl", json_lines([{"prompt": "c", "completion": "c"}]))
    mixture = {write("a.txt", "a" * 63): 0.6, (write("b.txt", "b" * 7999),): 0.3, examples: 0.1, "absent.txt": 0}
    batch = text_input(mixture, is_training=True, batch_size=100).get_next()
    assert collections.Counter(text_of([row.max()]) for row in batch.labels) == {"a": 60, "b": 30, "c": 10}


def test_evaluating_a_mixture_samples_each_source_early_and_scores_all_once():
    source = text_input({write("a.txt", "a" * 799): 9, write("b.txt", "b" * 399): 1}, batch_size=6)
    rows = [text_of([row.max()]) for batch in source for row in batch.labels]
    assert collections.Counter(rows) == {"a": 100, "b": 50} and rows[:6].count("b") == 2


@pytest.mark.parametrize(("epochs", "steps", "tokens"), [(1, 3, 80), (2, 6, 160), (1.5, 5, 144), (0.001, 1, 32)])
def test_epochs_end_the_input(epochs, steps, tokens):
    source = text_input(write("a.txt", "a" * 79), is_training=True, num_epochs=epochs, batch_size=4)
    batches = list(source)
    assert (
        len(batches) == source.last_step_of_epochs() == steps
        and sum(batch.weights.sum() for batch in batches) == tokens
    )


def test_no_seed_replays_the_epochs_of_another():
    file = write("a.jsonl", json_lines({"prompt": "?", "completion": letter * 5} for letter in "abcdefghijkl"))
    inputs = [text_input(file, is_training=True, input_random_seed=seed, batch_size=12) for seed in range(4)]
    assert len({source.get_next().labels.tobytes() for source in inputs for _ in range(3)}) == 12


def test_numbers_that_would_overflow_are_refused_and_those_at_the_limit_are_served():
    one, other = write("a.txt", "one"), write("b.txt", "other")
    for weights in ((1, 1e-320), (1e308, 1e308)):
        with pytest.raises(ConfigError, match="Use weights that are closer to 1"):
            text_input(dict(zip((one, other), weights, strict=True)))
    with pytest.raises(ConfigError, match=r"NUM_EPOCHS=1e\+308 is over the limit"):
        text_input(one, num_epochs=1e308)
    source = text_input({one: 1, other: 2e-12}, is_training=True, num_epochs=1e12)
    assert np.any(source.get_next().weights) and source.last_step_of_epochs() == 10**12

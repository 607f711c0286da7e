"""Mixtures give the stated shares, and may change in a run without repeating or skipping a row."""

import collections
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from data_files import json_lines, text_input, write
from hypothesis import given
from hypothesis import strategies as st

from rebec import ConfigError
from rebec.data import held_out, mixture, order, places
from rebec.data.base import History
from rebec.data.mixer import Mixer
from rebec.trainer import TextInput
from support import command, rows, small_flags


@pytest.fixture(autouse=True)
def _sources():
    """Each example fills a row of 8 tokens, and names its source and its number."""
    for name, count in {"a": 200, "b": 100, "c": 150}.items():
        write(f"{name}.jsonl", examples(name, count))


def examples(name, count):
    return json_lines({"prompt": f"{name}{number:03}", "completion": "yes"} for number in range(count))


def training(weights, **fields):
    paths = {name if "." in name else f"{name}.jsonl": weight for name, weight in weights.items()}
    return text_input(paths, **{"is_training": True, "batch_size": 4} | fields)


def names_in(batches):
    return [bytes((row[:4] - 2).tolist()).decode() for batch in batches for row in batch.labels if row.any()]


def take(source, steps):
    return names_in(source.get_next() for _ in range(steps))


def resumed(earlier, source):
    source.get_next()
    source.resume_from_positions(0, [earlier.position_to_save()])
    return source


def of(name, served):
    return [row for row in served if row[0] == name]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(any))
def test_the_mixer_numbers_each_source_s_rows_in_turn_and_gives_exactly_its_weight(weights):
    mixer, given_so_far = Mixer(dict(enumerate(weights))), collections.Counter()
    for row in range(sum(weights)):
        assert collections.Counter(mixer.counts(row)) == given_so_far
        source, place = mixer.turn(row)
        assert place == given_so_far[source]
        given_so_far[source] += 1
    assert [given_so_far[source] for source in range(len(weights))] == weights


def test_shares_are_not_truncated_even_at_a_trillion_rows_of_500_sources():
    assert Mixer({0: 1.0, 1: 1.009}).counts(2009 * 10**9) == {0: 1000 * 10**9, 1: 1009 * 10**9}  # Grain gives 1:1.
    weights = np.random.default_rng(0).random(500).tolist()
    counts, total = Mixer(dict(enumerate(weights))).counts(10**12), sum(map(Fraction, weights))
    assert max(abs(counts[index] - 10**12 * Fraction(x) / total) for index, x in enumerate(weights)) < 9


def test_from_three_to_one_to_one_to_one_each_source_carries_on_from_its_own_place():
    unchanged = take(training({"a": 3, "b": 1}), 50)
    before = take(first := training({"a": 3, "b": 1}), 10)
    after = take(resumed(first, training({"a": 1, "b": 1})), 10)
    assert of("a", after) == of("a", unchanged)[30:50] and of("b", after) == of("b", unchanged)[10:30]
    assert len(set(before + after)) == 80


def test_sources_may_join_leave_move_and_come_back_at_any_batch_size():
    shutil.copy("b.jsonl", "moved.jsonl")
    source = training({"a": 1, "b": 1})
    served = take(source, 5)
    for weights, batch_size in [
        ({"c": 2, "b": 1, "a": 1}, 3),
        ({"a": 0, "moved.jsonl": 1, "c": 1}, 7),
        ({"c": 1}, 2),
        ({"b": 1, "c": 1.5, "a": 2}, 5),
    ]:
        earlier, source = source, training(weights, batch_size=batch_size)
        assert places.repeats(source.sources_of_mixture(), earlier.get_state()) == []
        served += take(resumed(earlier, source), 5)
    served += take(source, 100)
    for name, count in {"a": 200, "b": 100, "c": 150}.items():
        assert sorted(of(name, served)[:count]) == [f"{name}{number:03}" for number in range(count)]


def test_reordering_the_sources_changes_no_batch():
    take(first := training({"a": 3, "b": 1, "c": 2}), 3)
    assert take(resumed(first, training({"c": 2, "a": 3, "b": 1})), 9) == take(first, 9)


def test_stages_give_the_batches_of_a_run_that_was_resumed_with_their_weights():
    stages = {3: {"a.jsonl": 0, "b.jsonl": 1, "c.jsonl": 3}, 5: {os.path.abspath("a.jsonl"): 1}}

    def staged():
        return training({"c": 0, "a": 1, "b": 1}, mixture_stages=stages)

    straight = take(staged(), 8)
    shares = [collections.Counter(row[0] for row in part) for part in (straight[:12], straight[12:20], straight[20:])]
    assert shares == [{"a": 6, "b": 6}, {"b": 2, "c": 6}, {"a": 12}]
    for step in range(1, 8):
        assert take(first := staged(), step) + take(resumed(first, staged()), 8 - step) == straight
    before = take(first := training({"a": 1, "b": 1}), 3)
    assert before + take(resumed(first, training({"b": 1, "c": 3})), 2) == straight[:20]
    assert staged().fingerprint_of_data() != training({"a": 1, "b": 1}).fingerprint_of_data()


@pytest.mark.parametrize(
    ("paths", "stages", "message"),
    [
        ("a.jsonl", {2: {"a.jsonl": 1}}, "TRAIN_DATA is none"),
        ({"a.jsonl": 1}, {2: {"a.json": 1}}, "names a.json at step 2.*Did you mean.*a.jsonl"),
        ({"a.jsonl": 1}, {2: {"a.jsonl": 0}}, "no source at step 2"),
    ],
)
def test_a_stage_that_cannot_be_honoured_is_refused(paths, stages, message):
    with pytest.raises(ConfigError, match=message):
        text_input(paths, mixture_stages=stages)


@pytest.mark.parametrize("stages", [{-1: {"a.jsonl": 1}}, {2: {"a.jsonl": -1}}, {2.5: {"a.jsonl": 1}}, {2: "a.jsonl"}])
def test_the_knob_takes_only_steps_and_weights(stages):
    outcome = command("prepare", *small_flags({"a.jsonl": 1, "b.jsonl": 1}, MIXTURE_STAGES=stages))
    assert outcome.status == 2 and "MIXTURE_STAGES" in outcome.err, outcome.err


def test_epochs_end_where_they_say_after_a_change_of_weights_and_of_batch_size():
    take(first := training({"a": 3, "b": 1}, num_epochs=1.5), 10)
    second = training({"a": 2, "b": 1}, num_epochs=1.5, batch_size=7)
    batches = list(resumed(first, second))
    assert len(names_in(batches)) == 300 + 154 - 40  # Half an epoch is rounded up to whole batches.
    assert second.last_step_of_epochs(10, [first.position_to_save()]) == 10 + len(batches)


def test_a_source_that_is_edited_or_cut_anew_is_said_to_repeat():
    take(first := training({"a": 1, "b": 1}), 2)

    def said(**fields):
        return " ".join(places.repeats(training({"a": 1, "b": 1}, **fields).sources_of_mixture(), first.get_state()))

    assert "repeat some data of a.jsonl, b.jsonl: another MAX_SEQ_LEN" in said(seq_len=16) == said(input_random_seed=5)
    write("b.jsonl", examples("b", 101))
    assert "repeat some data of b.jsonl: the tokens" in said()


def test_a_new_source_holds_out_a_share_and_one_that_comes_back_holds_out_the_same():
    history, held = None, []
    for weights in ({"a": 1, "b": 1}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}):
        kept, scored = training(weights, part="kept"), training(weights, part="held_out", is_training=False)
        record, dropped = held_out.for_training(kept.dataset, {"held_out": scored.dataset}, history)
        history = History(record, "kept", None)
        held.append(set(names_in(scored)))
        assert not dropped and not set().union(*held) & set(take(kept, 150))
    assert {row[0] for row in held[1]} == {"a", "c"} and held[2] == held[0] | held[1]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(any), st.integers(1, 9))
def test_an_evaluation_s_batches_take_turns_in_proportion(sizes, batch_size):
    turns = sorted((index / size, source, index) for source, size in enumerate(sizes) for index in range(size))
    starts = range(0, len(turns), batch_size)
    found = [turn for start in starts for turn in order.in_order(sizes, start, start + batch_size)]
    assert found == [turn[1:] for turn in turns]


def test_the_end_of_a_huge_evaluation_set_needs_no_list_of_its_rows():
    assert order.in_order([2 * 10**12, 10**12], 3 * 10**12 - 2, 10**13) == [(1, 10**12 - 1), (0, 2 * 10**12 - 1)]


def test_sources_have_short_and_distinct_names():
    sources = ["/data/chats.jsonl", "/data/web/*.txt", "/data/en/train.txt", "/data/fr/train.txt", ("/x/a", "/x/b")]
    assert mixture.short_names(sources) == ["chats.jsonl", "web/*.txt", "en/train.txt", "fr/train.txt", "a"]


@pytest.mark.slow
def test_a_run_scores_each_source_and_says_what_a_change_repeats(monkeypatch):
    stages = {2: {"b.jsonl": 1, "c.jsonl": 1}}
    flags = small_flags({"a.jsonl": 3, "b.jsonl": 1, "c.jsonl": 0}, MIXTURE_STAGES=stages, NUM_TRAIN_STEPS=4)
    run = f"--job_log_dir={Path('run').absolute()}"
    assert command(*flags, run, "--fdl.CHECKPOINT_EVERY_N_STEPS=1").status == 0
    straight = rows("run")
    scores = command("eval", run, "--json").json
    by_source = scores["sets"]["held_out"]["sources"]
    assert {name: score["tokens"] for name, score in by_source.items()} == {"a.jsonl": 8, "b.jsonl": 4, "c.jsonl": 4}
    assert len({score["loss"] for score in by_source.values()}) == 3
    assert sum(x["loss"] * x["tokens"] for x in by_source.values()) / 16 == pytest.approx(straight[-1]["eval_loss"])
    assert scores["loss"] == pytest.approx(straight[-1]["eval_loss"])
    for name, score in by_source.items():
        assert straight[-1][f"eval/held_out/{name}/loss"] == pytest.approx(score["loss"])

    other_weights = command(run, "--fdl.TRAIN_DATA={'a.jsonl': 1, 'b.jsonl': 1, 'c.jsonl': 0}")
    assert other_weights.status == 2 and "carries on from its own place" in other_weights.err
    other_length = command(run, "--fdl.MAX_SEQ_LEN=8")
    assert other_length.status == 2 and "will repeat some data" in other_length.err.partition("--allow_config")[0]

    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("run")
        assert command(run, "--restore_checkpoint_step=1").status == 0
    assert [row["loss"] for row in rows("run")] == [row["loss"] for row in straight]


@pytest.mark.slow
def test_a_run_on_one_text_takes_a_second_source_and_repeats_none_of_the_first(text_file, monkeypatch):
    served, get_next = [], TextInput.get_next

    def noting(source):
        batch = get_next(source)
        if source.is_training:
            served[-1][source.get_state()["step"]] = [row.tobytes() for row in batch.labels]
        return batch

    def rows_of(steps, *flags):
        served.append({})
        outcome = command(*flags)
        assert outcome.status == 0 and "repeat" not in outcome.err, outcome.err
        return [row for step in steps for row in served[-1][step]]

    monkeypatch.setattr(TextInput, "get_next", noting)
    flags = [*small_flags(text_file), "--job_log_dir=run"]
    unchanged = rows_of(range(1, 7), *flags, "--job_log_dir=straight")
    before = rows_of((1, 2), *flags, "--fdl.NUM_TRAIN_STEPS=2")
    mixed = f"--fdl.TRAIN_DATA={ {'a.jsonl': 1, str(text_file): 3} }"
    after = rows_of(range(3, 7), *flags, mixed, "--allow_config_change")
    assert before + [row for row in after if row in unchanged] == unchanged[: 16 + 24]
    assert {f"eval/held_out/{name}/loss" for name in ("a.jsonl", text_file.name)} <= rows("run")[-1].keys()

    text_file.write_text(text_file.read_text() + "One more line.")
    edited = command(*flags, mixed)
    assert f"will repeat some data of {text_file.name}: the tokens" in edited.err.partition("--allow_config")[0]
    assert edited.status == 2 and "give only --job_log_dir" not in edited.err

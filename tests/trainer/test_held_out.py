"""A run's scores never count what it has trained on, however its data changes."""

import functools
import json
import os
from pathlib import Path

import pytest
from data_files import json_lines, text_input, write
from stored_runs import copy_of, flags, flags_to_resume

from rebec import ConfigError
from rebec.data.base import History
from rebec.trainer import held_out
from support import command, rows, small_flags


def sums(numbers):
    return json_lines({"prompt": f"{n}+1=", "completion": str(n + 1)} for n in numbers)


def train(data="ds", **knobs):
    outcome = command(*small_flags(data, NUM_TRAIN_STEPS=1, **knobs), "--job_log_dir=run")
    assert outcome.status == 0, outcome.err


def evaluate(*more):
    return command("eval", "--job_log_dir=run", "--json", *more)


def keys():
    return set(json.loads(Path("run/experiment", held_out.FILE).read_text())["keys"])


def is_refused(outcome, message):
    return outcome.status == 2 and message in outcome.err


def test_a_run_scores_what_it_held_out_after_its_data_has_changed():
    write("ds/b.jsonl", sums(range(400))), write("ds/c.jsonl", sums(range(400, 800)))
    train()
    first = keys()
    write("ds/a.jsonl", sums(range(1000, 3000)))
    assert len(first) == 8 and evaluate().json["loss"] == pytest.approx(rows("run")[-1]["eval_loss"], rel=1e-6)

    os.rename("ds/b.jsonl", "b.jsonl")
    assert is_refused(evaluate(), "no longer holds just the data that the run held out")
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=2", "--allow_config_change").status == 0
    assert set() < keys() < first


@pytest.mark.slow
def test_a_run_holds_out_the_same_blocks_after_its_records_were_damaged():
    write("ds/b.jsonl", sums(range(400)))
    train()
    first = keys()
    Path("run/experiment/spare.json").unlink()
    Path("run/experiment/run.json").write_text("")
    write("ds/a.jsonl", sums(range(1000, 3000)))
    resumed = command(*small_flags("ds", NUM_TRAIN_STEPS=2), "--job_log_dir=run", "--allow_config_change")
    assert "Resuming from step 1" in resumed.err and keys() == first and len(first) == 4


@pytest.mark.slow
def test_eval_refuses_what_the_run_has_trained_on():
    for name, start in {"train": 0, "val": 100, "test": 115}.items():
        write(f"ds/{name}.jsonl", sums(range(start, start + 20)))
    train(EVAL_DATA="ds/test.jsonl")
    assert evaluate().json["tokens"] == 20 * 4  # The five records that val.jsonl repeats were left out.
    some = f"--fdl.EVAL_DATA={write('some.jsonl', sums([115, 7, 300]))}"
    for outcome in (evaluate(some), command("--job_log_dir=run", some, "--allow_config_change")):
        assert is_refused(outcome, "trained on 1 of the records in EVAL_DATA, such as") and "line 2" in outcome.err
    assert is_refused(evaluate("--fdl.EVAL_DATA=None"), "has held out none of this data")
    assert is_refused(evaluate("--fdl.EVAL_DATA=ds/val.jsonl"), "has trained on")
    resumed = command("--job_log_dir=run", "--fdl.EVAL_DATA=ds/val.jsonl", "--allow_config_change")
    assert is_refused(resumed, "has trained on")
    later = write("ds/later.jsonl", sums([500]))
    assert evaluate(f"--fdl.EVAL_DATA={later}").json["tokens"] == 4
    os.rename("ds", "moved")
    assert is_refused(evaluate("--fdl.EVAL_DATA=moved/val.jsonl"), "or a copy of it")


@pytest.mark.slow
def test_a_lost_record_is_named_and_lets_no_training_file_be_scored():
    write("ds/a.jsonl", sums(range(200))), write("ds/b.jsonl", sums(range(200, 400)))
    train()
    file, first = Path("run/experiment", held_out.FILE), keys()
    trained, resume = "--fdl.EVAL_DATA=ds/a.jsonl", ("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=2")
    edited = json.dumps(json.loads(file.read_text()) | {"trained_files": []})
    for damage in (lambda: file.write_text(edited), lambda: file.write_text(""), file.unlink):
        damage()
        for outcome in (evaluate(trained), command(*resume)):
            assert is_refused(outcome, "held_out.json is missing or damaged")
    assert is_refused(evaluate(trained, "--allow_config_change"), "has trained on")
    assert command(*resume, "--allow_config_change").status == 0 and keys() == first
    assert is_refused(evaluate(trained), "has trained on")


def test_a_new_set_is_compared_with_the_rows_to_which_the_run_cut_its_examples():
    def examples(answers):
        return json_lines({"prompt": "?", "completion": answer} for answer in answers)

    def score(answer):
        source = text_input(write("new.jsonl", examples([answer])), seq_len=16)
        return training(seq_len=16).hold_out_for_scoring({"new": source}, History(record, "all", None))

    training = functools.partial(text_input, write("a.jsonl", examples(["12345678a"])), is_training=True)
    record = training(truncate=True).hold_out_for_training({}, None).record
    assert score("123456?8a") == []
    with pytest.raises(ConfigError, match="line 1 as TRUNCATE cut it at MAX_SEQ_LEN=8"):
        score("1234567?a")


@pytest.mark.slow
def test_a_run_of_release_1_scores_its_end_only_while_its_data_is_the_same(monkeypatch):
    run = copy_of("Adafactor", monkeypatch)
    assert command("eval", *flags(run), "--json").json["tokens"] == 10
    Path("sums.txt").write_text(Path("sums.txt").read_text()[:-100])
    assert is_refused(command("eval", *flags(run)), "To evaluate, set EVAL_DATA")
    resumed = command(*flags_to_resume(run), "--allow_config_change")
    assert resumed.status == 0 and "goes on without evaluation" in resumed.err
    assert is_refused(command("eval", *flags(run)), "To evaluate, set EVAL_DATA")

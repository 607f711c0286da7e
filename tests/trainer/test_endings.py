"""Every way that a run can end saves what is good, and has a true exit status."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from support import ROOT, command, one_weight, rows, steps_saved


def poison(monkeypatch, steps):
    monkeypatch.setenv("POISONED", " ".join(map(str, steps)))


@pytest.mark.parametrize(
    ("poisoned", "steps", "saved", "cause"),
    [
        ([step for step in range(200) if step % 20], 200, 21, "20 of the last 21 steps made no good update"),
        (range(25, 31), 30, 30, "has not been finite since step 25"),
    ],
)
def test_a_run_of_skipped_steps_saves_and_fails_each_time(monkeypatch, poisoned, steps, saved, cause):
    poison(monkeypatch, poisoned)
    outcome = command(*one_weight(steps))
    assert outcome.status == 1 and cause in outcome.err and steps_saved() == [saved] == [rows("run")[-1]["step"]]
    assert "--restore_checkpoint_step" not in outcome.err  # There is no step to go back to.
    assert command(*one_weight(steps)).status == 1


def test_skipped_steps_never_cost_the_last_good_checkpoint_and_the_run_can_recover(monkeypatch):
    flags = [*one_weight(40), "--fdl.CHECKPOINT_EVERY_N_STEPS=10", "--fdl.train.save_max_to_keep=1"]
    flags.append("--fdl.train.save_keep_interval_duration=None")
    poison(monkeypatch, range(11, 41))
    outcome = command(*flags)
    assert outcome.status == 1 and steps_saved() == [10, 20, 30] and "--restore_checkpoint_step=10 " in outcome.err
    poison(monkeypatch, [])
    assert command(*flags).status == 0 and steps_saved() == [40]


def test_steps_that_a_limit_skips_count_too():
    outcome = command(*one_weight(200), "--fdl.train.learner.skip_step_gradient_norm_value=1e-9")
    assert outcome.status == 1 and "exceeded skip_step_gradient_norm_value" in outcome.err


def test_weights_that_are_not_finite_are_never_saved():
    outcome = command(*one_weight(1), "--fdl.train.learner.optimizer.learning_rate=1e39")
    assert outcome.status == 1 and "weights are not finite at step 1" in outcome.err and steps_saved() == []


def test_an_input_that_ends_early_saves_and_fails_unless_the_run_has_no_length(monkeypatch):
    monkeypatch.setenv("LENGTH", "5")
    for _ in range(2):
        outcome = command(*one_weight(200))
        assert outcome.status == 1 and "ended at step 5 of 200" in outcome.err and steps_saved() == [5]
    assert command(*one_weight(5)).status == 0
    assert command(*one_weight(run="open"), "--json").json["step"] == 5


@pytest.mark.parametrize(
    ("place", "event", "status", "cause"),
    [
        ("IN_INPUT", "pipe", 1, "BrokenPipeError"),
        ("IN_HOOK", "exit", 1, "SystemExit"),
        ("IN_INPUT", "hup", 75, "Stopping"),
        ("IN_INPUT", "usr1", 75, "Stopping"),
    ],
)
def test_a_fault_in_the_users_code_and_a_signal_save_first(monkeypatch, place, event, status, cause):
    monkeypatch.setenv(place, event)
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    outcome = command(*one_weight(9))
    signal.signal(signal.SIGHUP, previous)
    assert outcome.status == status and cause in outcome.err and steps_saved() == [3]


def test_a_run_under_nohup_outlives_its_terminal(monkeypatch):
    monkeypatch.setenv("IN_INPUT", "hup")
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    outcome = command(*one_weight(9))
    signal.signal(signal.SIGHUP, previous)
    assert outcome.status == 0 and steps_saved() == [9]


@pytest.mark.slow
@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_a_dead_terminal_or_pipe_ends_no_run(connect):
    reader, writer = connect()
    line = [sys.executable, ROOT / "main.py", *one_weight(9), "--json"]
    with subprocess.Popen(line, stdout=writer, stderr=writer, env=os.environ | {"IN_INPUT": "print"}) as running:
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
    assert running.returncode == 0 and steps_saved() == [9]

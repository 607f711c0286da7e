"""When a process joins others, and when it runs alone. A stand-in takes the place of JAX's coordinator."""

import os
import pty
import subprocess
from unittest import mock

import jax
import pytest
from jax._src import distributed

from rebec import ConfigError
from rebec.cluster import membership
from rebec.core import accelerators, processes
from support import command

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "gpu1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}


@pytest.fixture
def initialize(monkeypatch):
    """It detects no cluster, and so the process carries on alone."""
    monkeypatch.setattr(jax.distributed, "initialize", stand_in := mock.Mock(side_effect=ValueError("Nothing.")))
    for name in ("SLURM_JOB_ID", "TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS"):
        monkeypatch.delenv(name, raising=False)
    return stand_in


def test_only_a_command_that_is_typed_in_sruns_shell_runs_alone():
    def member(stdin):
        with subprocess.Popen(["sleep", "600"], stdin=stdin) as task:
            try:
                return membership.from_slurm(STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(task.pid)})
            finally:
                task.kill()

    ends = pty.openpty()
    assert member(stdin=ends[1]) is None
    assert member(stdin=subprocess.PIPE).total == 4  # A step that was started from that shell.
    assert membership.from_slurm(STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(os.getpid())}).total == 4
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("platform", "variables", "joins"),
    [
        ("tpu", {}, True),
        ("tpu", {"TPU_HOST_BOUNDS": "2,2,1"}, True),
        ("tpu", {"TPU_HOST_BOUNDS": "2,2,1", "TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ("tpu", {"TPU_HOST_BOUNDS": "1,1,1", "MEGASCALE_NUM_SLICES": "2"}, True),
        ("gpu", {}, False),
    ],
)
def test_a_tpu_looks_for_its_pod_unasked(initialize, monkeypatch, platform, variables, joins):
    monkeypatch.setattr(accelerators, "expected_platform", lambda: platform)
    with mock.patch.dict(os.environ, variables):
        assert "Missing" in command("--exp=Missing").err
    assert initialize.called == joins


def test_a_job_that_was_asked_for_must_be_found(initialize):
    outcome = command("--exp=TinyMlp", "--multiprocess_gpu")
    assert outcome.status == 2 and "No cluster was detected: Nothing. Pass --server_addr" in outcome.err


def test_a_process_of_a_pod_that_has_not_joined_names_the_flag(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(ConfigError, match=r"one of 4, and has not joined the others\. Use jax\.distributed\.init"):
        processes.wait_for_all()


def test_a_process_goes_by_the_number_of_its_devices(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed.global_state, "process_id", 3)
    assert processes.number() == jax.process_index() == 0


@pytest.mark.parametrize(
    ("given", "flags"),
    [("--a=1", "--a=1 --xla_gpu_shard_autotuning=false"), ("--xla_gpu_shard_autotuning=true",) * 2],
)
def test_no_process_waits_for_anothers_autotuning(initialize, monkeypatch, given, flags):
    monkeypatch.setattr(accelerators, "expected_platform", lambda: "gpu")
    monkeypatch.setenv("XLA_FLAGS", given)
    membership.join_if_detected({})
    assert os.environ["XLA_FLAGS"] == flags

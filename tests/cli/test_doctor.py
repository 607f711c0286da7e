import os

from rebec.core import hardware
from rebec.core.hardware import Hardware
from rebec.layers.kernels import choice
from rebec.trainer.kernels import verdicts
from rebec.trainer.kernels.verdicts import Verdict
from support import command, process, small_flags


def test_it_checks_and_times_the_kernels_of_an_experiment(text_file):
    report = command("doctor", *small_flags(text_file, ICI_MESH_SHAPE=[1, 4, 4]), "--json").json
    assert report["ok"] and report["platform"] == "cpu" and report["advice"] == []
    kernels = {row["name"]: row for row in report["kernels"]}
    assert list(kernels) == [*choice.PORTABLE, *choice.FUSED]
    assert all(kernels[name]["ok"] and kernels[name]["seconds"] > 0 for name in choice.PORTABLE)
    assert (kernels["splash"]["ok"], kernels["splash"]["reason"]) == (False, "it needs a TPU")
    assert report["auto"] == {"float32, length 16, 4 heads of 4, causal, cap 50": "plain"}


def test_it_says_what_to_install_and_shows_no_secret(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: Hardware("gpu", "10.0"))
    monkeypatch.setattr(choice.load("tokamax"), "missing", lambda: "the extra")
    monkeypatch.setattr(verdicts, "_try_apart", lambda name, *_: Verdict(len(name) / 1000, lasts=False))
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    outcome = command("doctor")
    assert outcome.status == 1 and "For fused attention, install the extra." in outcome.out
    assert "cudnn      passed, 5.00 ms" in outcome.out and "cudnn      no: it has no logit cap" in outcome.out
    assert "would use blockwise." in outcome.out and "would use cudnn." in outcome.out
    assert "hf_secret" not in outcome.out


def test_it_finds_fault_with_a_named_kernel_that_training_would_refuse(text_file, monkeypatch):
    monkeypatch.setattr(verdicts, "_try_apart", lambda *_: Verdict(1.0, lasts=False))
    monkeypatch.setattr(verdicts, "_known", {})
    outcome = command("doctor", *small_flags(text_file, ATTENTION_KERNEL="splash"))
    assert outcome.status == 1 and "ATTENTION_KERNEL='splash' cannot serve" in outcome.out


def test_it_still_reports_when_jax_cannot_open_the_device():
    outcome = process("doctor", env=os.environ | {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": "-1"})
    assert outcome.status == 1, outcome.err
    assert "JAX computes on: nothing" in outcome.out and "jaxlib" in outcome.out and "JAX_PLATFORMS=cpu" in outcome.out

"""What only a GPU can show. Where there is one, none of this passes unless a fused kernel has really run."""

import importlib.util
import os
import shutil
import subprocess
import sys

import chex
import numpy as np
import pytest

import rebec
from rebec.core import accelerators
from rebec.layers.kernels import choice
from support import ROOT, process, rows, small_flags

HAS_GPU = shutil.which("nvidia-smi") and importlib.util.find_spec("jax_plugins")
ON_GPU = {**os.environ, "JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": ""}
SIZES = {"MODEL_DIMS": 256, "DIMS_PER_HEAD": 64, "MAX_SEQ_LEN": 512, "FPROP_DTYPE": "bfloat16"}
SIZES |= {"ATTEN_LOGIT_CAP": None}  # So that every GPU from Ampere on has a fused kernel for it.

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="It needs an NVIDIA GPU and the cuda extra.")


def test_every_fused_kernel_that_passes_its_trial_trains_as_the_plain_one(text_file):
    flags = small_flags(text_file, **SIZES)
    report = process("doctor", *flags, "--json", env=ON_GPU).json
    fused = [row["name"] for row in report["kernels"] if row["ok"] and row["name"] in choice.FUSED]
    assert fused, report
    for name in ("plain", *fused):
        outcome = process(*flags, f"--fdl.ATTENTION_KERNEL={name}", f"--job_log_dir={name}", env=ON_GPU)
        assert outcome.status == 0 and f"uses the {name} kernel" in outcome.err, outcome.err
        figures, expected = ([(row["loss"], row["grad_norm"]) for row in rows(run)] for run in (name, "plain"))
        np.testing.assert_allclose(figures, expected, rtol=0.02, err_msg=name)


def test_our_own_kernel_passes_its_tests_on_hopper():
    if accelerators.nvidia_gpus()[0].compute_capability != "9.0" or sys.version_info < (3, 12):
        pytest.skip("It needs a Hopper GPU and Python 3.12.")
    line = [sys.executable, "-m", "pytest", "-q", "tests/layers/kernels/test_flash.py"]
    done = subprocess.run(line, cwd=ROOT, env=ON_GPU, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_two_deterministic_runs_end_on_the_same_bits(text_file):
    uncached = ON_GPU | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for run in "ab":
        outcome = process(*small_flags(text_file, **SIZES), "--deterministic", f"--job_log_dir={run}", env=uncached)
        assert outcome.status == 0, outcome.err
    chex.assert_trees_all_equal(rebec.load("a")[1], rebec.load("b")[1])

import importlib.util
import os
import shutil
import subprocess
import sys

import chex
import pytest

import rebec
from support import ROOT, process, small_flags

HAS_GPU = shutil.which("nvidia-smi") and importlib.util.find_spec("jax_plugins")
ON_GPU = {**os.environ, "JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": ""}

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="It needs an NVIDIA GPU and the cuda extra.")


def test_the_kernels_pass_their_tests_on_the_gpu():
    subprocess.run([sys.executable, "-m", "pytest", "tests/layers/kernels"], cwd=ROOT, env=ON_GPU, check=True)


def test_two_deterministic_runs_end_on_the_same_bits(text_file):
    sizes = {"MODEL_DIMS": 256, "DIMS_PER_HEAD": 64, "MAX_SEQ_LEN": 512, "FPROP_DTYPE": "bfloat16"}
    uncached = ON_GPU | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for run in "ab":
        outcome = process(*small_flags(text_file, **sizes), "--deterministic", f"--job_log_dir={run}", env=uncached)
        assert outcome.status == 0, outcome.err
    chex.assert_trees_all_equal(rebec.load("a")[1], rebec.load("b")[1])

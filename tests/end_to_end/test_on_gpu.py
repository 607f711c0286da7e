import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT

HAS_GPU = shutil.which("nvidia-smi") and importlib.util.find_spec("jax_plugins")


@pytest.mark.skipif(not HAS_GPU, reason="It needs an NVIDIA GPU and the cuda extra.")
def test_the_kernels_pass_their_tests_on_the_gpu():
    on_gpu = {**os.environ, "JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-m", "pytest", "tests/layers/kernels"], cwd=ROOT, env=on_gpu, check=True)

"""Tests run on eight virtual CPU devices, and share one compilation cache."""

import gc
import importlib.metadata
import os
import tempfile
from pathlib import Path

# Through the environment, so that the processes that tests start have them too.
_CACHE = Path(tempfile.gettempdir(), f"rebec-tests-{os.getuid()}")
os.environ["XDG_CACHE_HOME"] = str(_CACHE)
os.environ["XDG_CONFIG_HOME"] = str(_CACHE / "config")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE / "compiled")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "32")  # As `runtime.use_cpu_devices` does.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Toy models spend their time compiling, so the compiler's slow passes are left out.
_XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Its older emitters compile in half the time.
    _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)

import jax
import pytest
from hypothesis import settings

import shape_checks

shape_checks.install()

gc.set_threshold(50_000)  # Tracing creates many objects, and a test process holds many more.
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Slurm's tests mostly wait, so they go first, while there are others to run beside them."""
    items.sort(key=lambda item: item.path.name != "test_slurm.py")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "counting.txt"
    path.write_text("".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(300)))
    return path


@pytest.fixture
def compilations():
    """The names of the programs that JAX compiles, or takes from its cache, in any thread."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)

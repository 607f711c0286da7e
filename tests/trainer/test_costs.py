"""What a step costs to compile and to hold, counted rather than timed."""

import os

import jax
import pytest

from rebec.core import hardware, runtime
from rebec.resolving.resolve import resolve
from support import process, small, small_flags


def lowered(text_file, **knobs):
    job = resolve(small(text_file, **knobs)).job
    program = job.program(job.sample_batch())
    return program.train_step.lower(program.abstract_state, program.abstract_batch)


@pytest.mark.parametrize("mesh", [[1, 1, 1], [1, 1, 4]])
def test_the_step_never_holds_all_the_logits(text_file, mesh):
    sizes = {"VOCAB_SIZE": 256_000, "MAX_SEQ_LEN": 4096, "BATCH_SIZE": 1, "DIMS_PER_HEAD": 16, "ICI_MESH_SHAPE": mesh}
    temporaries = lowered(text_file, **sizes).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 0.15 * (4096 * 256_000 * 4) / mesh[-1] + 4 * 4096**2 * 4  # The second term is attention's.


def test_48_repeated_layers_are_as_small_a_program_as_4(text_file):
    few, many = (lowered(text_file, NUM_LAYERS=n, USE_REPEATED_LAYER=True).as_text().count("\n") for n in (4, 48))
    assert many == pytest.approx(few, rel=0.01)


@pytest.mark.slow
def test_a_restart_takes_its_programs_from_the_users_cache(text_file, tmp_path):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}
    first, second = (process(*small_flags(text_file, NUM_TRAIN_STEPS=steps), env=environment) for steps in (1, 2))
    for program in ("train_step", "eval_step"):
        hit = f"cache hit for 'jit__{program}'"
        assert hit not in first.err and hit in second.err


def test_the_compiler_knows_our_gpu_options_and_a_users_own_win(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.Hardware("gpu", "9.0"))
    options = runtime.compiler_options(deterministic=True)
    assert options["xla_gpu_deterministic_ops"] and jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert set(options) - set(runtime.compiler_options(deterministic=True)) == {"xla_gpu_enable_triton_gemm"}

"""The choice of a kernel; and each fused kernel against the plain one, wherever it can run."""

import importlib.util
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rebec import experiments
from rebec.experiments.resolve import resolve
from rebec.layers import AttentionMask, context
from rebec.layers.kernels import attention, flash, hardware, tokamax_attention
from rebec.layers.weights import Survey
from rebec.trainer.program import Program
from support import experiment

HOPPER = hardware.Hardware("gpu", "9.0")
HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None
CAN_LOWER = {"tokamax": HAS_TOKAMAX, "pallas": jax.__version_info__ >= flash.OLDEST_JAX}


def operands(length=200, kv_heads=4, causal=True, dtype=jnp.bfloat16):
    """Packed rows that end in padding, with logits large enough for a cap of 5 to bite."""
    random = np.random.default_rng(0)
    segments = (1 + (random.random((2, length)) < 0.02).cumsum(axis=1)) * (np.arange(length) < length - 9)
    arrays = [random.standard_normal((2, length, heads, 64)).astype(dtype) for heads in (4, kv_heads, kv_heads)]
    return attention.Operands(*map(jnp.asarray, arrays), AttentionMask(jnp.asarray(segments), causal=causal))


@pytest.mark.parametrize(
    ("device", "changes", "reason"),
    [
        (hardware.Hardware("cpu", ""), {}, "it needs an NVIDIA GPU"),
        (hardware.Hardware("gpu", "8.0"), {}, "compute capability"),
        (HOPPER, {"bias": np.zeros((1, 4, 200, 200))}, "it cannot honour a bias"),
        (HOPPER, {"dropout": np.ones((2, 4, 200, 200))}, "it cannot honour attention dropout"),
        (HOPPER, {"mask": operands().mask.without_keys(np.zeros((2, 200)))}, "it cannot honour a mask beyond"),
        (HOPPER, operands(dtype=jnp.float32)._asdict(), "not float32"),
    ],
)
@pytest.mark.parametrize("kernel", ["auto", "pallas"])
def test_what_a_fused_kernel_cannot_honour_goes_to_the_plain_one(monkeypatch, device, changes, reason, kernel):
    monkeypatch.setattr(hardware, "current", lambda: device)
    with context.enter(survey=(survey := Survey())):
        jax.eval_shape(lambda x: attention.attend(x, kernel=kernel), operands()._replace(**changes))
    (report,) = survey.attention_kernels if kernel == "auto" else survey.notes
    assert "plain kernel" in report and reason in report


@pytest.mark.parametrize("kernel", CAN_LOWER)
@pytest.mark.parametrize(
    ("base", "shape"),
    [(experiments.TinyLm, (1, 1, 1)), (experiments.TinyPipelineLm, (2, 1, 2, 2))],
    ids=["one", "many"],
)
def test_a_step_with_a_fused_kernel_lowers_for_cuda(monkeypatch, kernel, base, shape):
    if not CAN_LOWER[kernel]:
        pytest.skip("It needs the cuda extra's libraries.")
    monkeypatch.setattr(hardware, "current", lambda: HOPPER)
    if kernel == "tokamax":
        h100 = mock.Mock(platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100", core_count=132)
        monkeypatch.setattr("tokamax._src.gpu_utils.backend.get_default_device", lambda: h100)
    knobs = {"DIMS_PER_HEAD": 64, "FPROP_DTYPE": "bfloat16", "MAX_SEQ_LEN": 200, "ATTENTION_KERNEL": kernel}
    job = resolve(experiment(base, **knobs)).job.on_mesh(shape)
    program = Program(job.task, job.abstract_mesh, job.sample_batch())
    assert program.inventory.attention_kernels == [f"Attention uses the fused {kernel} kernel."]
    traced = program.train_step.trace(program.abstract_state, program.abstract_batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "x200x200xf32" not in text


@pytest.mark.parametrize("module", [tokamax_attention, flash])
@pytest.mark.parametrize(("causal", "cap", "kv_heads"), [(True, 5.0, 4), (False, 5.0, 2), (True, None, 1)])
def test_a_fused_kernel_matches_the_plain_one_in_float32(module, causal, cap, kv_heads):
    # Without a GPU, Tokamax runs a reference of its own, which still tests what is asked of it.
    if module.unsupported(jnp.bfloat16, 64, hardware.current().compute_capability) and not (
        module is tokamax_attention and HAS_TOKAMAX
    ):
        pytest.skip("It needs a Hopper GPU and the cuda extra.")
    *qkv, mask, _, _ = operands(600, kv_heads, causal)

    def fused(*qkv):
        return module.flash_attention(*qkv, mask.segments, causal=causal, cap=cap)

    def plain(*qkv):
        with jax.default_matmul_precision("highest"):
            return attention.attend(attention.Operands(*qkv, mask), kernel="plain", cap=cap)

    def output_and_gradients(attend, dtype):
        output, backward = jax.vjp(attend, qkv[0].astype(dtype) / 2, *(x.astype(dtype) for x in qkv[1:]))
        return output, *backward(qkv[0].astype(dtype))

    run = jax.jit(output_and_gradients, static_argnums=(0, 1))
    for actual, expected in zip(run(fused, jnp.bfloat16), run(plain, jnp.float32), strict=True):
        assert np.linalg.norm(np.float32(actual) - expected) < 0.015 * np.linalg.norm(expected)

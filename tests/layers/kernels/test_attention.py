"""Which kernel can serve what, and the trial that a fused one must pass."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rebec.core import hardware
from rebec.core.hardware import Hardware
from rebec.layers import AttentionMask, context
from rebec.layers.kernels import attention, blockwise, choice, cudnn, plain, segments, splash, trial
from rebec.layers.kernels.operands import Case, Operands

CPU, TPU = Hardware("cpu", ""), Hardware("tpu", "")
T4, A100, L4, H100, B200, RTX_5090 = (Hardware("gpu", x) for x in ("7.5", "8.0", "8.9", "9.0", "10.0", "12.0"))
CAPPED = Case("bfloat16", 2048, 16, 16, 128, causal=True, cap=50.0)
LLAMA = Case("bfloat16", 2048, 12, 2, 64, causal=True)


@pytest.mark.parametrize(
    ("device", "case", "names"),
    [
        (H100, CAPPED, "tokamax pallas"),
        (H100, LLAMA, "tokamax cudnn pallas"),
        (H100, LLAMA._replace(window=512), "tokamax cudnn"),
        (H100, LLAMA._replace(dtype="float32"), "tokamax"),
        (H100, LLAMA._replace(extras=("a bias",)), ""),
        (H100, LLAMA._replace(length=65536), "tokamax cudnn pallas"),
        (A100, LLAMA._replace(length=65536), ""),  # Both would need a dense mask.
        (B200, CAPPED, "tokamax"),
        *((device, CAPPED, "") for device in (A100, L4, RTX_5090)),  # Triton's backward pass has no cap.
        *((device, LLAMA, "tokamax cudnn") for device in (A100, L4, B200, RTX_5090)),
        *((device, LLAMA, "") for device in (CPU, T4, Hardware("gpu", "gfx942"))),
        (TPU, CAPPED, "splash"),
    ],
)
def test_only_kernels_that_can_serve_are_offered(device, case, names):
    assert [name for name in choice.FUSED if not choice.obstacle(name, case, device)] == names.split()


def test_auto_takes_a_fused_kernel_only_once_it_is_proved(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: TPU)
    x = jnp.zeros((1, 128, 2, 64))
    operands = Operands(x, x, x, AttentionMask(jnp.ones((1, 128), int)))

    def is_fused(proved):
        with context.enter(kernels=proved):
            return "pallas_call" in str(jax.make_jaxpr(lambda operands: attention.attend(operands))(operands))

    assert not is_fused({})
    assert not is_fused({Case.of(operands, 50.0, None): "splash"})
    assert is_fused({Case.of(operands, None, None): "splash"})


@pytest.fixture
def few_tokens(monkeypatch):
    monkeypatch.setattr(trial, "_CPU_TOKENS", 1)


SMALL = Case("bfloat16", 200, 4, 2, 32, causal=True, window=40, cap=50.0)


@pytest.mark.parametrize("case", [SMALL, SMALL._replace(causal=False, cap=None, dtype="float32")], ids=str)
def test_splash_passes_its_trial_in_the_interpreter(case, few_tokens):
    assert trial.run(splash, case, {}) > 0


def _with_gradient_times(x, factor):
    return x * factor - jax.lax.stop_gradient(x * factor - x)


FAULTS = {
    "no cap": lambda x, case: plain.attend(x, case._replace(cap=None)),
    "no segments": lambda x, case: plain.attend(x._replace(mask=x.mask.replace(segments=0 * x.mask.segments)), case),
    "a window off by one": lambda x, case: plain.attend(x._replace(mask=x.mask.replace(window=41)), case),
    "heads paired wrongly": lambda x, case: plain.attend(x._replace(key=jnp.tile(x.key, (1, 1, 2, 1))), case),
    "a gradient 3% off": lambda x, case: plain.attend(x._replace(value=_with_gradient_times(x.value, 1.03)), case),
    "one token wrong": lambda x, case: plain.attend(x, case).at[1, 150, 3].set(0),
    "NaN": lambda x, case: plain.attend(x, case).at[0, 0].set(jnp.nan),
    "runs for segments": lambda x, case: plain.attend(
        x._replace(mask=x.mask.replace(segments=segments.run_starts(x.mask.segments).cumsum(axis=1))), case
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_finds_a_small_fault(fault, few_tokens):
    with pytest.raises(trial.WrongResultError):
        trial.run(types.SimpleNamespace(attend=FAULTS[fault]), SMALL._replace(dtype="float32"), {})


def test_rounding_to_bfloat16_is_far_from_failing_a_trial(monkeypatch, few_tokens):
    monkeypatch.setattr(trial, "_WHOLE_ERROR", trial._WHOLE_ERROR / 3)
    monkeypatch.setattr(trial, "_LOCAL_ERROR", trial._LOCAL_ERROR / 3)
    assert trial.run(blockwise, SMALL, {}, must_repeat=True) > 0


@pytest.mark.parametrize(
    ("ids", "is_fused"),
    [([1, 1, 2, 2, 0, 0], True), ([0, 7, 7, 3, 3, 3], True), ([1, 1, 0, 0, 1, 1], False), ([1, 2, 3, 4, 4, 4], False)],
)
def test_a_kernel_that_takes_runs_gets_no_gap_and_not_too_many(ids, is_fused):
    ones = jnp.ones((2, 6, 1, 2))
    operands = Operands(ones, ones, ones, AttentionMask(jnp.array([[1] * 6, ids])))
    output = segments.by_runs(lambda x: 0 * x.query, operands, Case.of(operands, None, None), most_runs=3)
    np.testing.assert_allclose(output, 0 if is_fused else 1, atol=1e-6)


def test_cudnn_gets_the_starts_of_segments_and_no_end():
    offsets, sizes = cudnn.offsets_and_sizes(jnp.array([[1, 1, 2, 0, 0, 0], [1, 1, 1, 1, 1, 1]]), most_runs=3)
    assert offsets.tolist() == [[0, 2, 3, -1], [0, -1, -1, -1]]
    assert sizes.tolist() == [[2, 1, 3], [6, -1, -1]]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 2])
def test_tokamax_gets_the_range_of_keys_that_the_mask_allows(causal, window):
    mask = AttentionMask(jnp.array([[4, 4, 4, 1, 2, 2, 2, 2, 0, 0]]), causal=causal, window=window)
    first, stop = segments.visible_keys(mask)
    np.testing.assert_array_equal(
        (first[0, :, None] <= np.arange(10)) & (np.arange(10) < stop[0, :, None]), mask.allowed()[0, 0]
    )

"""The training step compiles, at its real widths, for accelerators that this machine lacks."""

import re

import absent_devices
import jax
import pytest

from rebec import experiments
from rebec.core import hardware
from support import experiment

pytestmark = pytest.mark.cuda


def one_layer(model, devices, kernel="auto"):
    mesh = [1, devices, 1]
    return experiment(model, NUM_LAYERS=1, BATCH_SIZE=8, MAX_SEQ_LEN=1536, ICI_MESH_SHAPE=mesh, ATTENTION_KERNEL=kernel)


def test_rebec_and_tokamax_see_the_absent_device_and_then_the_real_one():
    from tokamax._src import gpu_utils

    with absent_devices.assumed("b200"):
        assert (hardware.current().platform, hardware.current().compute_capability) == ("gpu", "10.0")
        assert gpu_utils.is_sm100()
    assert hardware.current().platform == jax.devices()[0].platform == "cpu"
    assert not gpu_utils.is_sm100()


DEFAULT, LLAMA = experiments.TransformerLmSpmdAdafactor, experiments.Llama
MOSAIC, TRITON, CUDNN = "mosaic_gpu", "gpu.triton", "__cudnn$fmha"


@pytest.mark.parametrize(
    ("model", "device", "count", "kernel", "call"),
    [
        (DEFAULT, "h100", 1, "pallas", MOSAIC),
        (LLAMA, "h100", 1, "cudnn", CUDNN),
        *((model, "h100", 8, "auto", MOSAIC) for model in (DEFAULT, LLAMA)),
        *((model, "b200", 1, "auto", MOSAIC) for model in (DEFAULT, LLAMA)),
        *((DEFAULT, device, 1, "auto", None) for device in ("a100", "l4")),  # No fused kernel has a cap there.
        (LLAMA, "a100", 1, "auto", TRITON),
        (LLAMA, "l4", 1, "cudnn", CUDNN),
    ],
)
def test_the_step_compiles_for_a_gpu(model, device, count, kernel, call):
    step = absent_devices.compile_step(one_layer(model, count, kernel), device, count)
    assert "__cublas" in step.hlo and "__triton_gemm" not in step.hlo  # As runtime.compiler_options asks.
    assert [each for each in (MOSAIC, TRITON, CUDNN) if each in step.hlo] == ([call] if call else [])
    assert ("all-gather" in step.hlo) == (count > 1)
    assert not re.search(r"\[\d+,(12|16),1536,1536]", step.hlo)  # No [B, N, T, T] logits.
    if device == "h100" or not call:  # Nor a dense mask.
        assert not re.search(r"pred\[\d+,(1,)?1536,1536]", step.hlo)
    assert 0 < step.argument_bytes + step.temporary_bytes < absent_devices.DEVICES[device].memory


@pytest.mark.parametrize(("kernel", "call", "count"), [("tokamax", "mosaic_gpu_v2", 3), ("cudnn", CUDNN, 2)])
def test_a_policy_that_keeps_the_projections_runs_a_fused_kernel_once(kernel, call, count):
    knobs = {"NUM_LAYERS": 2, "USE_REPEATED_LAYER": True, "CHECKPOINT_POLICY": "SAVE_DOT_EXCEPT_LOGITS"}
    hlo = absent_devices.compile_step(experiment(LLAMA, **knobs, MAX_SEQ_LEN=512, ATTENTION_KERNEL=kernel), "h100").hlo
    assert hlo.count(f'custom_call_target="{call}') == count


def test_a_pipeline_compiles_with_a_fused_kernel():
    knobs = {"NUM_LAYERS": 2, "NUM_STAGES": 2, "BATCH_SIZE": 16, "MAX_SEQ_LEN": 1024, "ICI_MESH_SHAPE": [2, 1, 2, 2]}
    pipeline = experiment(experiments.TransformerLmSpmdPipelineAdafactor, **knobs, ATTENTION_KERNEL="tokamax")
    hlo = absent_devices.compile_step(pipeline, "h100", 8).hlo
    assert MOSAIC in hlo and "collective-permute" in hlo


@pytest.mark.parametrize("model", [DEFAULT, LLAMA])
def test_the_step_lowers_for_a_tpu(model):
    with absent_devices.assumed("tpu-v5e", 4) as machine:
        text = machine.lower(machine.program(one_layer(model, 4))).as_text()
    assert "mhlo.num_partitions = 4" in text and "tpu_custom_call" in text and "splash" in text
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert any("xbf16>) ->" in line for line in products)  # On a CPU, all operands would be widened.

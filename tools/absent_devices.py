"""Compiles a training step for NVIDIA GPUs that the machine lacks, and lowers one for a TPU.

    step = absent_devices.compile_step(experiment, "h100", 8)
    with absent_devices.assumed("tpu-v5e", 4) as machine:
        lowered = machine.lower(machine.program(experiment))

A GPU needs the wheels of the `cuda` extra, but no driver. A TPU needs nothing, and libtpu is
never loaded. Nothing that is compiled here can run. XLA's and Mosaic's kernels are compiled down to machine code.
Calls of cuBLAS and cuDNN stay calls: those libraries plan them only on a GPU, and may still refuse one there.
"""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import cloudpickle
import jax
import jax.extend
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from rebec.core import hardware
from rebec.core.mesh import Devices
from rebec.experiments import BaseExperiment
from rebec.layers.kernels import choice
from rebec.pax import device_counts
from rebec.resolving.resolve import resolve
from rebec.trainer.program import Program

KIB, MIB, GIB = 2**10, 2**20, 2**30
_TRITON = "jax._src.pallas.triton.gpu_info"  # From jax 0.11, it looks the GPU up by its name.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A GPU in NVIDIA's published figures. It stands in for a `jax.Device`, so fields have the names of that one's."""

    device_kind: str
    compute_capability: str
    core_count: int  # Streaming multiprocessors.
    lanes_per_core: int  # For float32.
    threads_per_core: int
    shared_memory_per_core: int
    clock_ghz: float
    l2_cache: int
    memory: int
    memory_rate: float  # In bytes per second.
    platform = "gpu"

    @property
    def shared_memory_per_block_optin(self) -> int:
        return self.shared_memory_per_core - KIB  # CUDA reserves the rest.

    def target_config(self) -> str:
        """The GPU as XLA's GpuTargetConfigProto, in text."""
        major, minor = self.compute_capability.split(".")
        cuda, cudnn = _version("nvidia-cuda-runtime"), _version("nvidia-cudnn-cu13")
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.device_kind}"
            gpu_device_info {{
                name: "{self.device_kind}"
                driver_version: "{cuda}"
                runtime_version: "{cuda}"
                compile_time_toolkit_version: "{cuda}"
                dnn_version: "{cudnn}"
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                core_count: {self.core_count}
                fpus_per_core: {self.lanes_per_core}
                clock_rate_ghz: {self.clock_ghz}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: {self.threads_per_core}
                registers_per_block_limit: {64 * KIB}
                registers_per_core_limit: {64 * KIB}
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: {2**16 - 1}
                block_dim_limit_z: {2**16 - 1}
                shared_memory_per_block: {48 * KIB}
                shared_memory_per_block_optin: {self.shared_memory_per_block_optin}
                shared_memory_per_core: {self.shared_memory_per_core}
                l2_cache_size: {self.l2_cache}
                device_memory_size: {self.memory}
                memory_bandwidth: {int(self.memory_rate)}
            }}
        """


@dataclasses.dataclass(frozen=True)
class Tpu:
    device_kind: str
    num_cores: int
    platform = "tpu"


DEVICES: dict[str, Gpu | Tpu] = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", "8.0", 108, 64, 2048, 164 * KIB, 1.41, 40 * MIB, 80 * GIB, 2.039e12),
    "l4": Gpu("NVIDIA L4", "8.9", 58, 128, 1536, 100 * KIB, 2.04, 48 * MIB, 22 * GIB, 0.3e12),
    "h100": Gpu("NVIDIA H100 80GB HBM3", "9.0", 132, 128, 2048, 228 * KIB, 1.98, 50 * MIB, 80 * GIB, 3.35e12),
    "b200": Gpu("NVIDIA B200", "10.0", 148, 128, 2048, 228 * KIB, 1.965, 126 * MIB, 179 * GIB, 7.7e12),
    "tpu-v5e": Tpu("TPU v5 lite", 1),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """One node of like devices. Use it only within the `assumed` block that gave it."""

    device: Gpu | Tpu
    count: int

    def mesh(self, shape: Sequence[int], axis_names: Sequence[str]) -> Mesh | AbstractMesh:
        axis_types = (AxisType.Auto,) * len(shape)
        if isinstance(self.device, Tpu):
            kind = AbstractDevice(self.device.device_kind, self.device.num_cores, self.device.platform)
            return AbstractMesh(tuple(shape), tuple(axis_names), axis_types, abstract_device=kind)
        topology = topologies.get_topology_desc(
            self.device.device_kind, "cuda", target_config=self.device.target_config(), topology=f"1x1x{self.count}"
        )
        return Mesh(np.reshape(topology.devices, shape), tuple(axis_names), axis_types)

    def program(self, experiment: BaseExperiment) -> Program:
        """The experiment's program on all of the devices, as if every attention kernel had passed its trial."""
        devices = Devices(self.count)
        job = resolve(experiment, devices=devices).job
        with device_counts.assumed(devices):
            batch = job.sample_batch()
        program = Program(job.task, self.mesh(job.mesh_shape, job.axis_names), batch)
        cases = program.inventory.attention_cases
        program.model.kernels = {case: choice.expected(asked, case, hardware.current()) for case, asked in cases}
        return program

    def lower(self, program: Program) -> jax.stages.Lowered:
        traced = program.train_step.trace(program.abstract_state, program.abstract_batch)
        return traced.lower(lowering_platforms=("tpu" if isinstance(self.device, Tpu) else "cuda",))


class CompiledStep(NamedTuple):
    hlo: str  # After all optimisations.
    argument_bytes: int  # On each device.
    temporary_bytes: int


@contextlib.contextmanager
def assumed(name: str, count: int = 1) -> Iterator[Machine]:
    """Has JAX's public functions report these devices, and so Rebec, Tokamax and Mosaic. Arrays stay on the CPU."""
    device = DEVICES[name]
    capability = float(device.compute_capability) if isinstance(device, Gpu) else 0
    has_table = importlib.util.find_spec(_TRITON) is not None
    with (
        mock.patch.multiple(
            jax,
            devices=lambda *_, **__: [device] * count,
            local_devices=lambda *_, **__: [device] * count,
            default_backend=lambda: device.platform,
        ),
        mock.patch.object(jax.extend.backend, "get_default_device", lambda: device),
        mock.patch(f"{_TRITON}.get_device_kind", lambda: device.device_kind) if has_table else contextlib.nullcontext(),
        mock.patch.multiple(  # JAX's binding of cuDNN asks the real back end.
            fused_attention_stablehlo,
            check_compute_capability=lambda wanted: capability >= float(wanted),
            is_cuda_compute_capability_equal=lambda wanted: capability == float(wanted),
        ),
    ):
        yield Machine(device, count)


def compile_step(experiment: BaseExperiment, name: str, count: int = 1) -> CompiledStep:
    """Compiles in a new process, because Mosaic assembles all kernels of a process for the first GPU that it meets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile_step, cloudpickle.dumps(experiment), name, count).result()


def _compile_step(pickled_experiment: bytes, name: str, count: int) -> CompiledStep:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Only a GPU could load an entry.
    with assumed(name, count) as machine:
        lowered = machine.lower(machine.program(cloudpickle.loads(pickled_experiment)))
        compiled = lowered.compile({"xla_gpu_autotune_level": 0})  # Tuning would run kernels.
    memory = compiled.memory_analysis()
    return CompiledStep(compiled.as_text(), memory.argument_size_in_bytes, memory.temp_size_in_bytes)


def _version(package: str) -> str:
    return ".".join(importlib.metadata.version(package).split(".")[:3])

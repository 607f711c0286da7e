"""Meshes of TPU slices and of GPU pods, made from stand-in devices."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from rebec.core import mesh as meshes
from rebec.core.mesh import Devices
from rebec.resolving.resolve import resolve
from support import experiment


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    process_index: int
    slice_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


@pytest.fixture
def use(monkeypatch):
    def use(devices):
        monkeypatch.setattr(jax, "devices", lambda: devices)
        monkeypatch.setattr(jax, "device_count", lambda: len(devices))
        monkeypatch.setattr(jax, "process_count", lambda: len({device.process_index for device in devices}))
        monkeypatch.setattr(meshes, "Mesh", lambda grid, *_: grid)

    return use


def tpus(kind, chips, slices):
    places = itertools.product(range(slices), *map(range, chips[::-1]), range(2 if kind == "TPU7x" else 1))
    return [Device(n, "tpu", kind, n // 4, part, (x, y, z), core) for n, (part, z, y, x, core) in enumerate(places)]


def gpus(hosts_of_processes, each):
    places = [(process, host) for process, host in enumerate(hosts_of_processes) for _ in range(each)]
    return [Device(n, "gpu", "NVIDIA H100", process, host) for n, (process, host) in enumerate(places)]


def table(grid, field):
    return np.vectorize(lambda device: getattr(device, field))(grid)


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize(
    ("kind", "chips"),
    [
        ("TPU v5 lite", (4, 4, 1)),
        ("TPU v5 lite", (8, 8, 1)),
        ("TPU v6 lite", (4, 8, 1)),
        ("TPU v4", (2, 2, 4)),
        ("TPU v5", (2, 4, 4)),
        ("TPU7x", (2, 4, 4)),
    ],
)
def test_every_mesh_fits_a_tpu_slice(use, kind, chips, slices):
    use(devices := tpus(kind, chips, slices))
    sizes = [2**power for power in range(7)]
    for shape in (shape for shape in itertools.product(sizes, repeat=3) if np.prod(shape) == len(devices)):
        grid = meshes.create(shape, meshes.AXIS_NAMES)
        assert grid.shape == shape and set(grid.flat) == set(devices)


@pytest.mark.parametrize("is_launched", [True, False])
def test_three_pods_on_two_hosts_are_three_nodes(use, monkeypatch, is_launched):
    use(gpus([0, 1, 0], each=2))
    monkeypatch.setenv("REBEC_NUM_NODES", "3" if is_launched else "")
    assert Devices.at_hand() == Devices(6, 3, 3)
    assert table(meshes.create([1, 3, 2], meshes.AXIS_NAMES), "process_index").tolist() == [[[0, 0], [1, 1], [2, 2]]]


@pytest.mark.parametrize("is_launched", [True, False])
def test_two_pods_on_one_host_get_the_mesh_that_launch_checked(use, monkeypatch, is_launched):
    one_pod = experiment(ICI_MESH_SHAPE=[1, 4, 1])
    checked = resolve(one_pod, devices=Devices(8, 2, 2)).job
    use(gpus([0, 0], each=4))
    monkeypatch.setenv("REBEC_NUM_NODES", "2" if is_launched else "")
    job = resolve(one_pod).job
    assert job.mesh_shape == checked.mesh_shape == [2, 4, 1]
    assert table(job.mesh, "process_index")[..., 0].tolist() == [[0] * 4, [1] * 4]


def test_with_a_task_for_each_gpu_a_node_is_still_a_host(use, monkeypatch):
    use(gpus([0, 1, 0, 1], each=1))
    monkeypatch.setenv("REBEC_NUM_NODES", "2")
    assert Devices.at_hand() == Devices(4, 2, 4)
    assert table(meshes.create([2, 1, 2], meshes.AXIS_NAMES), "slice_index").tolist() == [[[0, 0]], [[1, 1]]]


def test_a_rank_without_a_mapping_shards_its_rows_like_the_other_ranks():
    mapping = {"map_0d": (), "map_1d": None, "map_2d": ("data", "mdl")}
    assert meshes.batch_spec([8], mapping, meshes.AXIS_NAMES) == jax.P("data")
    assert meshes.batch_axes({"map_1d": None}, meshes.AXIS_NAMES) == ("replica", "data")

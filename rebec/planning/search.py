"""Tries every mesh that would run, each with its best recipe."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from rebec.core import sharding
from rebec.core.hardware import Hardware
from rebec.core.mesh import Devices
from rebec.layers.checkpoint_policy import AutodiffCheckpointType as Policy
from rebec.planning import costs, recipes
from rebec.planning.costs import Estimate
from rebec.planning.placement import Placement
from rebec.planning.recipes import Recipe
from rebec.planning.workload import Workload

MOST_DEVICES = 2**16  # Where the search for a number that fits gives up.


def first_choice(work: Workload, hardware: Hardware, devices: Devices) -> list[int]:
    """The best mesh for the experiment's own recipe. It has fewer devices only if none that has all would run."""
    for count in range(devices.count, 1, -1):
        if ranking := rank(work, hardware, Devices(count, math.gcd(count, devices.nodes))):
            return ranking[0].mesh
    return [1] * len(work.axis_names)


def rank(
    work: Workload, hardware: Hardware, devices: Devices, free: Collection[str] = (), only: Sequence[int] = ()
) -> list[Estimate]:
    """Those that fit, fastest first, then the rest, smallest first. `free` names the parts of a recipe to choose."""
    estimates = [each for mesh in meshes(work, devices, only) if (each := _best(work, hardware, mesh, free))]
    # An axis that splits nothing only repeats work, so it gets no more devices than the others cannot use.
    used = {*work.batch_axes, *(axis for array in work.weights for axis in array.axes)}

    def repeats(estimate: Estimate) -> int:
        return math.prod(size for axis, size in zip(work.axis_names, estimate.mesh, strict=True) if axis not in used)

    least = min(map(repeats, estimates), default=1)
    # Meshes with the same figures differ only in axes that the model does not tell apart.
    distinct = {each[1:]: each for each in reversed(estimates) if repeats(each) == least}
    return sorted(distinct.values(), key=_merit)


def fewest_devices(
    work_on: Callable[[Devices], Workload], hardware: Hardware, node_size: int, free: Collection[str]
) -> Estimate | None:
    """The best plan for the first number of devices on which one fits. The batch may grow with the devices."""
    within_a_node = (Devices(count) for count in _ladder(node_size - 1))
    whole_nodes = (Devices(nodes * node_size, nodes) for nodes in _ladder(MOST_DEVICES // node_size))
    for devices in itertools.chain(within_a_node, whole_nodes):
        work = work_on(devices)
        leanest = recipes.policies(work, free)[-1]
        for mesh in meshes(work, devices):
            has_room = mesh.bytes(work.weights) + mesh.bytes(work.optimizer) < hardware.usable_memory
            if has_room and any(each.fits for each in _estimates(work, hardware, mesh, free, leanest)):
                return rank(work, hardware, devices, free)[0]
    return None


def meshes(work: Workload, devices: Devices, only: Sequence[int] = ()) -> Iterator[Placement]:
    """All that would run."""
    for shape in [only] if only else _shapes(devices.count, len(work.axis_names)):
        if not obstacle(work, mesh := Placement(shape, work.axis_names, devices.nodes)):
            yield mesh


def obstacle(work: Workload, mesh: Placement) -> str | None:
    """Why the trainer would refuse this mesh, whatever the recipe."""
    stack = work.stack
    if work.rows % (ways := mesh.ways(work.batch_axes)) or not work.rows:
        return f"a batch of {work.rows:,} rows cannot be split {ways:,} ways, over {' and '.join(work.batch_axes)}"
    if stack.pipeline and stack.pipeline.num_stages % (ways := mesh.ways(stack.stage_axes)):
        return f"NUM_STAGES={stack.pipeline.num_stages} cannot be spread over {ways:,} devices"
    for array in (matrix.array for matrix in work.matrices if matrix.is_3d):
        for size, entry in zip(array.shape, array.spec, strict=True):
            if size % (ways := mesh.ways(sharding.axes_of(entry))):
                return f"3D sharding cannot split a dimension of {size:,} evenly {ways:,} ways"
    if work.rows % (ways := _row_ways(work, mesh)):
        return f"a batch of {work.rows:,} rows cannot be split {ways:,} ways"
    return None


def _best(work: Workload, hardware: Hardware, mesh: Placement, free: Collection[str]) -> Estimate | None:
    """None if no recipe leaves every device whole rows."""
    tried = (_estimates(work, hardware, mesh, free, policy) for policy in recipes.policies(work, free))
    return min(itertools.chain(*tried), key=_merit, default=None)


def _estimates(
    work: Workload, hardware: Hardware, mesh: Placement, free: Collection[str], policy: Policy | None
) -> list[Estimate]:
    """With the least accumulation that fits, since more is only slower. If none does, with the least and the most."""
    groups = list(recipes.microbatchings(work, free, _row_ways(work, mesh)))

    @functools.cache
    def estimates(index: int) -> list[Estimate]:
        return [costs.estimate(work, hardware, mesh, Recipe(policy, *each)) for each in groups[index]]

    def fits(index: int) -> bool:
        return any(each.fits for each in estimates(index))

    if not groups or fits(0):  # On its own, since any more accumulation needs room for a second gradient.
        return estimates(0) if groups else []
    return estimates(0) + estimates(bisect.bisect_left(range(len(groups) - 1), True, key=fits))


def _row_ways(work: Workload, mesh: Placement) -> int:
    """What the rows of a microbatch must be a multiple of. In 3D, each axis of a weight takes its turn on the rows."""
    groups = {tuple(axis for axis in work.batch_axes if axis not in work.stack.stage_axes)}
    for matrix in (matrix for matrix in work.matrices if matrix.is_3d):
        groups |= {(*matrix.row_axes, axis) for axis in matrix.array.axes}
    return math.lcm(*(mesh.ways(set(axes)) for axes in groups))


def _merit(estimate: Estimate) -> tuple[bool, float]:
    return not estimate.fits, estimate.step_s if estimate.fits else estimate.total_bytes


def _shapes(devices: int, axes: int) -> Iterator[Sequence[int]]:
    if axes == 1:
        yield [devices]
    else:
        yield from ([size, *rest] for size in recipes.divisors(devices) for rest in _shapes(devices // size, axes - 1))


def _ladder(most: int) -> Iterator[int]:
    """Every number up to 16, and from there eight to each doubling."""
    numbers = (top << shift for shift in itertools.count() for top in range(8 if shift else 1, 16))
    return itertools.takewhile(lambda number: number <= most, numbers)

"""`rebec plan`: the meshes for a number and kind of devices, best first, from shapes alone."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rebec.cli.invocation import Invocation, Output
from rebec.cli.plan.text import MEMORY, TRAFFIC, as_text, commas, seconds
from rebec.core import hardware
from rebec.core.errors import ConfigError
from rebec.core.hardware import Hardware
from rebec.core.memory import in_units
from rebec.core.mesh import Devices
from rebec.layers.kernels import choice
from rebec.planning import costs, recipes, search
from rebec.planning.costs import Estimate
from rebec.planning.placement import Placement
from rebec.planning.workload import Workload
from rebec.resolving import device_defaults
from rebec.resolving.recipe_flags import Levers
from rebec.resolving.resolve import draft
from rebec.resolving.target import open_experiment
from rebec.trainer import TextInput


def run(invocation: Invocation) -> Output:
    flags, mesh = invocation.flags, next(iter(invocation.flags.mesh), None)
    kind = hardware.named(flags.device) if flags.device else hardware.DEFAULT
    devices = _devices(flags.devices or flags.cpu_devices, flags.gpus_per_node, kind)
    with devices.assumed(), open_experiment(invocation.request) as (given, overrides, _):
        overrides = dataclasses.replace(overrides, mesh=mesh or "auto")
        experiment, job = draft(given, overrides, flags.cache_dir, False, devices)
        if job.mesh_shape and (size := math.prod(job.mesh_shape)) != devices.count:
            raise ConfigError(f"--mesh={mesh} has {size:,} devices, not {devices.count:,}. Change either.")
        job = device_defaults.with_dtype(job, experiment, overrides, kind.has_bfloat16)
        job = device_defaults.with_recomputation(job, experiment, overrides, devices, kind)
        work = job.workload(job.sample_batch())

        def work_on(others: Devices) -> Workload:
            if getattr(experiment, "PERCORE_BATCH_SIZE", None):
                return work._replace(rows=work.rows * others.count // devices.count)
            is_per_process = not issubclass(job.train_input.cls, TextInput)
            return work._replace(rows=work.rows * others.nodes // devices.nodes) if is_per_process else work

        levers = Levers(given, overrides, job, work)
        free = () if mesh == "auto" else levers.free  # As in training, that flag chooses nothing else.
        ranking = search.rank(work, kind, devices, free, job.mesh_shape)
        fewest = None
        if not mesh and not any(each.fits for each in ranking):
            fewest = search.fewest_devices(work_on, kind, flags.gpus_per_node or kind.node_size, free)

        def described(each: Estimate) -> dict[str, Any]:
            return _described(each, levers.settings(each.recipe, each.rows))

        document = {
            "name": job.name,
            "parameters": work.parameters,
            "batch": [work.rows, work.positions],
            "device": kind.name,
            "devices": devices.count,
            "nodes": devices.nodes,
            "usable_bytes": kind.usable_memory,
            "axes": work.axis_names,
            "exact": ["weight_bytes", "optimizer_bytes", "state_bytes"],
            "candidates": list(map(described, ranking)),
            "fewest_devices": fewest and math.prod(fewest.mesh),
            "on_fewest_devices": fewest and described(fewest),
            "notes": [*_caveats(work, kind), *_advice(work, kind, devices, job.mesh_shape, ranking)],
        }
    return Output(document, as_text(document, searched=not mesh))


def _devices(count: int | None, per_node: int | None, kind: Hardware) -> Devices:
    """One process on each node, as `launch` starts them. Unless the flag says, nodes are as full as all can be."""
    if not count:
        raise ConfigError("plan needs the number of devices, such as --devices=8 --device=h100.")
    if per_node is None:
        per_node = max(size for size in recipes.divisors(count) if size <= kind.node_size)
    elif per_node == 0 or count % min(per_node, count):
        raise ConfigError(f"--gpus_per_node={per_node} must divide the {count:,} devices.")
    nodes = math.ceil(count / per_node)
    return Devices(count, nodes, nodes)


def _caveats(work: Workload, kind: Hardware) -> Iterator[str]:
    if kind.name not in hardware.KNOWN:
        yield f"Only the memory is known, so the speeds are an {hardware.DEFAULT.kind}'s."
    for name, case in sorted({(costs.kernel(each, kind), str(each.case)) for each in work.attentions}):
        if name in choice.PORTABLE:
            yield f"Attention ({case}) would use the {name} kernel, which is slower than a fused one."
    if work.has_experts:
        yield "Routing tokens to experts is left out. Its time and memory grow with the tokens in a group."


def _advice(
    work: Workload, kind: Hardware, devices: Devices, asked: Sequence[int], ranking: list[Estimate]
) -> Iterator[str]:
    if asked and not ranking:
        problem = search.obstacle(work, Placement(asked, work.axis_names, devices.nodes))
        yield f"The mesh {commas(asked)} is left out: {problem or 'its devices cannot share each microbatch evenly'}."
    elif not ranking:
        yield f"No mesh of {devices.count:,} devices splits this model and its {work.rows:,} rows evenly."
    elif not asked and ranking[0].fits and ranking[0].recipe != recipes.own(work):
        for auto in search.rank(work, kind, devices)[:1]:
            outcome = f"{seconds(auto.step_s)} a step" if auto.fits else f"{in_units(auto.total_bytes)}, too much"
            yield f"--mesh=auto changes nothing but the mesh, and would take {commas(auto.mesh)}: {outcome}."
    if work.rows < devices.count:
        yield f"With {work.rows:,} rows in a batch, devices must share rows. A larger BATCH_SIZE may suit them better."


def _described(estimate: Estimate, settings: dict[str, str]) -> dict[str, Any]:
    policy, accumulation, microbatches = estimate.recipe
    figures = ("state_bytes", *MEMORY.values(), "fits", *TRAFFIC.values(), "compute_s", "waiting_s", "step_s")
    return {
        "mesh": estimate.mesh,
        "checkpoint_policy": policy and policy.name,
        "grad_accum_steps": accumulation,
        "pipeline_microbatches": microbatches,
        **{name: getattr(estimate, name) for name in figures},
        "flags": [f"--mesh={commas(estimate.mesh)}", *(f"--fdl.{name}={value}" for name, value in settings.items())],
    }

"""`rebec show`: an experiment's knobs, config and weights, from shapes alone."""

import json
import math
from collections.abc import Sequence
from typing import Any

from rebec.cli.invocation import Invocation
from rebec.cli.target import Output, open_target
from rebec.experiments.base import knob_names, raw_knob
from rebec.experiments.resolve import Resolved
from rebec.layers.sharding import axes_of
from rebec.trainer import memory, settings
from rebec.trainer.program import Program
from rebec.trainer.terminal import table


def run(invocation: Invocation) -> Output:
    with open_target(invocation) as target:
        document = _describe(target.resolved)
    return Output(document, _as_text(document))


def _describe(resolved: Resolved) -> dict[str, Any]:
    experiment, job = resolved
    batch = job.sample_batch()
    program = Program(job.task, job.abstract_mesh, batch)
    state, devices = program.abstract_state, math.prod(job.mesh_shape)
    notes = [*program.inventory.notes, *filter(None, [job.uneven_batch(batch)])]
    if devices > 1:
        notes.append(f"The mesh needs {devices:,} devices. To try it without them, pass --cpu_devices={devices}.")
    weights = [
        {
            "path": path,
            "shape": list(weight.shape),
            "spec": list(weight.spec),
            "device_shape": list(state.weights[path].sharding.shard_shape(weight.shape)),
        }
        for path, weight in program.weights.items()
    ]
    return {
        "name": job.name,
        "knobs": {name: settings.flatten(raw_knob(experiment, name), name)[name] for name in knob_names(experiment)},
        "config": job.settings(),
        "mesh": dict(job.abstract_mesh.shape),
        "parameters": program.inventory.parameters,
        "flops_per_token": program.inventory.flops_per_token,
        "weights": weights,
        "weight_bytes": memory.bytes_per_device(state.weights),
        "optimizer_bytes": memory.bytes_per_device(state.optimizer),
        "notes": notes,
    }


def _as_text(document: dict[str, Any]) -> str:
    """What people look for most comes last, where it stays on the screen."""

    def split(spec: Sequence[Any]) -> str:
        return ", ".join("+".join(axes_of(entry)) or "-" for entry in spec)

    def sizes(shape: Sequence[int]) -> str:
        return " x ".join(map(str, shape)) or "scalar"

    knobs = [[name, json.dumps(value, ensure_ascii=False)] for name, value in document["knobs"].items()]
    weights = [[w["path"], sizes(w["shape"]), split(w["spec"]), sizes(w["device_shape"])] for w in document["weights"]]
    mesh = " x ".join(f"{name} {size}" for name, size in document["mesh"].items())
    return "\n".join(
        [
            settings.as_text(document["config"]),
            table([["Knob", "Value"], *knobs]) + "\n",
            table([["Weight", "Shape", "Split on", "Each device holds"], *weights]) + "\n",
            f"{document['name']}: {document['parameters']:,} parameters, on a mesh of {mesh}.",
            f"Each device holds {memory.in_units(document['weight_bytes'])} of weights and "
            f"{memory.in_units(document['optimizer_bytes'])} of optimizer state.",
            *(f"Note: {note}" for note in document["notes"]),
        ]
    )

"""`rebec show`: an experiment's knobs, config and weights, from shapes alone."""

import copy
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fiddle as fdl

from rebec.cli.invocation import Invocation, Output
from rebec.core import memory
from rebec.core.config import walk
from rebec.core.errors import ConfigError
from rebec.core.sharding import axes_of
from rebec.core.storage import write_whole
from rebec.core.terminal import table
from rebec.experiments.knobs import knob_names, knob_owner, raw_knob
from rebec.layers import Config
from rebec.resolving import pinning
from rebec.resolving.resolve import Resolved
from rebec.resolving.target import Target, open_target
from rebec.runs import settings
from rebec.trainer.job import Job


def run(invocation: Invocation) -> Output:
    with open_target(invocation.request) as target:
        if invocation.flags.graph:
            _draw(target.resolved.job, Path(invocation.flags.graph).expanduser())
        document = _describe(target.resolved)
        if invocation.flags.origins:
            document["origins"] = _origins(target, invocation)
    if invocation.flags.graph:
        document["notes"].append(f"The graph of the config is in {invocation.flags.graph}.")
    return Output(document, _as_text(document))


def _describe(resolved: Resolved) -> dict[str, Any]:
    experiment, job = resolved
    batch = job.sample_batch()
    program = job.built_on(job.abstract_mesh, batch)
    state, devices = program.abstract_state, math.prod(job.mesh_shape)
    notes = [*program.inventory.notes, *filter(None, [job.uneven_batch(batch)])]
    if job.chosen:
        chosen = ", ".join(f"{knob}={value}" for knob, value in job.chosen.items())
        notes.append(f"Left to the device, and shown as for a CPU unless a run has chosen them: {chosen}.")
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


def _origins(target: Target, invocation: Invocation) -> dict[str, str]:
    """Who set each knob, and each path that was edited, and the mesh if a flag gave it."""
    experiment, overrides = target.resolved.experiment, target.overrides
    origins = {name: (knob_owner(experiment, name) or type(experiment)).__name__ for name in knob_names(experiment)}
    origins |= dict.fromkeys(pinning.held_back(experiment), "the run")
    origins |= {name: f"--fdl.{name}" if name in invocation.settings else "the run" for name in overrides.settings}
    return origins | ({"mesh": "--mesh" if invocation.flags.mesh else "the run"} if overrides.mesh else {})


def _draw(job: Job, file: Path) -> None:
    from fiddle import graphviz

    if (kind := file.suffix.lower()[1:]) not in ("dot", "gv", "svg", "png", "pdf"):
        raise ConfigError(f"--graph={file} must end in .dot, .svg, .png or .pdf.")
    is_source = kind in ("dot", "gv")
    if not is_source and not shutil.which("dot"):
        raise ConfigError(f"A .{kind} graph needs Graphviz's program dot. Install that, or ask for a .dot file.")
    configs = copy.deepcopy({"task": job.task_config, "train_input": job.train_input, "eval_inputs": job.eval_inputs})
    for _, config in list(walk(configs["task"])):  # Each layer has two mappings, and most say nothing.
        for name, value in fdl.ordered_arguments(config).items():
            if str(name).endswith("_split_dims_mapping") and isinstance(value, Config) and not value.__arguments__:
                delattr(config, str(name))
    for _, config in list(walk(configs)):  # Fiddle would draw each value in full, credentials and data included.
        for name, value in fdl.ordered_arguments(config).items():
            if isinstance(name, str) and not any(walk(value)):
                config.__arguments__[name] = settings.flatten(value, name)[name]
    graph = graphviz.render(configs)
    graph.attr(rankdir="LR")
    try:
        write_whole(file, graph.source.encode(errors="backslashreplace") if is_source else graph.pipe(format=kind))
    except OSError as error:
        raise ConfigError(f"{file} cannot be written ({error}). Choose another file for --graph.") from None


def _as_text(document: dict[str, Any]) -> str:
    """What people look for most comes last, where it stays on the screen."""

    def split(spec: Sequence[Any]) -> str:
        return ", ".join("+".join(axes_of(entry)) or "-" for entry in spec)

    def sizes(shape: Sequence[int]) -> str:
        return " x ".join(map(str, shape)) or "scalar"

    shown = document["config"] | document["knobs"] | {"mesh": list(document["mesh"].values())}
    origins = document.get("origins", {})
    knobs = [["Knob", *["Set by"] * bool(origins), "Value"]]
    for name in origins or document["knobs"]:
        knobs.append([name, *([origins[name]] if origins else []), json.dumps(shown.get(name), ensure_ascii=False)])
    weights = [[w["path"], sizes(w["shape"]), split(w["spec"]), sizes(w["device_shape"])] for w in document["weights"]]
    mesh = " x ".join(f"{name} {size}" for name, size in document["mesh"].items())
    return "\n".join(
        [
            settings.as_text(document["config"]),
            table(knobs) + "\n",
            table([["Weight", "Shape", "Split on", "Each device holds"], *weights]) + "\n",
            f"{document['name']}: {document['parameters']:,} parameters, on a mesh of {mesh}.",
            f"Each device holds {memory.in_units(document['weight_bytes'])} of weights and "
            f"{memory.in_units(document['optimizer_bytes'])} of optimizer state.",
            *(f"Note: {note}" for note in document["notes"]),
        ]
    )

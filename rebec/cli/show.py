"""`rebec show`: an experiment's knobs, config and weights, from shapes alone."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rebec.cli.invocation import Invocation, Output
from rebec.core import memory
from rebec.core.sharding import axes_of
from rebec.core.terminal import table
from rebec.reports import graph
from rebec.resolving import summary
from rebec.resolving.target import open_target
from rebec.runs import settings


def run(invocation: Invocation) -> Output:
    flags, request = invocation.flags, invocation.request
    with open_target(request) as target:
        if flags.graph:
            graph.draw(target.resolved.job, Path(flags.graph).expanduser())
        document = summary.describe(target.resolved)
        if flags.origins:
            document["origins"] = summary.origins(target, request.overrides)
    if flags.graph:
        document["notes"].append(f"The graph of the config is in {flags.graph}.")
    return Output(document, _as_text(document))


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
    weights = [
        [weight["path"], weight["role"], sizes(weight["shape"]), split(weight["spec"]), sizes(weight["device_shape"])]
        for weight in document["weights"]
    ]
    mesh = " x ".join(f"{name} {size}" for name, size in document["mesh"].items())
    return "\n".join(
        [
            settings.as_text(document["config"], with_none=True),
            table(knobs) + "\n",
            table([["Weight", "Role", "Shape", "Split on", "Each device holds"], *weights]) + "\n",
            f"{document['name']}: {document['parameters']:,} parameters, on a mesh of {mesh}.",
            f"Each device holds {memory.in_units(document['weight_bytes'])} of weights and "
            f"{memory.in_units(document['optimizer_bytes'])} of optimizer state.",
            *(f"Note: {note}" for note in document["notes"]),
        ]
    )

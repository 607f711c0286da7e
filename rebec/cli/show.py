"""`rebec show`: prints an experiment's knobs, config and weights. It needs only shapes, and allocates no weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rebec.cli import fiddle_flags
from rebec.cli.invocation import Invocation, Output
from rebec.core import memory
from rebec.core.errors import ConfigError
from rebec.core.sharding import axes_of
from rebec.core.terminal import table
from rebec.reports import graph
from rebec.resolving import saved_config, summary, why
from rebec.resolving.target import open_target
from rebec.runs import settings


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    request = invocation.request
    if flags.why:
        return _why(invocation)
    with open_target(request, "inspect") as target:
        if flags.graph:
            graph.draw(target.resolved.job, Path(flags.graph).expanduser())
        document = summary.describe(target.resolved)
        if flags.to:
            saved_config.save(target.resolved.job, Path(flags.to).expanduser())
        if flags.origins:
            document["origins"] = summary.origins(target, request.overrides)
    if flags.graph:
        document["notes"].append(f"The graph of the config is in {flags.graph}.")
    if flags.to:
        return Output(document | {"to": flags.to}, f"Saved the config of {document['name']} in {flags.to}")
    return Output(document, _as_text(document))


def _why(invocation: Invocation) -> Output:
    for name in {"origins", "graph", "to"}.intersection(invocation.flag_names):
        raise ConfigError(f"--why prints only the history of one field. Give --{name} in another command.")
    steps = why.explain(invocation.request, fiddle_flags.own_path(invocation.flags.why))
    rows = [[json.dumps(step.value, ensure_ascii=False), step.source] for step in steps]
    return Output([step._asdict() for step in steps], table([["Value", "Set by"], *rows]))


def _as_text(document: dict[str, Any]) -> str:
    """Returns the text to print. What people look for most comes last, where it stays on the screen."""
    mesh = " x ".join(f"{name} {size}" for name, size in document["mesh"].items())
    return "\n".join(
        [
            settings.as_text(document["config"], with_none=True),
            _knob_table(document) + "\n",
            _weight_table(document) + "\n",
            f"{document['name']}: {document['parameters']:,} parameters, on a mesh of {mesh}.",
            f"Each device holds {memory.in_units(document['weight_bytes'])} of weights and "
            f"{memory.in_units(document['optimizer_bytes'])} of optimizer state.",
            *(f"Note: {note}" for note in document["notes"]),
        ]
    )


def _knob_table(document: dict[str, Any]) -> str:
    values = document["config"] | document["knobs"] | {"mesh": list(document["mesh"].values())}

    def value_of(name: str) -> str:
        return json.dumps(values.get(name), ensure_ascii=False)

    if origins := document.get("origins"):
        rows = [[name, origin, value_of(name)] for name, origin in origins.items()]
        return table([["Knob", "Set by", "Value"], *rows])
    rows = [[name, value_of(name), document["meanings"].get(name, "")] for name in document["knobs"]]
    return table([["Knob", "Value", "Meaning"], *rows])


def _weight_table(document: dict[str, Any]) -> str:
    rows = [["Weight", "Role", "Shape", "Sharded on", "Each device holds"]]
    for weight in document["weights"]:
        axes = ", ".join("+".join(axes_of(entry)) or "-" for entry in weight["spec"])
        rows.append([weight["path"], weight["role"], _sizes(weight["shape"]), axes, _sizes(weight["device_shape"])])
    return table(rows)


def _sizes(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"

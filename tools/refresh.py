"""Rewrites the files that are made from the code: the golden configs, the knob reference and the sharding picture.

python tools/refresh.py
"""

import inspect
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from rebec import cli, experiments
from rebec.core import sharding
from rebec.core.classes import is_shipped
from rebec.core.mesh import AXIS_NAMES
from rebec.experiments import BaseExperiment, registry
from rebec.experiments.knobs import is_knob
from rebec.experiments.meanings import of as knob_comments
from rebec.experiments.meanings import summary
from rebec.layers import layouts
from rebec.runs import settings

ROOT = Path(__file__).parent.parent
SHIPPED = sorted(filter(is_shipped, registry.get_all().values()), key=lambda cls: cls.__name__)


def knob_defaults(cls: type) -> dict[str, str]:
    """Returns the default of each of the class's knobs as text, in the order in which the knobs are declared."""
    names = [name for owner in reversed(cls.__mro__) for name in [*inspect.get_annotations(owner), *vars(owner)]]
    knobs = [name for name in names if is_knob(name) and hasattr(cls, name)]
    return {name: repr(settings.flatten(getattr(cls, name))[""]) for name in knobs}


def class_section(cls: type, meanings: dict[str, str]) -> str:
    """Returns a class's defaults where they differ from its parent's, and its comments that differ from `meanings`."""
    parent = next(other for other in cls.__mro__[1:] if other in (*SHIPPED, BaseExperiment))
    inherited = knob_defaults(parent)
    defaults = [f"`{name}={value}`" for name, value in knob_defaults(cls).items() if value != inherited.get(name)]
    origin = "every experiment" if parent is BaseExperiment else f"`{parent.__name__}`"
    parts = [
        f"### {cls.__name__}",
        f"{summary(cls)} It has the knobs and defaults of {origin}, and sets these:",
        textwrap.fill(", ".join(defaults), width=120, break_long_words=False),
    ]
    notes = [
        f"- `{name}`: {comment}"
        for name, comment in knob_comments(cls).items()
        if comment not in (meanings[name], knob_comments(parent).get(name))
    ]
    if notes:
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def knob_reference() -> str:
    """Returns docs/knobs.md, which gives each knob's meaning once and then each class's defaults."""
    # A knob's meaning is its comment in the first of these classes to have it. A different comment becomes a note.
    meanings: dict[str, str] = {}
    for cls in [experiments.TransformerLmSpmdAdafactor, experiments.TransformerBertSpmdAdafactor, *SHIPPED]:
        for name in knob_defaults(cls):
            assert name in knob_comments(cls), f"{cls.__name__}.{name} needs an annotation and a comment."
            meanings.setdefault(name, knob_comments(cls)[name])

    shared = knob_defaults(BaseExperiment)
    shared_rows = [f"| `{name}` | `{value}` | {meanings[name]} |" for name, value in shared.items()]
    other_rows = [f"| `{name}` | {meanings[name]} |" for name in sorted(meanings) if name not in shared]
    parents_first = sorted(SHIPPED, key=lambda cls: [owner.__name__ for owner in reversed(cls.__mro__)])
    parts = [
        "# Knobs",
        "Set a knob in a subclass, or with `--fdl.KNOB=VALUE`. `tools/refresh.py` makes this page from the classes.",
        "## Every experiment",
        "\n".join(["| Knob | Default | Meaning |", "|---|---|---|", *shared_rows]),
        "## Some experiments",
        "[Defaults](#defaults) shows which experiments have each of these knobs, and with which value.",
        "\n".join(["| Knob | Meaning |", "|---|---|", *other_rows]),
        "## Defaults",
        *(class_section(cls, meanings) for cls in parents_first),
    ]
    return "\n\n".join(parts) + "\n"


def shard_holders(spec: Sequence, mesh: jax.sharding.AbstractMesh) -> dict[tuple[int, ...], list[int]]:
    """Returns the devices that hold each shard of an array, by the shard's row and column."""
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, coordinates in enumerate(np.ndindex(*mesh.axis_sizes)):
        position = dict(zip(mesh.axis_names, coordinates, strict=True))
        shard = []
        for entry in spec:
            index = 0
            for axis in sharding.axes_of(entry):
                index = index * mesh.shape[axis] + position[axis]
            shard.append(index)
        holders.setdefault(tuple(shard), []).append(device)
    return holders


def sharding_picture() -> str:
    """Returns an SVG that shows, for each layout, which of eight devices hold each shard of a matmul's arrays."""
    mesh = jax.sharding.AbstractMesh((2, 2, 2), AXIS_NAMES)
    layout_by_name = {
        "1d": layouts.one_d(*AXIS_NAMES),
        "2d": layouts.two_d(AXIS_NAMES[:2], *AXIS_NAMES[1:], None, True),
        "3d": layouts.three_d(*AXIS_NAMES),
    }
    titles = ["Input [batch, model]", "Weight [model, hidden]", "Output [batch, hidden]"]
    shapes = [f'<text x="{180 + 230 * i}" y="24" font-weight="bold">{title}</text>' for i, title in enumerate(titles)]
    for row, (name, layout) in enumerate(layout_by_name.items()):
        shapes.append(f'<text x="35" y="{105 + 150 * row}" font-weight="bold">{name}</text>')
        for column, spec in enumerate([layout.residual[::2], layout.ffn0, [layout.batch, layout.mdl]]):
            height = 128 // sharding.num_shards(spec[0], mesh)
            width = 200 // sharding.num_shards(spec[1], mesh)
            for (down, across), holders in shard_holders(spec, mesh).items():
                x = 80 + 230 * column + width * across
                y = 38 + 150 * row + height * down
                fill = f"hsl({45 * holders[0]},60%,85%)"
                label = " ".join(map(str, holders))
                shapes.append(f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" stroke="#555"/>')
                shapes.append(f'<text x="{x + width // 2}" y="{y + height // 2 + 5}">{label}</text>')
    style = 'font-family="sans-serif" font-size="14" text-anchor="middle"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="485" {style}>'
    return "\n".join([head, '<rect width="760" height="485" fill="white"/>', *shapes, "</svg>\n"])


def generated() -> dict[str, str]:
    """Returns the text of each generated file, by its path in the repository."""
    return {"docs/knobs.md": knob_reference(), "docs/layouts.svg": sharding_picture()}


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text, encoding="utf-8")
        print(path)
    sys.exit(cli.main(["golden", str(ROOT / "tests/experiments/golden"), "--module=rebec.experiments", "--update"]))

"""Rewrites the files that are made from the code: the golden configs, the knob reference and the sharding picture.

python tools/refresh.py
"""

import inspect
import re
from pathlib import Path

import jax
import numpy as np

from rebec import experiments
from rebec.core import sharding
from rebec.core.classes import is_shipped
from rebec.core.mesh import AXIS_NAMES
from rebec.experiments import published, registry
from rebec.experiments.knobs import is_knob
from rebec.layers import layouts
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.runs import settings

ROOT = Path(__file__).parent.parent
SHIPPED = sorted(filter(is_shipped, registry.get_all().values()), key=lambda cls: cls.__name__)


def is_preset(cls: type) -> bool:
    """Whether it only gives other values to the knobs of other experiments."""
    return all(parent in SHIPPED for parent in cls.__bases__) and not any(map(inspect.isfunction, vars(cls).values()))


def golden_config(cls: type) -> str:
    mesh = "1,1,1,1" if hasattr(cls, "NUM_STAGES") else "1,1,1"  # The same on every machine.
    return settings.as_text(resolve(cls(), Overrides(mesh=mesh)).job.settings())


def knob_table(cls: type, names: list[str]) -> str:
    """A knob's meaning is the comment on the line that declares it."""
    source = "".join(inspect.getsource(parent) for parent in cls.__mro__[:-1])
    lines = ["| Knob | Default | Meaning |", "|---|---|---|"]
    for name in names:
        comment = re.search(rf"^    {name}: (?:.*|.*\(\n.*)  # (.*)$", source, re.MULTILINE)
        assert comment, f"{cls.__name__}.{name} needs a comment."
        lines.append(f"| `{name}` | `{settings.flatten(getattr(cls, name))['']!r}` | {comment[1]} |")
    return "\n".join(lines)


def knob_reference() -> str:
    def knobs(cls: type) -> dict:
        ordered = [
            name for parent in reversed(cls.__mro__) for name in [*inspect.get_annotations(parent), *vars(parent)]
        ]
        return {name: getattr(cls, name) for name in ordered if is_knob(name) and hasattr(cls, name)}

    base = experiments.BaseExperiment
    parts = [
        "# Knobs",
        "Set a knob in a subclass, or with `--fdl.KNOB=VALUE`. `tools/refresh.py` makes this page from the classes.",
        "## Every experiment",
        knob_table(base, list(knobs(base))),
    ]
    for cls in sorted(SHIPPED, key=is_preset):
        parent = next(other for other in cls.__mro__[1:] if other in (*SHIPPED, base))
        own = [name for name, value in knobs(cls).items() if knobs(parent).get(name, ...) != value]
        if is_preset(cls):
            own = list(filter(is_knob, vars(cls)))
        bases = cls.__bases__ if is_preset(cls) else [parent]
        parents = " and ".join(f"`{other.__name__}`" for other in bases if other in SHIPPED)
        rest = f" Its other knobs are those of {parents}." if parents else ""
        parts += [f"## {cls.__name__}", f"{cls.__doc__}{rest}", knob_table(cls, own)]
    return "\n\n".join(parts) + "\n"


def sharding_picture() -> str:
    """Which of eight devices hold each block of three arrays, in each layout."""
    mesh = jax.sharding.AbstractMesh((2, 2, 2), AXIS_NAMES)
    devices = [dict(zip(AXIS_NAMES, index, strict=True)) for index in np.ndindex(2, 2, 2)]
    table = {
        "1d": layouts.one_d(*AXIS_NAMES),
        "2d": layouts.two_d(AXIS_NAMES[:2], *AXIS_NAMES[1:], None, True),
        "3d": layouts.three_d(*AXIS_NAMES),
    }
    titles = ["Input [batch, model]", "Weight [model, hidden]", "Product [batch, hidden]"]
    shapes = [f'<text x="{180 + 230 * i}" y="24" font-weight="bold">{title}</text>' for i, title in enumerate(titles)]
    for row, (name, layout) in enumerate(table.items()):
        shapes.append(f'<text x="35" y="{105 + 150 * row}" font-weight="bold">{name}</text>')
        for column, spec in enumerate([layout.residual[::2], layout.ffn0, [layout.batch, layout.mdl]]):
            blocks: dict[tuple, list[int]] = {}
            for number, device in enumerate(devices):
                place = tuple(int("0" + "".join(str(device[a]) for a in sharding.axes_of(entry)), 2) for entry in spec)
                blocks.setdefault(place, []).append(number)
            height, width = 128 // sharding.num_shards(spec[0], mesh), 200 // sharding.num_shards(spec[1], mesh)
            for (down, across), holders in blocks.items():
                x, y = 80 + 230 * column + width * across, 38 + 150 * row + height * down
                fill = f"hsl({45 * holders[0]},60%,85%)"
                shapes.append(f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" stroke="#555"/>')
                shapes.append(
                    f'<text x="{x + width // 2}" y="{y + height // 2 + 5}">{" ".join(map(str, holders))}</text>'
                )
    style = 'font-family="sans-serif" font-size="14" text-anchor="middle"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="485" {style}>'
    return "\n".join([head, '<rect width="760" height="485" fill="white"/>', *shapes, "</svg>\n"])


def generated() -> dict[str, str]:
    recorded = [cls for cls in SHIPPED if cls.__module__ != published.__name__]  # Those differ in sizes alone.
    golden = {f"tests/experiments/golden/{cls.__name__}.txt": golden_config(cls) for cls in recorded}
    return {**golden, "docs/knobs.md": knob_reference(), "docs/layouts.svg": sharding_picture()}


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text, encoding="utf-8")
        print(path)

"""The communication in a compiled program."""

import collections
import re
from typing import Any

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(([^)]*)\)")


def count(*compiled: Any) -> dict[str, int]:
    """Arrays that are exchanged, by kind; the compiler merges several into one call. A loop's body counts once."""
    counts: collections.Counter[str] = collections.Counter()
    for program in compiled:
        for kind, operands in _COLLECTIVE.findall(program.as_text()):
            counts[kind] += 1 if kind == "all-to-all" else operands.count("%")  # Its operands are pieces of one array.
    return dict(sorted(counts.items()))

"""Counts the collectives in compiled programs."""

import collections
import re

import jax

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(([^)]*)\)")


def count(*compiled: jax.stages.Compiled) -> dict[str, int]:
    """Returns how many arrays the programs exchange, by kind of collective. A loop's body counts once.

    It counts arrays and not calls, because the compiler merges several arrays into one call.
    """
    counts: collections.Counter[str] = collections.Counter()
    for program in compiled:
        for kind, operands in _COLLECTIVE.findall(program.as_text() or ""):
            # The operands of an all-to-all are the pieces of one array.
            counts[kind] += 1 if kind == "all-to-all" else operands.count("%")
    return dict(sorted(counts.items()))

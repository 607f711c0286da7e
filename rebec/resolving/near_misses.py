"""Tells a misspelt knob from a new knob that the user has defined."""

import ast
import contextlib
import difflib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator

from rebec.core.classes import is_shipped
from rebec.experiments.knobs import is_knob

# Pax's own experiment files hold these, so files that were copied from them may too.
_IN_PAXS_FILES = ("CHECKPOINT_MAX_TO_KEEP", "MAX_STEPS", "MICROBATCH_SIAZE", "R_COS_MIN_RATIO")
_ALIKE = 0.85  # Two names that are at least this similar differ by a typo.
# A name means the same with or without these words.
_FILLERS = {"NUM", "N", "MAX", "TOTAL", "RANDOM", "RATE", "PROB", "STEPS"}
# Maps words that other trainers use to those of Rebec's knobs.
_SYNONYMS = {"LR": "LEARNING", "FILES": "DATA", "FILE": "DATA", "ITERS": "STEPS", "ITERATIONS": "STEPS"}


def meant_by(name: str, knobs: Iterable[str]) -> str | None:
    """Returns the knob that `name` is probably a misspelling of, or None."""
    if name in _IN_PAXS_FILES:
        return None
    near = [knob for knob in knobs if name != knob and _is_near(name.upper(), knob)]
    return max(near, key=lambda knob: _likeness(name.upper(), knob), default=None)


def _is_near(name: str, knob: str) -> bool:
    if _essence(name) == _essence(knob):
        return True
    words, wanted = name.split("_"), knob.split("_")
    if set(wanted) < set(words) or re.findall(r"\d+", name) != re.findall(r"\d+", knob):
        return False  # NUM_KV_HEADS is not NUM_HEADS, and ADAM_BETA3 is not ADAM_BETA2.
    is_typo = _likeness(name, knob) >= _ALIKE or sorted(name) == sorted(knob)
    pairs = zip(words, wanted, strict=False)
    is_other_form = len(words) == len(wanted) and all(a.startswith(b) or b.startswith(a) for a, b in pairs)
    lacks_a_word = any(words == wanted[:index] + wanted[index + 1 :] for index in range(len(wanted)))
    return is_typo or (len(words) > 1 and (is_other_form or lacks_a_word))


def _essence(name: str) -> set[str]:
    """Returns the words that carry a name's meaning: DROPOUT for DROPOUT_PROB, and TRAIN for a bare count of steps."""
    words = {_SYNONYMS.get(word, word) for word in name.split("_")}
    essence = words - _FILLERS
    return {"TRAIN"} if "STEPS" in words and not essence else essence


def _likeness(name: str, knob: str) -> float:
    return difflib.SequenceMatcher(None, name.replace("_", ""), knob.replace("_", "")).ratio()


def is_used_in_source(cls: type, name: str) -> bool:
    """Returns whether the source of the user's modules that define `cls` and its bases reads attribute `name`.

    The source is searched because a read in a class body, as in `NUM_LAYERS = 2 * N_LAYERS`, happens before any
    instance could record it.
    """
    holders = {"self", "cls", *(owner.__name__ for owner in cls.__mro__)}
    for owner in cls.__mro__[:-1]:
        if is_shipped(owner):
            continue
        with contextlib.suppress(OSError, TypeError, KeyError, SyntaxError):  # Code that was typed in has no source.
            if name in _loaded_names(ast.parse(inspect.getsource(sys.modules[owner.__module__])), holders):
                return True
    return False


def _loaded_names(module: ast.Module, holders: set[str]) -> Iterator[str]:
    """Yields the names read in class-level assignments, and the attributes that may be an experiment's.

    Those are the attributes that look like knobs, or are read from a name in `holders`, such as `self`.
    """
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            assignments = [line for line in node.body if isinstance(line, ast.Assign | ast.AnnAssign)]
            parts = [part for line in assignments for part in ast.walk(line)]
            yield from (part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            is_of_experiment = is_knob(node.attr) or ast.unparse(node.value) in holders
            if is_of_experiment:
                yield node.attr

"""Reads what each knob means from the comment on its line, or on the lines above it."""

import ast
import functools
import inspect
import io
import re
import sys
import tokenize
from typing import NamedTuple

from rebec.core import redaction
from rebec.core.classes import is_shipped
from rebec.experiments.knobs import is_knob
from rebec.runs import settings

_LONGEST_VALUE = 60
_FOR_A_TOOL = re.compile(r"#\s*(noqa|(type|pylint|pytype|pyright|fmt):).*")


class Declaration(NamedTuple):
    """The line of a class that sets a knob."""

    file: str
    line: int
    comment: str


def declared_in(cls: type) -> dict[str, Declaration]:
    """Returns the knobs that the body of the class sets. A class without source code has none."""
    module = sys.modules.get(cls.__module__)
    try:
        source = inspect.getsource(module) if module else ""
    except (OSError, TypeError):
        return {}
    lines = _classes_in(source).get(cls.__name__, {})
    return {name: Declaration(str(getattr(module, "__file__", "")), *found) for name, found in lines.items()}


def of(cls: type) -> dict[str, str]:
    """Returns the comment that describes each of an experiment's knobs, by name, for the knobs that have one.

    A knob keeps its first comment, since a subclass's usually explains only its value. The exception is a class of
    Rebec's that annotates the knob again.
    """
    meanings: dict[str, str] = {}
    for owner in reversed(cls.__mro__[:-1]):
        for name, declaration in declared_in(owner).items():
            is_declared_anew = is_shipped(owner) and name in inspect.get_annotations(owner)
            if declaration.comment and (is_declared_anew or name not in meanings):
                meanings[name] = declaration.comment
    return meanings


class Docstring:
    """An experiment's `__doc__`, which lists the knobs below the class's own text. It is made when it is read."""

    def __init__(self, own_text: str | None) -> None:
        self.own_text = inspect.cleandoc(own_text or "")

    def __get__(self, experiment: object, cls: type) -> str:
        meanings = of(cls)
        lines = [self.own_text, "", "Knobs:"]
        for name in filter(is_knob, dir(cls)):
            value = getattr(cls, name)
            shown = "(computed)" if isinstance(value, property) else repr(settings.flatten(value, name)[name])
            lines.append(f"    {name} = {shown:.{_LONGEST_VALUE}}")
            if name in meanings:
                lines.append(f"        {meanings[name]}")
        return "\n".join(lines).lstrip()


def summary(cls: type) -> str:
    """Returns the first line of the experiment's own docstring."""
    docstring = vars(cls).get("__doc__")
    text = docstring.own_text if isinstance(docstring, Docstring) else docstring or ""
    return text.partition("\n")[0]


@functools.lru_cache(maxsize=64)
def _classes_in(source: str) -> dict[str, dict[str, tuple[int, str]]]:
    """Maps the name of each class in a module to the line and the comment of each of its knobs."""
    try:
        classes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    except SyntaxError:  # The file has been edited since it was imported.
        return {}
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}

    def comment_on(statement: ast.stmt) -> str:
        beside = comments.get(statement.lineno)
        lines = [statement.lineno] if beside and not _FOR_A_TOOL.match(beside.string) else []
        if not lines:
            above = statement.lineno - 1
            while above in comments and comments[above].line.lstrip().startswith("#"):
                lines.insert(0, above)
                above -= 1
        texts = [_FOR_A_TOOL.sub("", comments[line].string).lstrip("#: ") for line in lines]
        return redaction.hide(" ".join(texts).strip())

    knobs: dict[str, dict[str, tuple[int, str]]] = {node.name: {} for node in classes}
    for node in classes:
        for statement in node.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    if is_knob(name):
                        knobs[node.name][name] = statement.lineno, comment_on(statement)
    return knobs

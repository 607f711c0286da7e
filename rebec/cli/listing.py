"""`rebec list`: lists the registered experiments, each with the first line of its docstring."""

import inspect

from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.experiments import registry


def run(invocation: Invocation) -> Output:
    classes = sorted(registry.get_all().values(), key=lambda cls: cls.__name__)
    entries = [{"name": cls.__name__, "about": inspect.cleandoc(cls.__doc__ or "").split("\n")[0]} for cls in classes]
    return Output(entries, terminal.table([[entry["name"], entry["about"]] for entry in entries]))

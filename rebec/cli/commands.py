"""Prepares the process for a command, runs it, and prints its result."""

import contextlib
import inspect
import json
import logging
import sys

import jax

from rebec import pax
from rebec.cli import check, evaluate, export, show, train
from rebec.cli.flags import Invocation
from rebec.cli.target import Output
from rebec.experiments import registry
from rebec.trainer import runtime, terminal

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> int:
    command, flags = invocation.command, invocation.flags
    runtime.keep_freed_memory()
    terminal.show_log()
    for note in invocation.notes:
        _log.info("%s", note)
    if flags.cpu_devices or command in ("show", "export", "list"):
        jax.config.update("jax_platforms", "cpu")
    if flags.cpu_devices or command == "check":
        runtime.use_cpu_devices(flags.cpu_devices or check.CPU_DEVICES)
    runtime.use_compilation_cache()
    pax.install()
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the result.
        output = _COMMANDS[command](invocation)
    if flags.json:
        print(json.dumps(json.loads(json.dumps(output.document), parse_constant=lambda _: None)))  # NaN becomes null.
    elif output.text:
        print(terminal.printable(output.text))
    return output.status


def _list(invocation: Invocation) -> Output:
    classes = sorted(registry.get_all().values(), key=lambda cls: cls.__name__)
    entries = [{"name": cls.__name__, "about": inspect.cleandoc(cls.__doc__ or "").split("\n")[0]} for cls in classes]
    return Output(entries, terminal.table([[entry["name"], entry["about"]] for entry in entries]))


_COMMANDS = {
    "train": train.run,
    "eval": evaluate.run,
    "export": export.run,
    "show": show.run,
    "check": check.run,
    "list": _list,
}

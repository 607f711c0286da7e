"""Prepares the process for a command, runs it, and prints its result."""

import contextlib
import importlib
import json
import logging
import sys

import jax

from rebec import pax
from rebec.cli import check
from rebec.cli.flags import NOTES
from rebec.cli.invocation import Invocation
from rebec.trainer import runtime, terminal

_MODULES = {"eval": "evaluate", "list": "listing"}  # Each other command has a module of its own name.
_OPEN_NO_ACCELERATOR = ("export", "prepare", "list", "show", "diff", "plan", "launch", "report")

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> int:
    command, flags = invocation.command, invocation.flags
    runtime.keep_freed_memory()
    terminal.show_log()
    for name in filter(NOTES.__contains__, invocation.given):
        _log.info("--%s has nothing to do: %s.", name, NOTES[name])
    if flags.cpu_devices or command in _OPEN_NO_ACCELERATOR:
        jax.config.update("jax_platforms", "cpu")
    if flags.cpu_devices or command == "check":
        runtime.use_cpu_devices(flags.cpu_devices or check.CPU_DEVICES)
    runtime.use_compilation_cache()
    pax.install()
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the result.
        output = importlib.import_module(f"rebec.cli.{_MODULES.get(command, command)}").run(invocation)
    if flags.json:
        print(json.dumps(json.loads(json.dumps(output.document), parse_constant=lambda _: None)))  # NaN becomes null.
    elif output.text:
        print(terminal.printable(output.text))
    return output.status

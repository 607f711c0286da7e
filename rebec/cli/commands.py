"""Prepares the process for a command, runs it, and prints its result or its error."""

import contextlib
import importlib
import logging
import os
import signal
import sys
import traceback

import jax

from rebec import pax
from rebec.cli import FAILURE, INTERRUPTED, PREEMPTED, USER_ERROR
from rebec.cli.flags import NOTES
from rebec.cli.invocation import Invocation
from rebec.layers import ConfigError
from rebec.trainer import metrics, runtime, terminal
from rebec.trainer.checkpoints import CheckpointError
from rebec.trainer.cluster import membership
from rebec.trainer.loop import DivergedError
from rebec.trainer.signals import Preempted

_MODULES = {"eval": "evaluate", "list": "listing"}  # Each other command has a module of its own name.
_CHECK_DEVICES = 8  # Unless --cpu_devices says otherwise.

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> int:
    runtime.keep_freed_memory()
    terminal.show_log()
    terminal.hide_orbax_log()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(membership.end_all(PREEMPTED, "")))
    try:
        return _run(invocation)
    except Preempted:
        return membership.end_all(PREEMPTED, "")
    except KeyboardInterrupt:
        return membership.end_all(INTERRUPTED, "")
    except BrokenPipeError:
        raise
    except (ConfigError, CheckpointError, DivergedError, OSError) as error:
        return membership.end_all(USER_ERROR if isinstance(error, ConfigError) else FAILURE, str(error))
    except Exception:
        return membership.end_all(FAILURE, traceback.format_exc().rstrip())


def _run(invocation: Invocation) -> int:
    command, flags = invocation.command, invocation.flags
    trains_or_scores = command in ("train", "eval") or flags.trial is not None
    if flags.cpu_devices or not (trains_or_scores or command in ("decode", "check")):
        jax.config.update("jax_platforms", "cpu")
    if flags.cpu_devices or command == "check":
        runtime.use_cpu_devices(flags.cpu_devices or _CHECK_DEVICES)
    runtime.use_compilation_cache()
    pax.install()
    member = _member(invocation) if trains_or_scores else None
    with membership.joined(member) if member else contextlib.nullcontext():
        for name in filter(NOTES.__contains__, invocation.given):
            _log.info("--%s has nothing to do: %s.", name, NOTES[name])
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the result.
            module = "launch" if flags.cluster else _MODULES.get(command, command)
            output = importlib.import_module(f"rebec.cli.{module}").run(invocation)
        if flags.json:
            print(metrics.as_json(output.document))
        elif output.text:
            print(terminal.printable(output.text))
    return output.status


def _member(invocation: Invocation) -> membership.Member | None:
    """None for a process that is alone."""
    flags = invocation.flags
    if flags.num_hosts == 1 and not flags.host_idx:
        return None
    if flags.server_addr or flags.num_hosts or flags.host_idx:
        return membership.from_flags(flags.server_addr, flags.num_hosts, flags.host_idx, os.environ)
    if "SLURM_JOB_ID" in os.environ:
        return membership.from_slurm(os.environ)
    return membership.Member() if flags.multiprocess_gpu else None

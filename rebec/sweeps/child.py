"""A command in a process of its own, which stops when this one does, however this one is stopped."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from rebec import cli
from rebec.core import errors, signals

_START = "import sys; sys.path.append(sys.argv.pop(1)); from rebec.cli.sweep import child; child.main()"


def run(arguments: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status. Signals to stop are passed on, and raised once it has saved and ended."""
    line = [sys.executable, "-P", "-c", _START, str(Path(cli.__file__).parents[2]), *arguments]
    env = {**os.environ, **environment}
    received = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    # In its own group, the child gets each Ctrl-C once, from here. A second one would stop it before it had saved.
    child = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, process_group=0)
    with child, signals.handled(signals.stopping(), pass_on):
        status = child.wait()
    if signal.SIGINT in received or status in (errors.INTERRUPTED, -signal.SIGINT):
        raise KeyboardInterrupt
    if received or status in (errors.PREEMPTED, -signal.SIGTERM):
        raise signals.Preempted
    return status


def count_devices() -> int:
    """Those that a child will find. To look for them here would take them from it."""
    line = [sys.executable, "-P", "-c", "import jax; print(jax.device_count())"]
    found = subprocess.run(line, capture_output=True, text=True)
    if found.returncode:
        raise OSError(f"JAX cannot open this machine's devices: {found.stderr.strip().rpartition(os.linesep)[2]}")
    return int(found.stdout.split()[-1])


def main() -> None:
    def die_with_parent() -> None:
        os.read(0, 1)  # Returns when the parent's end of the pipe closes, as it does even on SIGKILL.
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    sys.exit(cli.main())

"""A job's processes on this machine, talking over loopback."""

import concurrent.futures
import logging
import os
import signal
import socket
import subprocess
from typing import Any

from rebec.cluster.submission import Submission, this_program
from rebec.core import signals
from rebec.core.errors import ConfigError

_GRACE_S = 5

_log = logging.getLogger(__name__)


def commands(job: Submission) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = [f"--server_addr=127.0.0.1:{probe.getsockname()[1]}", f"--num_hosts={job.nodes}"]
    return [[*this_program(), *job.arguments, *meeting, f"--host_idx={index}"] for index in range(job.nodes)]


def run(job: Submission) -> tuple[int, str]:
    """The status of the first process to fail, and the result that the leader printed."""
    environment = {**os.environ, **job.environment, **job.code, **job.credentials}
    children = [
        # In groups of their own, so that each hears of a Ctrl-C once, from here.
        subprocess.Popen(line, env=environment | gpus, stdout=subprocess.PIPE, text=True, process_group=0)
        for line, gpus in zip(commands(job), _gpu_shares(job), strict=True)
    ]

    def pass_on(number: int, _: Any) -> None:
        for child in children:
            child.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    for number in signals.stopping():
        signal.signal(number, pass_on)
    with concurrent.futures.ThreadPoolExecutor(len(children)) as pool:
        outputs = {pool.submit(child.communicate): child for child in children}
        ended = (outputs[output] for output in concurrent.futures.as_completed(outputs))
        if (failed := next((child for child in ended if child.returncode), None)) is None:
            return 0, next(iter(outputs)).result()[0]
        if failed.returncode < 0:
            _log.error("Process %d was killed by signal %d.", children.index(failed), -failed.returncode)
        concurrent.futures.wait(outputs, _GRACE_S)
        for child in children:
            child.kill()
    return max(failed.returncode, 1), ""


def _gpu_shares(job: Submission) -> list[dict[str, str]]:
    if not (each := job.gpus_per_node):
        return [{"JAX_PLATFORMS": "cpu"}] * job.nodes
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(job.nodes * each)))).split(",")
    if len(names) < job.nodes * each:
        raise ConfigError(f"CUDA_VISIBLE_DEVICES names fewer than {job.nodes * each} GPUs. Lower --nodes.")
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[index * each :][:each])} for index in range(job.nodes)]

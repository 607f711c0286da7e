"""A job's processes on this machine, talking over loopback."""

import concurrent.futures
import logging
import os
import socket
import subprocess

from rebec.cluster import children
from rebec.cluster.submission import Submission
from rebec.core.errors import ConfigError

_GRACE_S = 5

_log = logging.getLogger(__name__)


def commands(job: Submission) -> list[children.Command]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = [f"--server_addr=127.0.0.1:{probe.getsockname()[1]}", f"--num_hosts={job.nodes}"]
    environment = {**job.environment, **job.code, **job.credentials}
    return [
        children.Command([*job.arguments, *meeting, f"--host_idx={index}"], environment | gpus)
        for index, gpus in enumerate(_gpu_shares(job))
    ]


def run(job: Submission) -> tuple[int, str]:
    """Returns the status of the first process to fail, and the result that the leader printed."""
    with (
        children.running(commands(job), stdout=subprocess.PIPE) as (processes, _),
        concurrent.futures.ThreadPoolExecutor(len(processes)) as pool,
    ):
        outputs = {pool.submit(process.communicate): process for process in processes}
        ended = (outputs[output] for output in concurrent.futures.as_completed(outputs))
        if (failed := next((process for process in ended if process.returncode), None)) is None:
            return 0, next(iter(outputs)).result()[0]
        if failed.returncode < 0:
            _log.error("Process %d was killed by signal %d.", processes.index(failed), -failed.returncode)
        concurrent.futures.wait(outputs, _GRACE_S)
        for process in processes:
            process.kill()
    return max(failed.returncode, 1), ""


def _gpu_shares(job: Submission) -> list[dict[str, str]]:
    if not (each := job.gpus_per_node):
        return [{"JAX_PLATFORMS": "cpu"}] * job.nodes
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(job.nodes * each)))).split(",")
    if len(names) < job.nodes * each:
        raise ConfigError(f"CUDA_VISIBLE_DEVICES names fewer than {job.nodes * each} GPUs. Lower --nodes.")
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[index * each :][:each])} for index in range(job.nodes)]

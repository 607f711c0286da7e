"""Runs a job's processes on this machine, where they talk over loopback."""

import concurrent.futures
import logging
import os
import socket
import subprocess

from rebec.cluster import children
from rebec.cluster.submission import Submission
from rebec.core.errors import ConfigError

_GRACE_S = 5  # After one process fails, the others have this long to exit before they are killed.

_log = logging.getLogger(__name__)


def commands(job: Submission) -> list[children.Command]:
    """Returns the command for each of the job's processes, with a free port for their coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator_flags = [f"--server_addr=127.0.0.1:{probe.getsockname()[1]}", f"--num_hosts={job.nodes}"]
    environment = {**job.environment, **job.code, **job.credentials}
    return [
        children.Command([*job.arguments, *coordinator_flags, f"--host_idx={index}"], environment | gpus)
        for index, gpus in enumerate(_gpu_shares(job))
    ]


def run(job: Submission) -> tuple[int, str]:
    """Runs the job. Returns 0 and process 0's standard output, or else the first failure's exit status and ""."""
    with (
        children.running(commands(job), stdout=subprocess.PIPE) as (processes, _),
        concurrent.futures.ThreadPoolExecutor(len(processes)) as pool,
    ):
        outputs = {pool.submit(process.communicate): process for process in processes}
        ended = (outputs[output] for output in concurrent.futures.as_completed(outputs))
        failed = next((process for process in ended if process.returncode), None)
        if failed is None:
            leader_stdout, _ = next(iter(outputs)).result()
            return 0, leader_stdout
        if failed.returncode < 0:
            _log.error("Process %d was killed by signal %d.", processes.index(failed), -failed.returncode)
        concurrent.futures.wait(outputs, _GRACE_S)
        for process in processes:
            process.kill()
    return max(failed.returncode, 1), ""


def _gpu_shares(job: Submission) -> list[dict[str, str]]:
    """Returns the environment variables that give each process its own GPUs, or the CPU."""
    per_process = job.gpus_per_node
    if not per_process:
        return [{"JAX_PLATFORMS": "cpu"}] * job.nodes
    total = job.nodes * per_process
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(total)))).split(",")
    if len(names) < total:
        raise ConfigError(f"CUDA_VISIBLE_DEVICES names fewer than {total} GPUs. Lower --nodes.")
    shares = [names[start : start + per_process] for start in range(0, total, per_process)]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]

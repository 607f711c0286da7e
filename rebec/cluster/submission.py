"""What is asked of a cluster, and how its client program is called."""

import dataclasses
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from rebec.core import waits
from rebec.core.errors import ConfigError


class ClusterError(OSError):
    """The cluster's own program failed."""


@dataclasses.dataclass(frozen=True)
class Submission:
    arguments: Sequence[str]  # Of `rebec`, in each process.
    environment: Mapping[str, str]
    folder: str  # The run's, as an absolute path.
    nodes: int
    gpus_per_node: int
    code: Mapping[str, str]  # More of the environment, which only its owner should read.
    credentials: Mapping[str, str]  # More still, which no script or printed manifest may hold.

    @property
    def name(self) -> str:
        """The folder's name, in the letters that every scheduler allows."""
        words = re.findall(r"[a-z0-9]+", Path(self.folder).name.lower())
        return "-".join(["rebec", *words])[:40].rstrip("-")


def setting_flags(settings: Mapping[str, str]) -> list[str]:
    return [f"--fdl.{name}={text}" for name, text in settings.items()]


def call(command: Sequence[str], document: str = "", environment: Mapping[str, str] | None = None) -> str:
    try:
        with waits.announced(lambda: f"{command[0]} to answer"):
            done = subprocess.run(command, input=document, capture_output=True, text=True, env=environment)
    except FileNotFoundError:
        raise ConfigError(
            f"There is no {command[0]} on this machine. Launch from one that has it, or pass --dry_run."
        ) from None
    if done.returncode:
        raise ClusterError(f"{command[0]} did not take the job: {done.stderr.strip()}")
    return done.stdout.strip()

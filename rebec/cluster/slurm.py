"""A job as a Slurm batch script that saves before its time limit, requeues itself and resumes."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from rebec.cluster.children import this_program
from rebec.cluster.submission import Submission, call
from rebec.core import storage
from rebec.core.errors import ConfigError

_WARNING_S = 180  # Before the time limit, to save. Slurm may give the warning up to a minute sooner.
_OWN_FLAGS = {
    "--nodes": "--nodes",
    "-N": "--nodes",
    "--gpus-per-node": "--gpus_per_node",
    "--time": "--time",
    "-t": "--time",
}
_SETS_CORES = ("--cpus-per-task", "-c", "--cpus-per-gpu", "--exclusive")
_LONG_NAMES = {"-p": "--partition", "-A": "--account", "-J": "--job-name", "-o": "--output"}
_OTHER_JOB = ("--wrap", "--array", "-a", "--ntasks", "-n")  # With these, it would not be the job that was checked.
# Defaults in the environment that would change the job, and that no option of Rebec's overrides.
_RESHAPING = ("SBATCH_ARRAY_INX", "SBATCH_NO_REQUEUE", "SBATCH_WAIT", "SBATCH_ERROR")
_OTHER_GPUS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_TASK", "SBATCH_GPUS_PER_SOCKET")

Option = tuple[str, str | None]
Options = Mapping[str, str | None]


def options_of(job: Submission, time: str | None, given: Sequence[Option], trials: Sequence[int] = ()) -> Options:
    """All that `sbatch` is told. With `trials`, the job is an array with one task for each."""
    options: dict[str, str | None] = {}
    for name, value in given:
        if options.setdefault(name, value) != value:
            raise ConfigError(f"Slurm's {name} is given as both {options[name]} and {value}. Leave one out.")
    wanted: dict[str, str | None] = {
        "--job-name": job.name,
        "--nodes": str(job.nodes),
        "--ntasks-per-node": "1",
        "--output": f"{str(log_folder(job)).replace('%', '%%')}/slurm-{'%A_%a' if trials else '%j'}.out",
        "--open-mode": "append",
        "--requeue": None,
        "--signal": f"TERM@{min(_WARNING_S, _seconds(time) // 3) if time else _WARNING_S}",
    }
    if time:
        wanted["--time"] = time
    if job.gpus_per_node:
        wanted["--gpus-per-node"] = str(job.gpus_per_node)
    if job.gpus_per_node and not any(name in _SETS_CORES for name in options):
        wanted["--cpus-per-gpu"] = "4"  # Slurm's default is one core for the whole node.
    if trials:
        wanted["--array"] = ",".join(map(str, trials))
    return wanted | options


def script(job: Submission, options: Options) -> str:
    is_array = "--array" in options
    command = shlex.join([*this_program(), *job.arguments]) + " --trial=$SLURM_ARRAY_TASK_ID" * is_array
    this_job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if is_array else "$SLURM_JOB_ID"
    lines = [
        "#!/bin/bash",
        *(_directive(name, value) for name, value in options.items()),
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in {**job.environment, **job.code}.items()),
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        f"srun --whole --export=ALL --kill-on-bad-exit=0 --wait=30 {command}",
        "status=$?",
        "# 75: stopped by SIGTERM, and saved. Any other failure would only happen again.",
        f'if [ $status = 75 ]; then scontrol requeue "{this_job}"; fi',
        "exit $status",
    ]
    return "\n".join(lines)


def submit(job: Submission, options: Options) -> tuple[str, str]:
    """The job's number, and how to follow and cancel it."""
    log_folder(job).mkdir(parents=True, exist_ok=True)
    unwanted = _RESHAPING + (_OTHER_GPUS if job.gpus_per_node else ())
    environment = {name: value for name, value in os.environ.items() if name not in unwanted} | dict(job.credentials)
    # The script's own options lose to variables such as SBATCH_PARTITION, and those lose to arguments.
    arguments = [name if x is None else f"{name}={x}" if name[1] == "-" else name + x for name, x in options.items()]
    answer = call(["sbatch", "--parsable", *arguments], script(job, options) + "\n", environment)
    number = answer.split(";")[0].rpartition(" ")[2]
    log = shlex.quote(f"{log_folder(job)}/slurm-{number}") + ("_*.out" if "--array" in options else ".out")
    return number, f"Status: squeue --job {number}\nFollow: tail -F {log}\nCancel: scancel {number}"


def log_folder(job: Submission) -> Path:
    return Path.cwd() if storage.is_remote(job.folder) else Path(job.folder, "logs")


def parse_options(texts: Sequence[str]) -> list[Option]:
    """Each text holds options as `sbatch` takes them, with a shell's quotes: --qos=high, --qos high or -c 4."""
    options: list[Option] = []
    for text in texts:
        _directive("options", text)
        try:
            words = shlex.split(text)
        except ValueError:
            raise ConfigError(f"--sbatch={text} has a quote that is not closed. Quote it as in a shell.") from None
        for index, word in enumerate(words):
            if match := re.fullmatch(r"(--[\w-]+|-[A-Za-z])=?(.+)?", word):
                options.append((_checked_name(match[1]), match[2]))
            elif index:
                name, value = options.pop()
                options.append((name, word if value is None else f"{value} {word}"))
            else:
                raise ConfigError(f"--sbatch={text} is no option of sbatch. Write it as in --sbatch=--qos=high.")
    return options


def _checked_name(name: str) -> str:
    """`sbatch` also takes the start of a long name."""
    is_abbreviation = name.startswith("--") and name != "--gpus"
    for full in (*_OWN_FLAGS, *_OTHER_JOB):
        if name == full or (is_abbreviation and full.startswith(name)):
            if full in _OWN_FLAGS:
                raise ConfigError(f"Give {name} as Rebec's own {_OWN_FLAGS[full]}, so that the job is fitted to it.")
            raise ConfigError(f"Leave {name} out of --sbatch: Rebec writes the script, with one task for each node.")
    return _LONG_NAMES.get(name, name)


def _directive(name: str, value: str | None) -> str:
    """No shell reads these lines. `sbatch` does, with quoting of its own."""
    if value is None:
        return f"#SBATCH {name}"
    if not value.isprintable() or "\\" in value:
        raise ConfigError(f"Slurm's {name} cannot hold a line break, a control character or a backslash: {value!r}.")
    quoted = value if re.fullmatch(r"[\w@%+=:,./-]+", value) else '"' + value.replace('"', '\\"') + '"'
    return f"#SBATCH {name}{'=' if name.startswith('--') else ' '}{quoted}"


def _seconds(time: str) -> int:
    if not (match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}(?::\d{1,6}){0,2})", time)):
        raise ConfigError(f"--time={time} must be as Slurm takes it: minutes, H:MM:SS or DAYS-H:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or 2**31

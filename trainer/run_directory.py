"""The run directory: what it holds, and the rules for writing to it."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rebec.layers.errors import ConfigError
from rebec.trainer import checkpoints, settings

VERSION = 1

_log = logging.getLogger(__name__)


def write_whole(path: Path, content: bytes) -> None:
    """A kill at any moment leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.unfinished")
    draft.write_bytes(content)
    draft.replace(path)


def _as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **content}, indent=1).encode() + b"\n"


class RunDirectory:
    """Opening one writes nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ConfigError(f"The run directory must be a local or mounted path, not {path}.")
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.summaries = self.path / "summaries" / "train"
        self.kept = self.path / "experiment"  # A local folder with the files that rebuild the run.
        self._record = self.path / "experiment" / "run.json"
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file. Name a folder for the run.")
        # A first start that was killed early leaves only these two.
        others = sorted({entry.name for entry in self.path.glob("[!.]*")} - {"experiment", "logs"})
        if others and not self.has_run:
            raise ConfigError(
                f"{self.path} holds {others[0]} but no Rebec run, so it is left untouched. Choose an empty folder; "
                "to start from the weights of a Pax run, name that run in INIT_FROM."
            )

    @property
    def has_run(self) -> bool:
        return self._record.exists()

    @property
    def starts(self) -> list[dict[str, Any]]:
        """What each start of the run was given, oldest first."""
        return self._read(self._record)["starts"] if self.has_run else []

    def check_same_run(self, new_settings: Mapping[str, Any], allow_change: bool) -> None:
        changes = settings.material_changes(self._read(self.path / "config.json")["settings"], new_settings)
        lines = "".join(f"\n  {path}: {json.dumps(old)} -> {json.dumps(new)}" for path, old, new in changes)
        if changes and not allow_change:
            raise ConfigError(
                f"The run in {self.path} was trained with other settings:{lines}\nPass --allow_config_change to carry "
                "on with the new ones, leave out --exp to carry on with the old, or choose another --job_log_dir."
            )
        if changes:
            _log.warning("Carrying on with changed settings:%s", lines)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes this process the only writer, and copies its log here."""
        with contextlib.ExitStack() as stack:
            try:
                (self.path / "logs").mkdir(parents=True, exist_ok=True)
                log_file = stack.enter_context(open(self.path / "logs" / "process_0.log", "a", encoding="utf-8"))
            except OSError as error:
                raise ConfigError(f"{self.path} cannot be written: {error.strerror}. Choose another folder.") from None
            try:
                fcntl.flock(log_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another process is training in {self.path}. Stop it, or choose another folder."
                ) from None
            except OSError as error:
                _log.warning("This file system has no locks (%s): run only one job in %s.", error.strerror, self.path)
            handler = logging.StreamHandler(log_file)
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            logging.getLogger("rebec").addHandler(handler)
            stack.callback(logging.getLogger("rebec").removeHandler, handler)
            yield

    def record_start(self, start: Mapping[str, Any], kept: Mapping[str, bytes], table: Mapping[str, Any]) -> None:
        for name, content in kept.items():
            write_whole(self.kept / name, content)
        write_whole(self._record, _as_json({"starts": [*self.starts, start]}))
        write_whole(self.path / "config.json", _as_json({"settings": table}))
        write_whole(self.path / "config.txt", settings.as_text(table).encode(errors="backslashreplace"))

    def set_aside_after(self, step: int) -> None:
        """Moves later and unfinished checkpoints out of the run's way, with a copy of the metrics. Deletes nothing."""
        later = [checkpoint.folder for checkpoint in checkpoints.saved(self.checkpoints) if checkpoint.step > step]
        later += self.checkpoints.glob("*.orbax-checkpoint-tmp*")
        metrics = [path for path in self.path.glob("metrics.jsonl") if path.stat().st_size]
        if not later and (step or not metrics):  # A start from nothing must not erase the figures of an unsaved one.
            return
        (self.path / "set_aside").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"after_step_{step}_", dir=self.path / "set_aside"))
        for path in metrics:
            shutil.copy(path, folder)
        for path in later:
            path.rename(folder / path.name)
        _log.warning("Set aside in %s: %s", folder, ", ".join(path.name for path in later or metrics))

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            is_newer = content["version"] > VERSION
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(
                f"{path} cannot be read ({error}). Start a new run from this one with INIT_FROM."
            ) from None
        if is_newer:
            raise ConfigError(f"{self.path} was written by a newer Rebec. Upgrade to read it.")
        return content

"""Reads and writes a run's two records, with a spare copy, so that losing one strands no checkpoint."""

import functools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebec.core import storage
from rebec.core.errors import ConfigError
from rebec.runs import migrations

RUN, CONFIG, SPARE = "experiment/run.json", "config.json", "experiment/spare.json"

_OF_A_START = {"name": str, "unsaved": list, "overrides": dict, "paths": dict, "chosen": dict, "step": int}
_ALSO_OF_A_START = {"experiment", "source_folder", "mesh", "restore_step", "held_out", "time", "versions", "git_commit"}

_log = logging.getLogger(__name__)


def as_files(run: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that hold these contents, by their path in the run."""
    texts = {
        name: json.dumps({"version": migrations.VERSION, **content}, indent=1) + "\n"
        for name, content in {RUN: run, CONFIG: config}.items()
    }
    texts[SPARE] = json.dumps({"checksum": storage.checksum_of_json(texts), "files": texts})
    return {name: text.encode() for name, text in texts.items()}


def read(folder: Path, name: str) -> dict[str, Any] | None:
    """A record in today's format; None if neither it nor its spare is whole. A read that fails is raised."""
    stored = storage.content_of(folder / name)
    if (content := _parsed(folder, name, stored)) is not None:
        _refuse_flipped_bit(storage.absolute(folder), name, stored)
        return content
    if spare := _spare(folder, name):
        _warn_once(os.fspath(storage.absolute(folder / name)))
    return _parsed(folder, name, spare)


def damaged_content(folder: Path, name: str) -> bytes:
    """What the file holds, if that is no record. It may be an edit that went wrong, so it is worth keeping."""
    stored = storage.content_of(folder / name)
    return stored if _parsed(folder, name, stored) is None else b""


def _spare(folder: Path, name: str) -> bytes:
    try:
        stored = json.loads(storage.content_of(folder / SPARE))
        is_whole = stored["checksum"] == storage.checksum_of_json(stored["files"])
        return stored["files"][name].encode() if is_whole else b""
    except (ValueError, KeyError, TypeError):
        return b""


@functools.lru_cache(maxsize=64)  # A record is read many times, and is compared with its spare only once.
def _refuse_flipped_bit(folder: Path, name: str, stored: bytes) -> None:
    """A greater difference in a well-formed record is an edit. One bit may be an edit too, as from 2 to 3."""
    spare = _spare(folder, name)
    if len(stored) == len(spare) and (int.from_bytes(stored) ^ int.from_bytes(spare)).bit_count() == 1:
        lines = enumerate(zip(stored.splitlines(), spare.splitlines(), strict=False), 1)
        number = next((number for number, (ours, theirs) in lines if ours != theirs), 1)
        raise ConfigError(
            f"Line {number} of {folder / name} differs by one bit from what Rebec wrote. If you edited it, delete "
            f"{folder / SPARE}. Otherwise it is damaged: delete {folder / name}, and its spare copy will be read."
        )


@functools.cache
def _warn_once(file: str) -> None:
    _log.warning("%s is missing or damaged, so its spare copy is read. Training on will write it again.", file)


def _parsed(folder: Path, name: str, stored: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(stored.decode())
        is_newer = content["version"] > migrations.VERSION
        if not is_newer:
            content = migrations.migrate_run(content) if name == RUN else migrations.migrate_config(content)
            is_whole = _is_a_run(content) if name == RUN else "train.num_train_steps" in dict(content["settings"])
            return content if is_whole and content["version"] == migrations.VERSION else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    _refuse_flipped_bit(storage.absolute(folder), name, stored)
    raise ConfigError(f"{folder} was written by a newer Rebec. Upgrade to read it.")


def _is_a_run(content: Mapping[str, Any]) -> bool:
    def is_a_start(start: Mapping[str, Any]) -> bool:
        has_kinds = all(isinstance(start[key], kind) for key, kind in _OF_A_START.items())
        return has_kinds and start.keys() >= _ALSO_OF_A_START and start["tokenizer"].keys() >= {"file", "fingerprint"}

    return isinstance(content["defaults"], dict) and bool(content["starts"]) and all(map(is_a_start, content["starts"]))

"""Reads and writes a run's two records, with a spare copy, so that losing one strands no checkpoint."""

import functools
import json
import logging
import os
import zlib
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
    texts[SPARE] = json.dumps({"checksum": _checksum(texts), "files": texts})
    return {name: text.encode() for name, text in texts.items()}


def read(folder: Path, name: str) -> dict[str, Any] | None:
    """A record in today's format; None if neither it nor its spare is whole. A read that fails is raised."""
    stored, spare = storage.content_of(folder / name), _spare(folder).get(name, "").encode()
    content = _parsed(folder, name, stored)
    if spare and (content is None or _differ_by_one_bit(stored, spare)):
        _warn_once(os.fspath(storage.absolute(folder / name)))
        return _parsed(folder, name, spare)
    return content


def _checksum(texts: Mapping[str, str]) -> int:
    return zlib.crc32(json.dumps(texts, sort_keys=True).encode())


def _spare(folder: Path) -> dict[str, str]:
    try:
        stored = json.loads(storage.content_of(folder / SPARE))
        return stored["files"] if stored["checksum"] == _checksum(stored["files"]) else {}
    except (ValueError, KeyError, TypeError):
        return {}


def _differ_by_one_bit(one: bytes, other: bytes) -> bool:
    """Any greater difference in a record that is still well formed is taken for the user's edit."""
    return len(one) == len(other) and (int.from_bytes(one) ^ int.from_bytes(other)).bit_count() == 1


@functools.cache
def _warn_once(file: str) -> None:
    _log.warning("%s is missing or damaged, so its spare copy is read. Training on will write it again.", file)


def _parsed(folder: Path, name: str, stored: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(stored.decode("utf-8-sig"))
        is_newer = content["version"] > migrations.VERSION
        if not is_newer:
            content = migrations.migrate_run(content) if name == RUN else migrations.migrate_config(content)
            is_whole = _is_a_run(content) if name == RUN else "train.num_train_steps" in dict(content["settings"])
            return content if is_whole and content["version"] == migrations.VERSION else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    raise ConfigError(f"{folder} was written by a newer Rebec. Upgrade to read it.")


def _is_a_run(content: Mapping[str, Any]) -> bool:
    def is_a_start(start: Mapping[str, Any]) -> bool:
        has_kinds = all(isinstance(start[key], kind) for key, kind in _OF_A_START.items())
        return has_kinds and start.keys() >= _ALSO_OF_A_START and start["tokenizer"].keys() >= {"file", "fingerprint"}

    return isinstance(content["defaults"], dict) and bool(content["starts"]) and all(map(is_a_start, content["starts"]))

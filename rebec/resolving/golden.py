"""Keeps each experiment's resolved config as a text file, so that a review shows which experiments an edit changed."""

import difflib
import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rebec.core import storage
from rebec.core.errors import ConfigError
from rebec.core.mesh import Devices
from rebec.experiments.base import BaseExperiment
from rebec.experiments.init_from import path_in
from rebec.experiments.knobs import raw_knob
from rebec.pax import device_counts
from rebec.resolving import lost_knobs, own_devices
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import probe_of
from rebec.resolving.user_code import loading, project
from rebec.runs import settings

_HEADER = "# Written by `rebec golden --update`.\n"


class Outcome(NamedTuple):
    """How one experiment's config compares with its file."""

    name: str
    status: Literal["same", "changed", "new", "removed", "refused"]
    detail: str = ""  # The lines that differ, or why the experiment is refused.


def compare(experiments: Mapping[str, type[BaseExperiment]], folder: Path, update: bool) -> list[Outcome]:
    """Compares each experiment with its file in `folder`. `update` rewrites the files, and removes those left over."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name a folder for the golden configs.")
    files = {name: folder / f"{urllib.parse.quote(name, safe='')}.txt" for name in experiments}
    stored = {file: text for file in sorted(folder.glob("*.txt")) if (text := _read(file)) is not None}
    for file in files.values():
        if file not in stored and storage.content_of(file):
            raise ConfigError(f"{file} exists, and this command did not write it. Move it, or choose another folder.")

    outcomes = []
    for name, cls in experiments.items():
        old = stored.pop(files[name], None)
        try:
            new = text_of(cls)
        except ConfigError as error:
            outcomes.append(Outcome(name, "refused", str(error)))
            continue
        if old is None:
            outcomes.append(Outcome(name, "new"))
        else:
            outcomes.append(Outcome(name, "same" if old == new else "changed", _difference(old, new)))
        if update and old != new:
            storage.write_whole(files[name], (_HEADER + new).encode(errors="backslashreplace"))
    for file in stored:
        outcomes.append(Outcome(urllib.parse.unquote(file.stem), "removed"))
        if update:
            file.unlink()
    return outcomes


def text_of(cls: type[BaseExperiment]) -> str:
    """Returns the experiment's settings as text that is the same on every machine.

    For that, it leaves out what Rebec chooses for the device, and reads nothing from the weights in INIT_FROM.
    """
    with loading.blaming_users_code():
        experiment = cls()
        source, tokenizer = path_in(experiment, "INIT_FROM"), path_in(experiment, "TOKENIZER")
        if source:
            vars(experiment)["INIT_FROM"] = None
        devices = own_devices.of(experiment, Overrides()) or Devices(1)
        with device_counts.assumed(devices):
            probe = probe_of(experiment, Overrides(), None, refit=False, devices=devices)
            lost_knobs.check(probe)
    resolved, job = probe.experiment, probe.job
    table: dict[str, object] = {"mesh": list(job.mesh_shape) or "auto"}
    for knob in ("SWEEP", "SWEEP_TRIALS"):
        table |= settings.flatten(raw_knob(resolved, knob), knob)
    table |= job.settings()
    if source:
        table["train.init_from"] = settings.flatten(source)[""]
    text = settings.as_text(table)
    # A name on the Hub has been pinned to its newest commit. Extra tokens may follow it within the quotes.
    text = text.replace(json.dumps(path_in(resolved, "TOKENIZER"))[:-1], json.dumps(tokenizer)[:-1])
    return _without_folders(text)


def _without_folders(text: str) -> str:
    """Makes paths relative to the project, to the folder that it is in, or to the home folder."""
    root = project.nearest().root
    beside = [] if root.parent == Path.home() else [(root.parent, "..")]
    for folder, name in [(root, "."), *beside, (Path.home(), "~")]:
        for spelling in {str(folder), os.path.realpath(folder)} - {os.sep}:
            quoted = re.escape(json.dumps(spelling, ensure_ascii=False)[1:-1])
            text = re.sub(rf'(?<=[":]){quoted}(?=[/"])', name, text)
    return text


def _read(file: Path) -> str | None:
    """Returns the text of a golden config, whatever line ends git or an editor gave it, or None for another file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        return None
    return text.removeprefix(_HEADER).rstrip() + "\n" if text.startswith(_HEADER) else None


def _difference(old: str, new: str) -> str:
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=0))[2:]
    return "\n".join(line for line in lines if not line.startswith("@@"))

"""Packs the user's code into environment variables as a job is submitted, and unpacks it in the job's processes."""

import atexit
import base64
import functools
import io
import itertools
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.core.errors import ConfigError
from rebec.pax import checkout
from rebec.resolving.user_code import importer, kept_code, lab, loading, lookup, modules
from rebec.resolving.user_code.modules import Module

MAX_CHARS = 1_000_000  # Kubernetes stores no object much larger.
_PIECE_CHARS = 100_000  # Linux allows 128 KiB in one variable.
_VARIABLE = "REBEC_SOURCE_{}"
_INDEX = "folders.json"  # This file in the archive says where the originals lie, and names the lab's modules.


class Snapshot(NamedTuple):
    """The user's code, ready to be passed to a job."""

    code: dict[str, str]  # The environment variables that hold the zipped code.
    credentials: dict[str, str]  # The variables with the credentials taken out of the code. Never print or store them.
    notes: list[str]  # Sentences that tell the user which files travel with the job, and which do not.


def pack(cls: type, others: Sequence[str] = ()) -> Snapshot:
    """Packs the user's modules that `cls` and the modules in `others` need, and the rest of their packages."""
    others = [*others, *lab.named_modules()]
    named = [module for module in (lookup.module_of(cls), *map(modules.loaded, others)) if module]
    if not named:
        return Snapshot({}, {}, [])
    main = named[0]
    needed = lookup.modules_of(cls, others)
    kept = kept_code.keep([*needed, *_unimported(main, needed)], [module.name for module in named])
    lab_modules = [loading.single_file(name) or name for name in lab.named_modules()]
    text = _zipped(kept.files | {_INDEX: json.dumps([str(main.folder), kept.folders, lab_modules]).encode()})
    if len(text) > MAX_CHARS:
        raise ConfigError(
            f"The code of {main.original} packs into {len(text):,} characters, and a job carries at most "
            f"{MAX_CHARS:,}. Install its large packages where the job runs."
        )
    starts = range(0, len(text), _PIECE_CHARS)
    code = {_VARIABLE.format(index): text[start : start + _PIECE_CHARS] for index, start in enumerate(starts)}
    notes = [f"These files travel with the job: {', '.join(kept.files)}", *kept.notes()]
    return Snapshot(code, _merged_credentials(kept), notes)


def _zipped(files: Mapping[str, bytes]) -> str:
    """Returns a zip archive in base64. It holds no timestamps, so the same files give the same text."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue()).decode()


def _merged_credentials(kept: kept_code.KeptCode) -> dict[str, str]:
    credentials: dict[str, str] = {}
    for path, variables in kept.credentials.items():
        for name, value in variables.items():
            if credentials.setdefault(name, value) != value:
                raise ConfigError(f"{path} and another file each spell out a {name}. Read them from os.environ.")
    return credentials


def _unimported(main: Module, imported: Sequence[Module]) -> list[Module]:
    """Returns the other modules of the packages in `main`'s folder, which the job may import by a computed name."""
    packages = {Path(main.path).parts[0]} if "/" in main.path else set()
    for module in imported:
        if module.folder == main.folder and module.original.name == "__init__.py":
            packages.add(Path(module.path).parts[0])
    root = main.file.parents[main.path.count("/")]
    known = {module.path for module in imported}
    rest = []
    for package in sorted(packages):
        if checkout.is_paxs(package):  # A copy of Pax's framework would hide the aliases.
            continue
        for file in sorted((root / package).rglob("*.py")):
            path = file.relative_to(root)
            parts = path.with_suffix("").parts
            if all(map(str.isidentifier, parts)) and str(path) not in known:  # No import reaches a hidden file.
                rest.append(Module(".".join(parts).removesuffix(".__init__"), file, main.folder / path))
    ignored = kept_code.ignored_by_git([module.file for module in rest if module.file == module.original])
    return [module for module in rest if module.file not in ignored and module.file.is_file()]


@functools.cache
def folder() -> Path | None:
    """Unpacks the user's code that a launched job carries, makes it importable, and returns its folder.

    It returns None if this process was given no such code.
    """
    pieces = (os.environ.get(_VARIABLE.format(index), "") for index in itertools.count())
    text = "".join(itertools.takewhile(bool, pieces))
    if not text:
        return None
    unpacked = tempfile.mkdtemp(prefix="rebec-")
    atexit.register(shutil.rmtree, unpacked)
    zipfile.ZipFile(io.BytesIO(base64.b64decode(text))).extractall(unpacked)
    original, folders, _ = json.loads(Path(unpacked, _INDEX).read_text())
    importer.Copy(Path(unpacked), Path(original), folders).install()
    return Path(unpacked)


def lab_modules() -> list[str] | None:
    """Returns the modules that --module or pyproject.toml named at launch, or None if no code was packed."""
    copy = folder()
    return json.loads((copy / _INDEX).read_text())[2] if copy else None

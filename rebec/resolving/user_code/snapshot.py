"""The user's code as it was when a job was submitted. The job's processes find it in their environment."""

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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.core.errors import ConfigError
from rebec.resolving.user_code import importer, kept_code, lookup, modules
from rebec.resolving.user_code.modules import Module

MAX_CHARS = 1_000_000  # Kubernetes stores no object much larger.
_PIECE_CHARS = 100_000  # Linux allows 128 KiB in one variable.
_VARIABLE = "REBEC_SOURCE_{}"
_FOLDERS = "folders.json"  # Where the originals lie.


class Snapshot(NamedTuple):
    code: dict[str, str]  # Environment variables, as are the next.
    credentials: dict[str, str]  # Those that were taken out of the code. They must not be printed or stored.
    notes: list[str]  # What travels, and what does not.


def pack(cls: type, others: Sequence[str] = ()) -> Snapshot:
    """The user's modules that the class and the `others` need, and the rest of the packages in its folder."""
    named = [module for module in (lookup.module_of(cls), *map(modules.loaded, others)) if module]
    if not named:
        return Snapshot({}, {}, [])
    own, found = named[0], lookup.modules_of(cls, others)
    packages = {Path(x.path).parts[0] for x in found if x.folder == own.folder and x.original.name == "__init__.py"}
    packages |= {Path(own.path).parts[0]} if "/" in own.path else set()
    kept = kept_code.keep([*found, *_unimported(own, sorted(packages), found)], [module.name for module in named])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        contents = kept.files | {_FOLDERS: json.dumps([str(own.folder), kept.folders]).encode()}
        for name in sorted(contents):
            archive.writestr(zipfile.ZipInfo(name), contents[name], zipfile.ZIP_DEFLATED)
    if len(text := base64.b64encode(buffer.getvalue()).decode()) > MAX_CHARS:
        raise ConfigError(
            f"The code of {own.original} packs into {len(text):,} characters, and a job carries at most "
            f"{MAX_CHARS:,}. Install its large packages where the job runs."
        )
    credentials: dict[str, str] = {}
    for path, variables in kept.credentials.items():
        if clashes := [name for name, value in variables.items() if credentials.setdefault(name, value) != value]:
            raise ConfigError(f"{path} and another file each spell out a {clashes[0]}. Read them from os.environ.")
    starts = range(0, len(text), _PIECE_CHARS)
    code = {_VARIABLE.format(index): text[start : start + _PIECE_CHARS] for index, start in enumerate(starts)}
    return Snapshot(code, credentials, [f"These files travel with the job: {', '.join(kept.files)}", *kept.notes()])


def _unimported(own: Module, packages: Sequence[str], imported: Sequence[Module]) -> list[Module]:
    """The job may yet import them by a computed name. No import reaches a hidden file or folder."""
    root = own.file.parents[own.path.count("/")]
    paths = [file.relative_to(root) for package in packages for file in sorted((root / package).rglob("*.py"))]
    known = {module.path for module in imported}
    rest = [
        Module(".".join(parts).removesuffix(".__init__"), root / path, own.folder / path)
        for path in paths
        if all(map(str.isidentifier, parts := path.with_suffix("").parts)) and str(path) not in known
    ]
    ignored = kept_code.ignored_by_git([module.file for module in rest if module.file == module.original])
    return [module for module in rest if module.file not in ignored and module.file.is_file()]


@functools.cache
def folder() -> Path | None:
    """Where to look for the experiment; None outside a job that carries code."""
    pieces = (os.environ.get(_VARIABLE.format(index), "") for index in itertools.count())
    if not (text := "".join(itertools.takewhile(bool, pieces))):
        return None
    atexit.register(shutil.rmtree, unpacked := tempfile.mkdtemp(prefix="rebec-"))
    zipfile.ZipFile(io.BytesIO(base64.b64decode(text))).extractall(unpacked)
    original, folders = json.loads(Path(unpacked, _FOLDERS).read_text())
    importer.Copy(Path(unpacked), Path(original), folders).install()
    return Path(unpacked)

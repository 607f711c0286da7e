"""The user's code as it was when a job was submitted. It travels in the job's environment, which any cluster keeps."""

import atexit
import base64
import functools
import io
import itertools
import logging
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from rebec.experiments import copies, sources
from rebec.layers.errors import ConfigError

MAX_CHARS = 1_000_000  # Kubernetes stores no object much larger.
_PIECE_CHARS = 100_000  # Linux allows 128 KiB in one variable.
_VARIABLE = "REBEC_SOURCE_{}"

_log = logging.getLogger(__name__)


def pack(cls: type) -> dict[str, str]:
    """The modules that the class has imported from its folder, and the rest of their packages."""
    files, root = sources.collect(cls), sources.folder_of(cls)
    if root is None:
        return {}
    if not sources.importable_as(cls):
        _log.warning("%s was made by a function, so its code is read when the job starts, and not now.", cls.__name__)
        return {}
    for package in {Path(name).parts[0] for name in files if "/" in name}:
        files |= {str(file.relative_to(root)): file.read_bytes() for file in (root / package).rglob("*.py")}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.comment = os.fsencode(sources.original_folder_of(cls) or root)
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    if len(text := base64.b64encode(buffer.getvalue()).decode()) > MAX_CHARS:
        raise ConfigError(
            f"The code in {root} packs into {len(text):,} characters, and a job carries at most {MAX_CHARS:,}. "
            "Install its large packages where the job runs."
        )
    starts = range(0, len(text), _PIECE_CHARS)
    return {_VARIABLE.format(index): text[start : start + _PIECE_CHARS] for index, start in enumerate(starts)}


@functools.cache
def folder() -> Path | None:
    """Where to look for the experiment; None outside a job that carries code."""
    pieces = (os.environ.get(_VARIABLE.format(index), "") for index in itertools.count())
    if not (text := "".join(itertools.takewhile(bool, pieces))):
        return None
    atexit.register(shutil.rmtree, unpacked := tempfile.mkdtemp(prefix="rebec-"))
    (archive := zipfile.ZipFile(io.BytesIO(base64.b64decode(text)))).extractall(unpacked)
    copies.Copy(Path(unpacked), Path(os.fsdecode(archive.comment))).install()
    return Path(unpacked)

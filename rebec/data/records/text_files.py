"""Opens a file as UTF-8 text, which may be compressed."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from rebec.core.errors import ConfigError
from rebec.data.records.streams import Decompressor, MultiStreamReader

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SAVE_AS_UTF8 = "Save it as UTF-8, or leave it out with a glob."

# Corpora are often packed with `zstd --long=31`, whose window is larger than the library accepts by default.
_new_zstd = functools.partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31})
_DECOMPRESSORS: dict[str, Callable[[], Decompressor]] = {
    ".zst": _new_zstd,
    ".zstd": _new_zstd,
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
}
_COMPRESSED = (".gz", *_DECOMPRESSORS)
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def format_of(file: Path) -> str:
    """Returns a file's suffix in lower case, without that of its compression: ".jsonl" for "a.jsonl.gz"."""
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    """Opens a UTF-8 file, without its byte order mark and with plain line ends. Any other encoding is refused."""
    if format_of(file) in _SPREADSHEETS:
        raise ConfigError(f'{file} is a spreadsheet. Save its sheet as "CSV UTF-8", or leave it out with a glob.')
    try:
        with _decoded(file) as stream:
            yield stream
    except UnicodeDecodeError:
        raise ConfigError(f"{file}, line {_undecodable_line(file)} is not UTF-8. {SAVE_AS_UTF8}") from None


@contextlib.contextmanager
def _decoded(file: Path) -> Iterator[IO[str]]:
    suffix = file.suffix.lower()
    with blaming(file, EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError), open(file, "rb") as stored:
        content: Any = gzip.GzipFile(fileobj=stored) if suffix == ".gz" else stored
        if suffix in _DECOMPRESSORS:
            content = io.BufferedReader(MultiStreamReader(stored, _DECOMPRESSORS[suffix]), 2**16)
        with io.TextIOWrapper(content, encoding="utf-8-sig") as stream:
            yield stream


def _undecodable_line(file: Path) -> int:
    """Returns the first line that is not UTF-8. The decoder's error gives only an offset in its last block of bytes."""
    line = 1
    try:
        with _decoded(file) as stream:
            while text := stream.readline(2**16):
                line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
    return line


@contextlib.contextmanager
def blaming(file: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns an OSError, or any of `errors`, into a ConfigError which says that `file` cannot be read."""
    errors += (OSError,)
    try:
        yield
    except ConfigError:
        raise
    except errors as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise ConfigError(f"{file} cannot be read: {cause}. Replace it, or leave it out with a glob.") from None

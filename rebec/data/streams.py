"""Decompresses a file of several streams to its end.

The standard library takes a damaged stream after the first, or padding, for the end of the file, and says nothing.
"""

import io
from collections.abc import Callable
from typing import IO, Any

_BLOCK_BYTES = 2**16


class Streams(io.RawIOBase):
    """`start` makes the decompressor of one stream, as `lzma.LZMADecompressor` does."""

    def __init__(self, file: IO[bytes], start: Callable[[], Any]) -> None:
        self._file, self._start, self._stream = file, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            compressed = b""
            if self._stream.eof:
                if not (compressed := self._after_padding(self._stream.unused_data)):
                    return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (compressed := self._file.read(_BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a compressed stream")
            data = self._stream.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _after_padding(self, rest: bytes) -> bytes:
        """Only a few zeros are padding. Many are what an unfinished download leaves in place of its data."""
        zeros = 0
        while True:
            start = rest.lstrip(b"\0")
            zeros += len(rest) - len(start)
            if zeros > _BLOCK_BYTES:
                raise EOFError("a long run of zeros follows one of its compressed streams")
            if start or not (rest := self._file.read(_BLOCK_BYTES)):
                return start

"""Decompresses a file of several streams to its end.

The standard library silently takes padding, or a damaged stream after the first, for the end of the file.
"""

import io
from collections.abc import Callable
from typing import IO, Any, Protocol

_BLOCK_BYTES = 2**16


class Decompressor(Protocol):
    """The decompressor of one stream, such as `lzma.LZMADecompressor`."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class MultiStreamReader(io.RawIOBase):
    """Reads the decompressed bytes of all the streams in a file, with a new decompressor for each stream."""

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Decompressor]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._stream = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            compressed = b""
            if self._stream.eof:
                compressed = self._after_padding(self._stream.unused_data)
                if not compressed:
                    return 0
                self._stream = self._new_decompressor()
            elif self._stream.needs_input:
                compressed = self._file.read(_BLOCK_BYTES)
                if not compressed:
                    raise EOFError("it ends in the middle of a compressed stream")
            data = self._stream.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _after_padding(self, rest: bytes) -> bytes:
        """Skips the zeros after a stream, and returns the start of the next stream, or nothing at the file's end.

        Only a few zeros count as padding. A long run of them is what an unfinished download leaves in place of data.
        """
        zeros = 0
        while True:
            start = rest.lstrip(b"\0")
            zeros += len(rest) - len(start)
            if zeros > _BLOCK_BYTES:
                raise EOFError("a long run of zeros follows one of its compressed streams")
            if start:
                return start
            rest = self._file.read(_BLOCK_BYTES)
            if not rest:
                return b""

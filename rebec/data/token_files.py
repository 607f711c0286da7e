"""Reads files of token ids: NumPy's, Megatron's and llm.c's, and those with no header, as nanoGPT and Dolma write."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import records

TokenDtype = Literal["uint16", "uint32"]

PART_IDS = 2**16  # The most ids that are read at once.

_DTYPE_OF_SUFFIX = {".u16": "uint16", ".uint16": "uint16", ".u32": "uint32", ".uint32": "uint32"}
SUFFIXES = (".npy", ".bin", *_DTYPE_OF_SUFFIX)

# llm.c starts a file with 256 32-bit numbers. The first two give its kind, and the third counts its ids.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Part(NamedTuple):
    """Consecutive ids of one document, or of several that only end tokens divide."""

    ids: np.ndarray
    ends_document: bool


def read(file: Path, token_dtype: str | None) -> Iterator[Part]:
    """Yields the ids of a file as int32. `token_dtype` is their type if neither the file nor its name gives one."""
    if file.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"{file} is compressed, and ids are read in place. Unpack it.")
    with records.blaming(file, ValueError):
        if index := index_of(file):
            parts = _megatron(file, index)
        elif _is_numpy(file):
            parts = _numpy(file)
        elif _is_llmc(file):
            parts = _llmc(file)
        else:
            parts = _headerless(file, token_dtype)
        for ids, ends_document in parts:
            if ids.min() < 0 or int(ids.max()) >= 2**31:
                invalid = ids.min() if ids.min() < 0 else ids.max()
                raise ConfigError(f"{file} holds {invalid}, which is no token id. Save ids only, without padding.")
            yield Part(np.asarray(ids, "<i4"), ends_document)


def index_of(file: Path) -> Path | None:
    """Returns the index that Megatron keeps beside a .bin file, or None if there is none."""
    index = file.with_suffix(".idx")
    return index if file.suffix.lower() == ".bin" and index.is_file() else None


def require_known_widths(paths: Iterable[Path], vocab_size: int) -> None:
    """Refuses a file that does not say how wide its ids are, if 16 bits are too few for the vocabulary."""
    if vocab_size <= 2**16:
        return
    for file in paths:
        if file.suffix.lower() in (".bin", ".npy") and not (index_of(file) or _is_numpy(file) or _is_llmc(file)):
            raise ConfigError(
                f"{file} has no header, and with a vocabulary of {vocab_size:,} its ids may have 16 or 32 bits. "
                "Set TOKEN_DTYPE='uint32' or 'uint16', whichever it was written with."
            )


def _start(file: Path, size: int) -> bytes:
    with records.blaming(file), file.open("rb") as stream:
        return stream.read(size)


def _is_numpy(file: Path) -> bool:
    return _start(file, len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _is_llmc(file: Path) -> bool:
    return _start(file, 8) in _LLMC_DTYPES


def _documents(file: Path, dtype: np.dtype, lengths: Iterable[int], offset: int = 0) -> Iterator[Part]:
    """Yields documents of these lengths, which lie end to end from the byte `offset` on."""
    with file.open("rb") as stream:
        stream.seek(offset)
        for length in lengths:
            for start in range(0, length, PART_IDS):
                count = min(PART_IDS, length - start)
                yield Part(np.frombuffer(stream.read(count * dtype.itemsize), dtype, count), start + count == length)


def _headerless(file: Path, token_dtype: str | None) -> Iterator[Part]:
    declared = _DTYPE_OF_SUFFIX.get(file.suffix.lower(), token_dtype)
    dtype = np.dtype(declared or "uint16").newbyteorder("<")
    length, rest = divmod(file.stat().st_size, dtype.itemsize)
    if rest:
        raise ConfigError(
            f"{file} cannot be read: it ends in the middle of a {dtype.name} id. Replace it, or check TOKEN_DTYPE."
        )
    sample = np.fromfile(file, dtype, PART_IDS)
    if _seem_to_be_64_bits(sample):
        raise ConfigError(
            f"{file} seems to hold 64-bit ids, which need a header. Save them with numpy.save, or as uint32."
        )
    if declared is None and _seem_to_be_halves(sample):
        raise ConfigError(
            f"{file} seems to start with 32-bit ids or an unknown header. Set TOKEN_DTYPE='uint32', or 'uint16' if "
            "it does hold 16-bit ids throughout."
        )
    if sample.max(initial=0) >= 2**24:
        raise ConfigError(
            f"{file} holds {sample.max()} when read as uint32, so its ids seem to have 16 bits. Set "
            "TOKEN_DTYPE='uint16', or end the file's name in .u16."
        )
    return _documents(file, dtype, [length])


def _seem_to_be_64_bits(numbers: np.ndarray) -> bool:
    """Returns whether the bytes of some numbers are varied 64-bit ids, whose upper halves are all zero."""
    halves = np.frombuffer(numbers.tobytes(), "<u4", numbers.nbytes // 4)
    return not halves[1::2].any() and len(np.unique(halves[::2])) >= 8


def _seem_to_be_halves(numbers: np.ndarray) -> bool:
    """Returns whether 16-bit numbers look like the halves of 32-bit ids, of which the upper ones are tiny or zero."""
    lower, upper = numbers[::2], numbers[1::2]
    if np.count_nonzero(upper[:256] == 0) > 192:
        return True
    return len(upper) >= 8 and upper.max() < 16 and np.median(lower) >= 16


def _llmc(file: Path) -> Iterator[Part]:
    header = _start(file, 12)
    dtype = np.dtype(_LLMC_DTYPES[header[:8]])
    length = int.from_bytes(header[8:], "little")
    if file.stat().st_size != _LLMC_HEADER_BYTES + length * dtype.itemsize:
        raise ConfigError(f"{file} does not hold the {length:,} ids that its llm.c header counts. Replace it.")
    return _documents(file, dtype, [length], _LLMC_HEADER_BYTES)


def _megatron(file: Path, index: Path) -> Iterator[Part]:
    """Reads a .bin file by its index.

    After its header, the index has the length of each sequence, the byte at which each starts, and the sequence with
    which each document starts.
    """
    header = _start(index, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, num_sequences, num_bounds = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise ConfigError(
            f"{index} is no index of integer ids in Megatron's mmap format. Replace it, or move it away to read "
            f"{file.name} as a file with no header."
        )
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    mismatch = ConfigError(f"{index} does not match {file.name}: one is damaged, or from other data. Replace both.")
    if index.stat().st_size < len(header) + 12 * num_sequences + 8 * num_bounds:
        raise mismatch
    lengths = np.memmap(index, "<i4", "r", len(header), num_sequences)
    pointers = np.memmap(index, "<i8", "r", lengths.offset + lengths.nbytes, num_sequences)
    bounds = np.memmap(index, "<i8", "r", pointers.offset + pointers.nbytes, num_bounds)
    position = 0
    for start in range(0, num_sequences, PART_IDS):
        sizes = lengths[start : start + PART_IDS].astype(np.int64) * dtype.itemsize
        if sizes.min() < 0 or np.any(pointers[start : start + PART_IDS] != position + sizes.cumsum() - sizes):
            raise mismatch
        position += int(sizes.sum())
    if position != file.stat().st_size:
        raise mismatch

    def document_ends() -> Iterator[int]:
        yield 0
        # Some writers mark no documents, and then each sequence is one.
        for start in range(0, num_bounds if num_bounds > 1 else num_sequences, PART_IDS):
            first = bounds[start : start + PART_IDS] if num_bounds > 1 else np.arange(start, start + PART_IDS)
            if first.min() < 0 or (num_bounds > 1 and first.max() > num_sequences):
                raise mismatch
            yield from (pointers[first[first < num_sequences]] // dtype.itemsize).tolist()
        yield position // dtype.itemsize

    def document_lengths() -> Iterator[int]:
        for start, stop in itertools.pairwise(document_ends()):
            if stop < start:
                raise mismatch
            yield stop - start

    return _documents(file, dtype, document_lengths())


def _mapped(file: Path) -> np.ndarray:
    array = np.atleast_2d(np.lib.format.open_memmap(file, "r"))
    if array.ndim > 2 or array.dtype.kind not in "iu":
        raise ConfigError(f"{file} holds {array.dtype} in {array.ndim} dimensions. Save ids as integers, in 1 or 2.")
    return array


def _numpy(file: Path) -> Iterator[Part]:
    """Yields each row of an array as a document."""
    rows, width = _mapped(file).shape
    height = max(1, PART_IDS // max(1, width))
    for top in range(0, rows, height):
        for left in range(0, width, PART_IDS):
            # The file is mapped again for each block, so that the pages that were read do not stay in this process.
            for row in np.asarray(_mapped(file)[top : top + height, left : left + PART_IDS]):
                yield Part(row, left + PART_IDS >= width)


def refuse_padding(file: Path, end_id: int | None) -> None:
    """Refuses a NumPy array whose rows seem to be padded with an id other than `end_id`, whose repeats are dropped."""
    if not _is_numpy(file):
        return
    with records.blaming(file, ValueError):
        array = _mapped(file)
    padding = _padding_id(array, end_id) if min(array.shape) > 1 else None
    if padding is not None and padding >= 0:
        raise ConfigError(
            f"The rows of {file} seem to be padded with the id {padding}, which would be learned as text. Pad them "
            "with the end token of TOKENIZER, or save the ids in one dimension, without padding."
        )


def _padding_id(array: np.ndarray, end_id: int | None) -> int | None:
    """Returns the id with which the rows seem to be padded, or None if they seem unpadded.

    That is an id that repeats at one edge of the rows far more than within them. Padding with `end_id` does not count,
    since encoding drops it.
    """
    count = min(len(array), max(2, PART_IDS * 16 // array.shape[1]))
    rows = np.unique(np.linspace(0, len(array) - 1, count).astype(int))
    left_edge = array[rows, :PART_IDS]
    right_edge = array[rows, -PART_IDS:][:, ::-1]
    for sample in (left_edge, right_edge):
        edge_ids, counts = np.unique(sample[:, 0], return_counts=True)
        for candidate in {0, int(edge_ids[counts.argmax()])} - {end_id}:
            matches = sample == candidate
            is_repeat = matches[:, 1:] & matches[:, :-1]
            touches_edge = np.logical_and.accumulate(matches, axis=1)
            is_full = touches_edge[:, -1]
            if is_full.all():
                continue
            # A row of one id throughout may be synthetic data, but a row of zeros is padding.
            counted_rows = touches_edge if candidate == 0 else touches_edge[~is_full]
            repeats_at_edge = np.count_nonzero(counted_rows[:, 1:])
            repeats_within = np.count_nonzero(is_repeat & ~touches_edge[:, 1:])
            margin = 0 if candidate == 0 else 8
            if repeats_at_edge > 4 * repeats_within + margin:
                return candidate
    return None

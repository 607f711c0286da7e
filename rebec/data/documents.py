"""What a data file holds, as a stream of pieces that are small enough to tokenise one by one."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import chat, cutting, records, shapes
from rebec.data.records import Record
from rebec.data.tokenizers import Tokenizer

ID_SUFFIXES = (".npy", ".bin", ".u16", ".uint16")
MAX_EXAMPLE_BYTES = 2**23

_PIECE_SIZE = 2**16  # The most characters or ids in one piece.
# If tables or records were read as prose, the model would learn their syntax without anyone noticing.
_TABLES = (".csv", ".tsv")
_RECORD = re.compile(r'\{ ?"\w+" ?:')
_OR_WHOLE = "or name it .txt to learn it whole."


class Piece(NamedTuple):
    """A document, a part of a long one, a whole example, or the note that a record is left out."""

    kind: Literal["text", "ids", "pair", "chat", "left_out"]
    data: bytes  # Text is UTF-8, ids are int32, and examples are JSON. A record that is left out gives a short reason.
    ends_document: bool
    origin: Record | Path

    @property
    def is_example(self) -> bool:
        return self.kind in ("pair", "chat")

    @property
    def where(self) -> str:
        return self.origin.where if isinstance(self.origin, Record) else str(self.origin)


class Encoded(NamedTuple):
    """The tokens of one piece."""

    ids: np.ndarray
    ends: list[int]  # The position after each document that ends in this piece.
    is_scored: np.ndarray = np.zeros(0, bool)  # Whether each token is part of an answer. Only examples fill this.


@dataclasses.dataclass(frozen=True)
class DocumentReader:
    """Reads files as pieces, and encodes each piece with the tokenizer."""

    tokenizer: Tokenizer
    text_field: str = "text"
    refuses_padding: bool = True
    token_dtype: str | None = None  # The type of the ids in a file that has no header.

    @property
    def identity(self) -> str:
        """A hash of every setting that decides which tokens a file gives."""
        settings = [self.tokenizer.fingerprint, self.text_field, self.refuses_padding, self.token_dtype]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields that are read from a record."""
        return self.text_field, *shapes.FIELDS

    def pieces(self, file: Path) -> Iterator[Piece]:
        """Yields the pieces of a file, whose suffix gives its format."""
        if records.format_of(file) in ID_SUFFIXES:
            yield from _ids(file, self)
        elif records.holds_records(file):
            for record in records.read(file, self.fields):
                yield from self.record_pieces(record)
        elif records.format_of(file) in _TABLES:
            raise ConfigError(f"{file} is a table. Save it as JSONL or Parquet, {_OR_WHOLE}")
        else:
            yield from _cut(_blocks(file), file)

    def record_pieces(self, record: Record) -> Iterable[Piece]:
        """Returns the pieces of a record, whose fields show whether it is plain text, a pair or a conversation."""
        present = {name for name, value in record.fields.items() if value is not None}
        place = record._replace(fields={})
        has_answer = "messages" in present or "completion" in present
        # A text field that the user has named wins over an answer, but the default field does not.
        is_text = self.text_field in present and (self.text_field != "text" or not has_answer)
        is_example = has_answer or "prompt" in present
        if is_text or not is_example:
            return _cut([record.text(self.text_field)], place)
        if "messages" in present:
            try:
                return [_chat(shapes.conversation_of(record), place)]
            except RecursionError:
                raise _too_deep(place.where) from None
        pair = [records.checked_text(record.field(name), record, repr(name)) for name in ("prompt", "completion")]
        return [_example("pair", pair, place)]

    def encode(self, piece: Piece) -> Encoded:
        """Returns the tokens of a piece. A document of text ends with the end token."""
        return next(self.encode_all([piece]))

    def encode_all(self, pieces: Iterable[Piece]) -> Iterator[Encoded]:
        """Yields the tokens of each piece. Texts and chats are tokenised in batches, which is faster."""
        for kind, group in itertools.groupby(pieces, lambda piece: piece.kind):
            alike = list(group)
            if kind == "text":
                texts = ((piece.data.decode(), piece.ends_document) for piece in alike)
                for piece, ids in zip(alike, chat.encode_texts(self.tokenizer, texts), strict=True):
                    yield Encoded(ids, [len(ids)] if piece.ends_document else [])
            elif kind == "ids":
                yield from map(self._encode_ids, alike)
            else:
                yield from self._encode_examples(alike)

    def _encode_ids(self, piece: Piece) -> Encoded:
        ids = np.frombuffer(piece.data, "<i4")
        # The byte tokenizer is only the default, so its end token says nothing about ready-made ids.
        is_last = (ids == self.tokenizer.end_id) & (not self.tokenizer.is_bytes)
        # Repeated end tokens are blank documents, as in rows that are padded with that token.
        is_kept = ~(is_last & np.append(False, is_last[:-1]))
        ids, is_last = ids[is_kept], is_last[is_kept]
        is_last[-1] |= piece.ends_document
        return Encoded(ids, (np.flatnonzero(is_last) + 1).tolist())

    def _encode_examples(self, pieces: list[Piece]) -> Iterator[Encoded]:
        encode = chat.encode_pairs if pieces[0].kind == "pair" else chat.encode_chats
        examples = encode(self.tokenizer, (json.loads(piece.data) for piece in pieces))
        for piece in pieces:
            try:
                ids, is_answer = next(examples)  # An example's error is raised in its own turn.
            except ConfigError as error:
                raise ConfigError(f"{piece.where}: {error}") from None
            except RecursionError:
                raise _too_deep(piece.where) from None
            yield Encoded(ids, [len(ids)], is_answer)


def companions(file: Path) -> list[Path]:
    """Returns the other files on which the tokens of a data file depend, such as the index of a Megatron file."""
    index = file.with_suffix(".idx")
    return [index] if file.suffix.lower() == ".bin" and index.is_file() else []


def _cut(blocks: Iterable[str], origin: Record | Path) -> Iterator[Piece]:
    for text, is_last in cutting.cut(blocks):
        yield Piece("text", text.encode(), is_last, origin)


def _chat(conversation: shapes.Conversation, place: Record) -> Piece:
    messages, tools, _ = conversation
    if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
        raise ConfigError(
            f"{place.where} has no message with the role 'assistant', or only with weight 0, so no answer to learn."
        )
    return _example("chat", [messages, tools], place)


def _example(kind: Literal["pair", "chat"], content: object, place: Record) -> Piece:
    data = records.utf8(json.dumps(content, ensure_ascii=False, default=str), place, "the example")
    if len(data) > MAX_EXAMPLE_BYTES:
        raise ConfigError(
            f"{place.where} is over the limit of {MAX_EXAMPLE_BYTES >> 20} MiB for an example. Shorten it."
        )
    return Piece(kind, data, True, place)


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where} has messages or tools that are nested too deeply to read. Flatten them.")


def _blocks(file: Path) -> Iterator[str]:
    """Yields the text of a file in blocks, and refuses binary data and JSON records."""
    line = 1
    with records.open_text(file) as stream:
        while block := stream.read(4 * _PIECE_SIZE):
            if "\0" in block:  # NUL is valid UTF-8, but no text has it.
                line += block.count("\n", 0, block.index("\0"))
                raise ConfigError(f"{file}, line {line} holds a NUL byte, so it is not text. {records.SAVE_AS_UTF8}")
            if line == 1 and _RECORD.match(block) and records.format_of(file) != ".txt":
                raise ConfigError(f"{file} starts with a JSON record. Rename it to .jsonl, {_OR_WHOLE}")
            line += block.count("\n")
            yield block


def _padding_id(array: np.ndarray, end_id: int | None) -> int | None:
    """Returns the id with which the rows seem to be padded, or None if they seem unpadded.

    That is an id that repeats at one edge of the rows far more than within them. Padding with `end_id` does not count,
    since encoding drops it.
    """
    count = min(len(array), max(2, _PIECE_SIZE * 16 // array.shape[1]))
    rows = np.unique(np.linspace(0, len(array) - 1, count).astype(int))
    left_edge = array[rows, :_PIECE_SIZE]
    right_edge = array[rows, -_PIECE_SIZE:][:, ::-1]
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


def _map_ids(file: Path) -> np.ndarray:
    with records.blaming(file, ValueError):
        is_npy = file.suffix.lower() == ".npy"
        array = np.lib.format.open_memmap(file, "r") if is_npy else np.memmap(file, "<u2", "r")
    return np.atleast_2d(array)


def _check_ids(file: Path, array: np.ndarray, reader: DocumentReader) -> None:
    """Refuses an array that is not of integers, that was saved with another dtype, or whose rows are padded."""
    if array.ndim > 2 or array.dtype.kind not in "iu":
        raise ConfigError(f"{file} holds {array.dtype} in {array.ndim} dimensions. Save ids as integers, in 1 or 2.")
    # When 32-bit ids are read as uint16, every second number is an upper half, which is mostly zero.
    if file.suffix.lower() == ".bin" and np.count_nonzero(array[0, 1:512:2] == 0) > 192:
        raise ConfigError(
            f"{file} seems to start with 32-bit ids or a header, and a .bin file must be uint16 throughout. "
            "Save the ids as .npy, or name it .u16 if it is right."
        )
    if reader.refuses_padding and min(array.shape) > 1:
        end_id = None if reader.tokenizer.is_bytes else reader.tokenizer.end_id
        padding = _padding_id(array, end_id)
        if padding is not None and padding >= 0:
            raise ConfigError(
                f"The rows of {file} seem to be padded with the id {padding}, which would be learned as text. Pad them "
                "with the end token of TOKENIZER, or save the ids in one dimension, without padding."
            )


def _ids(file: Path, reader: DocumentReader) -> Iterator[Piece]:
    """Yields the pieces of a file of token ids, in which each row of the array is a document."""
    if file.suffix.lower() not in ID_SUFFIXES:
        raise ConfigError(f"{file} is compressed, and ids are mapped into memory. Unpack it.")
    if not file.stat().st_size:
        return
    array = _map_ids(file)
    _check_ids(file, array, reader)
    rows, width = array.shape
    height = max(1, _PIECE_SIZE // max(1, width))
    for top in range(0, rows, height):
        for left in range(0, width, _PIECE_SIZE):
            # The file is mapped again for each block, so that the pages that were read do not stay in this process.
            block = _map_ids(file)[top : top + height, left : left + _PIECE_SIZE]
            invalid = block[(block < 0) | (block > 2**31 - 1)]
            if invalid.size:
                raise ConfigError(f"{file} holds {invalid[0]}, which is no token id. Save ids only, without padding.")
            ends_document = left + _PIECE_SIZE >= width
            for row in np.asarray(block, "<i4"):
                yield Piece("ids", row.tobytes(), ends_document, file)

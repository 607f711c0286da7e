"""What a data file holds, as a stream of pieces that are small enough to tokenise one by one."""

import contextlib
import dataclasses
import json
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import chat, records
from rebec.data.records import Record
from rebec.data.tokenizers import Tokenizer

ID_SUFFIXES = (".npy", ".bin", ".u16", ".uint16")
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 1000
MAX_EXAMPLE_BYTES = 2**23

_PIECE = 2**16  # Characters, or ids.
_WORD = re.compile(r"(?<=\S)\s\S+")
# Read as prose, tables and records would train on their own syntax without anyone noticing.
_TABLES = (".csv", ".tsv")
_RECORD = re.compile(r'\{ ?"\w+" ?:')
_OR_WHOLE = "or name it .txt to learn it whole."


class Piece(NamedTuple):
    """A document, a part of a long one, or a whole example."""

    kind: Literal["text", "ids", "pair", "chat"]
    data: bytes  # UTF-8, int32, or JSON for the two kinds of example.
    ends_document: bool
    origin: Record | Path

    @property
    def is_example(self) -> bool:
        return self.kind in ("pair", "chat")

    @property
    def where(self) -> str:
        return self.origin.where if isinstance(self.origin, Record) else str(self.origin)


class Encoded(NamedTuple):
    ids: np.ndarray
    ends: list[int]  # The position after each document that ends here.
    is_scored: np.ndarray = np.zeros(0, bool)  # Only an example has these marks.


@dataclasses.dataclass(frozen=True)
class DocumentReader:
    tokenizer: Tokenizer
    text_field: str = "text"
    refuses_padding: bool = True

    @property
    def fields(self) -> tuple[str, ...]:
        """Those of a record that are read."""
        return self.text_field, "prompt", "completion", "messages", "system", "tools"

    def pieces(self, file: Path) -> Iterator[Piece]:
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
        given = {name for name, value in record.fields.items() if value is not None}
        place = record._replace(fields={})
        is_text = self.text_field in given and (self.text_field != "text" or not given & {"messages", "completion"})
        if is_text or not given & {"messages", "prompt", "completion"}:
            return _cut([record.text(self.text_field)], place)
        if "messages" in given:
            try:
                return [_example("chat", [_messages(record), _tools(record)], place)]
            except RecursionError:
                raise _too_deep(place.where) from None
        pair = [records.checked_text(record.field(name), record, repr(name)) for name in ("prompt", "completion")]
        return [_example("pair", pair, place)]

    def encode(self, piece: Piece) -> Encoded:
        tokenizer = self.tokenizer
        if piece.kind == "text":
            ids = tokenizer.encode(piece.data.decode())
            if not piece.ends_document:
                return Encoded(ids, [])
            return Encoded(np.append(ids, tokenizer.end_id), [len(ids) + 1])
        if piece.kind == "ids":
            ids = np.frombuffer(piece.data, "<i4")
            is_last = (ids == tokenizer.end_id) & (not tokenizer.is_bytes)  # The default says nothing of these ids.
            is_kept = ~(is_last & np.append(False, is_last[:-1]))  # Blank documents, as in rows padded with that token.
            ids, is_last = ids[is_kept], is_last[is_kept]
            is_last[-1] |= piece.ends_document
            return Encoded(ids, (np.flatnonzero(is_last) + 1).tolist())
        encode_example = tokenizer.encode_pair if piece.kind == "pair" else tokenizer.encode_answers
        try:
            ids, is_answer = encode_example(*json.loads(piece.data))
        except ConfigError as error:
            raise ConfigError(f"{piece.where}: {error}") from None
        except RecursionError:
            raise _too_deep(piece.where) from None
        return Encoded(ids, [len(ids)], is_answer)


def _example(kind: Literal["pair", "chat"], content: Any, place: Record) -> Piece:
    data = records.utf8(json.dumps(content, ensure_ascii=False, default=str), place, "the example")
    if len(data) > MAX_EXAMPLE_BYTES:
        raise ConfigError(
            f"{place.where} is over the limit of {MAX_EXAMPLE_BYTES >> 20} MiB for an example. Shorten it."
        )
    return Piece(kind, data, True, place)


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where} has messages or tools that are nested too deeply to read. Flatten them.")


def _messages(record: Record) -> list[dict[str, Any]]:
    messages = record.fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ConfigError(f"{record.where}: 'messages' must be a list of objects, each with a role and a content.")
    if len(messages) > MAX_MESSAGES:
        raise ConfigError(f"{record.where} is over the limit of {MAX_MESSAGES:,} messages. Split the conversation.")
    messages = [{name: value for name, value in message.items() if value is not None} for message in messages]
    for number, message in enumerate(messages, 1):
        if message.get("tool_calls"):
            message.setdefault("content", "")
        if message.get("weight", 1) not in (0, 1):
            raise ConfigError(f"{record.where}: message {number} has the weight {message['weight']!r:.40}. Use 0 or 1.")
        for name in ("role", "content"):
            records.checked_text(message.get(name), record, f"the {name} of message {number}")
        if message["role"] not in ROLES:  # An answer under another name would silently go unlearned.
            raise ConfigError(
                f"{record.where}: message {number} has the role {message['role']!r:.40}. Use {', '.join(ROLES)}."
            )
    if not chat.answers(messages):
        raise ConfigError(
            f"{record.where} has no message with the role 'assistant', or only with weight 0, so no answer to learn."
        )
    if (system := record.fields.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": records.checked_text(system, record, "'system'")})
    return messages


def _tools(record: Record) -> list[Any] | None:
    tools = record.fields.get("tools")
    with contextlib.suppress(ValueError):  # Tables often hold them as text.
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if tools and not isinstance(tools, list):
        raise ConfigError(f"{record.where}: 'tools' must be a JSON list, not {tools!r:.60}. Mend it, or leave it out.")
    return tools or None


def _blocks(file: Path) -> Iterator[str]:
    line = 1
    with records.open_text(file) as stream:
        while block := stream.read(4 * _PIECE):
            if (at := block.find("\0")) >= 0:  # It is valid UTF-8, but no text has it.
                line += block.count("\n", 0, at)
                raise ConfigError(f"{file}, line {line} holds a NUL byte, so it is not text. {records.SAVE_AS_UTF8}")
            if line == 1 and _RECORD.match(block) and records.format_of(file) != ".txt":
                raise ConfigError(f"{file} starts with a JSON record. Rename it to .jsonl, {_OR_WHOLE}")
            line += block.count("\n")
            yield block


def _cut(blocks: Iterable[str], origin: Record | Path) -> Iterator[Piece]:
    """One document, cut before words, where tokenizers cut too. A blank one gives nothing.

    Of the words near the limit, the cut goes to the one that sorts last. After an edit has shifted the text, cuts thus
    fall where they fell before, and the cache can keep what follows.
    """
    text, is_cut = "", False
    for block in blocks:
        text, start = text + block, 0
        while (limit := start + _PIECE) < len(text):
            word = max(_WORD.finditer(text, limit - _PIECE // 64, limit), key=operator.itemgetter(0), default=None)
            stop = word.start() if word else limit
            yield Piece("text", text[start:stop].encode(), False, origin)
            start, is_cut = stop, True
        text = text[start:]
    if is_cut or text.strip():
        yield Piece("text", text.encode(), True, origin)


def _padding_id(array: np.ndarray, known: int | None) -> int | None:
    """An id that runs on at one edge of the rows far more than it does within them. `known` is dealt with anyway."""
    count = min(len(array), max(2, _PIECE * 16 // array.shape[1]))
    rows = np.unique(np.linspace(0, len(array) - 1, count).astype(int))
    for sample in (array[rows, :_PIECE], array[rows, -_PIECE:][:, ::-1]):
        at_edge, counts = np.unique(sample[:, 0], return_counts=True)
        for candidate in {0, int(at_edge[counts.argmax()])} - {known}:
            is_it = sample == candidate
            is_repeat, in_run = is_it[:, 1:] & is_it[:, :-1], np.logical_and.accumulate(is_it, axis=1)
            is_full = in_run[:, -1]
            if is_full.all():
                continue
            # A row of one id throughout may be made-up data, but a row of zeros is padding.
            in_runs = np.count_nonzero(in_run[~is_full if candidate else slice(None), 1:])
            within = np.count_nonzero(is_repeat & ~in_run[:, 1:])
            if in_runs > 4 * within + (8 if candidate else 0):
                return candidate
    return None


def _ids(file: Path, reader: DocumentReader) -> Iterator[Piece]:
    """Each row of the array is a document."""
    if (suffix := file.suffix.lower()) not in ID_SUFFIXES:
        raise ConfigError(f"{file} is compressed, and ids are mapped into memory. Unpack it.")

    def mapped() -> np.ndarray:  # Anew for each block, so that pages which were read do not stay in this process.
        with records.blaming(file, ValueError):
            array = np.lib.format.open_memmap(file, "r") if suffix == ".npy" else np.memmap(file, "<u2", "r")
        return np.atleast_2d(array)

    if not file.stat().st_size:
        return
    if (array := mapped()).ndim > 2 or array.dtype.kind not in "iu":
        raise ConfigError(f"{file} holds {array.dtype} in {array.ndim} dimensions. Save ids as integers, in 1 or 2.")
    if suffix == ".bin" and np.count_nonzero(array[0, 1:512:2] == 0) > 192:  # The upper halves of wider numbers.
        raise ConfigError(
            f"{file} seems to start with 32-bit ids or a header, and a .bin file must be uint16 throughout. "
            "Save the ids as .npy, or name it .u16 if it is right."
        )
    rows, width = array.shape
    if reader.refuses_padding and rows > 1 and width > 1:
        end_id = None if reader.tokenizer.is_bytes else reader.tokenizer.end_id
        if (padding := _padding_id(array, end_id)) is not None and padding >= 0:
            raise ConfigError(
                f"The rows of {file} seem to be padded with the id {padding}, which would be learned as text. Pad them "
                "with the end token of TOKENIZER, or save the ids in one dimension, without padding."
            )
    height = max(1, _PIECE // max(1, width))
    for top in range(0, rows, height):
        for left in range(0, width, _PIECE):
            block = mapped()[top : top + height, left : left + _PIECE]
            if (wrong := block[(block < 0) | (block > 2**31 - 1)]).size:
                raise ConfigError(f"{file} holds {wrong[0]}, which is no token id. Save ids only, without padding.")
            yield from (Piece("ids", row.tobytes(), left + _PIECE >= width, file) for row in np.asarray(block, "<i4"))

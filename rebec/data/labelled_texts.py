"""The text or the pair of texts that a classifier reads: which fields of a record hold it, and its tokens."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import chat, documents, framing, label_values, records, shapes
from rebec.data.documents import DocumentReader, Encoded, Piece
from rebec.data.framing import Framed
from rebec.data.records import Record
from rebec.data.tokenizers import Tokenizer

AUTO = "auto"  # The value of TEXT_PAIR_FIELD with which the names of a record's fields decide.

# The fields that hold a first text in well-known data sets, each with those that hold its second.
_PARTNERS = {
    "text": (),
    "sentence1": (),
    "premise": (),
    "question1": (),
    "text1": (),
    "text_a": (),
    "sentence_1": (),
    "text_1": (),
    "sentence_a": (),
    "sentence_A": (),
    "question": ("sentence", "passage", "context", "answer", "text"),
    "query": ("passage", "document", "text"),
    "claim": ("evidence",),
    "sentence": (),
}
# These fields hold a second text whatever the first is called.
_SECONDS = (
    "text_pair",
    "sentence2",
    "hypothesis",
    "question2",
    "text2",
    "text_b",
    "sentence_2",
    "text_2",
    "sentence_b",
    "sentence_B",
)
KNOWN_FIELDS = tuple(dict.fromkeys([*_PARTNERS, *_SECONDS, *(name for each in _PARTNERS.values() for name in each)]))


class Fields(NamedTuple):
    """The fields of a record that hold its texts."""

    first: str
    second: str | None


def fields_of(record: Record, text_field: str, pair_field: str | None, label_field: str) -> Fields:
    """Returns the fields with a record's texts. The default `text_field` also stands for other well-known names."""
    present = dict.fromkeys(name for name in record.fields if name != label_field).keys()
    first = text_field
    if text_field == "text":
        paired = [name for name, partners in _PARTNERS.items() if pair_field == AUTO and present & {*partners}]
        first = next((name for name in (*paired, *_PARTNERS) if name in present and name != pair_field), text_field)
    if pair_field != AUTO:
        return Fields(first, pair_field)
    seconds = [name for name in (*_SECONDS, *_PARTNERS.get(first, ())) if name in present and name != first]
    seconds = seconds or _misspelt(present - {first})
    if len(seconds) > 1:
        raise ConfigError(
            f"{record.where} has the fields {seconds[0]!r} and {seconds[1]!r}, and a classifier reads at most two "
            f"texts. Name the one that follows {first!r} in TEXT_PAIR_FIELD."
        )
    if not seconds and first not in (text_field, "sentence"):
        raise ConfigError(
            f"{record.where} has {first!r}, which usually starts a pair, and no known second text. Name that in "
            f"TEXT_PAIR_FIELD, or set TEXT_FIELD={first} to read one text. Its fields are: {', '.join(present):.200}."
        )
    return Fields(first, seconds[0] if seconds else None)


def _misspelt(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.strip().lower().replace(" ", "_") in _SECONDS)


def texts_of(record: Record, fields: Fields) -> tuple[str, str]:
    """Returns a record's two texts. The second is empty if there is none."""
    first = record.field(fields.first, " TEXT_FIELD names the field with the text.")
    second = fields.second and record.field(fields.second, " TEXT_PAIR_FIELD names the field with a second text.")
    second = records.checked_text("" if second is None else second, record, repr(fields.second))
    return records.checked_text(first, record, repr(fields.first)), second if second.strip() else ""


def encode(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[np.ndarray]:
    """Yields the ids of each text as the token cache has them, without the end token."""
    return (ids[:-1] for ids in chat.encode_texts(tokenizer, ((text, True) for text in texts)))


def special_tokens(tokenizer: Tokenizer, is_framed: bool, is_pair: bool) -> int:
    """Returns the number of tokens that `model_input` adds to a text or a pair."""
    return tokenizer.vocabulary.frame.size(is_pair) if is_framed else 1 + is_pair


def model_input(tokenizer: Tokenizer, first: np.ndarray, second: np.ndarray, is_framed: bool, length: int) -> Framed:
    """Returns what a model reads for one or two texts, cut to `length` tokens. An empty `second` counts as none.

    Without the tokenizer's frame, each text ends in the end token.
    """
    if is_framed:
        return tokenizer.framed(first, second if len(second) else None, length)
    if not len(second):
        ids = np.append(first, tokenizer.end_id)[:length].astype(np.int32)
        return Framed(ids, np.zeros_like(ids))
    kept = framing.kept_lengths(len(first), len(second), max(0, length - 2))
    ids, type_ids = framing.each_text(None, tokenizer.end_id).around(first[: kept[0]], second[: kept[1]])
    return Framed(ids[:length], type_ids[:length])


@dataclasses.dataclass(frozen=True)
class LabelledReader(DocumentReader):
    """Reads the texts of labelled records. A pair is cached as an example, whose second text is the marked part."""

    pair_field: str | None = None
    refuses_pairs: bool = False  # Whether a record is refused if it has a second text in a well-known field.
    label_field: str | None = None  # Records with -1 in this field are left out. With None, all are read.

    @property
    def identity(self) -> str:
        settings = [super().identity, self.pair_field, self.refuses_pairs, self.label_field]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    @property
    def fields(self) -> tuple[str, ...]:
        own = filter(None, (self.text_field, self.pair_field, self.label_field))
        return *own, "labels", *shapes.FIELDS, *_SECONDS

    def record_pieces(self, record: Record) -> Iterable[Piece]:
        place = record._replace(fields={})
        unread = (name for name in _SECONDS if record.fields.get(name) and name != self.text_field)
        if self.refuses_pairs and (name := next(unread, None)):
            raise ConfigError(
                f"{record.where} has a second text in {name!r}, and the first record has no such field. Give every "
                "record the field, even if it is empty, or set TEXT_PAIR_FIELD=None to leave second texts out."
            )
        if self.label_field and label_values.key(str(self._label(record))) == label_values.NO_LABEL:
            return [Piece("left_out", b"the label is -1", True, place)]
        if self.pair_field is None:
            return super().record_pieces(record)
        content = shapes.content_of(record, self.text_field)
        if isinstance(content, shapes.LeftOut):
            return [Piece("left_out", content.reason.encode(), True, place)]
        first, second = texts_of(record, Fields(self.text_field, self.pair_field))
        if not first.strip() and not second:
            return [Piece("left_out", b"the text is blank", True, place)]
        return [documents.example("pair", json.dumps([first, second], ensure_ascii=False).encode(), place)]

    def _label(self, record: Record) -> object:
        return record.fields.get(label_values.field_in(record, str(self.label_field)))

    def _encode_examples(self, pieces: list[Piece]) -> Iterator[Encoded]:
        texts = encode(self.tokenizer, (text for piece in pieces for text in json.loads(piece.data)))
        for first, second in zip(texts, texts, strict=True):
            ids = np.concatenate([first, [self.tokenizer.end_id], second])
            yield Encoded(ids, [len(ids)], np.arange(len(ids)) > len(first))

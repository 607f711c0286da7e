"""The special tokens that a tokenizer puts around one text or a pair, such as BERT's [CLS] and [SEP]."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Processor = Mapping[str, Any]  # The entry `post_processor` of a tokenizer.json.


class Framed(NamedTuple):
    """The input of an encoder."""

    ids: np.ndarray
    type_ids: np.ndarray  # The segment of each token, which in BERT is 0 for the first text and 1 for the second.


class Part(NamedTuple):
    """One place in a frame."""

    content: int | str  # The id of a special token, or "A" or "B" for the first or the second text.
    type_id: int = 0


class Frame(NamedTuple):
    """The layouts of one text and of a pair."""

    single: tuple[Part, ...] = (Part("A"),)
    pair: tuple[Part, ...] = (Part("A"), Part("B", 1))

    @property
    def start_ids(self) -> list[int]:
        """The ids that precede a single text."""
        contents = [part.content for part in self.single]
        return [int(content) for content in contents[: contents.index("A")]]

    def size(self, is_pair: bool) -> int:
        """Returns the number of special tokens around one text, or around a pair."""
        return len(self.pair) - 2 if is_pair else len(self.single) - 1

    def around(self, first: np.ndarray, second: np.ndarray | None = None) -> Framed:
        """Returns the ids of one or two texts, with the special tokens in their places."""
        texts = {"A": first, "B": second}
        parts = self.single if second is None else self.pair
        runs = [texts[part.content] if isinstance(part.content, str) else [part.content] for part in parts]
        arrays = [np.asarray(run, np.int32) for run in runs]
        type_ids = np.repeat([part.type_id for part in parts], [len(array) for array in arrays])
        return Framed(np.concatenate(arrays), type_ids.astype(np.int32))

    def as_processor(self, names: Mapping[int, str]) -> Processor:
        """Returns the frame as a tokenizer.json describes it, given the name of each special token's id."""

        def entry(part: Part) -> dict[str, object]:
            if isinstance(part.content, str):
                return {"Sequence": {"id": part.content, "type_id": part.type_id}}
            return {"SpecialToken": {"id": names[part.content], "type_id": part.type_id}}

        used = {names[part.content]: part.content for part in self.pair if isinstance(part.content, int)}
        return {
            "type": "TemplateProcessing",
            "single": [entry(part) for part in self.single],
            "pair": [entry(part) for part in self.pair],
            "special_tokens": {name: {"id": name, "ids": [index], "tokens": [name]} for name, index in used.items()},
        }


def each_text(start: int | None, end: int | None) -> Frame:
    """Returns the frame in which each text has its own start and end token, where those are not None."""

    def parts(text: str, type_id: int) -> tuple[Part, ...]:
        return tuple(Part(content, type_id) for content in (start, text, end) if content is not None)

    return Frame(parts("A", 0), parts("A", 0) + parts("B", 1))


def bert(start: int, separator: int) -> Frame:
    """Returns the frame `[CLS] A [SEP] B [SEP]`."""
    single = (Part(start), Part("A"), Part(separator))
    return Frame(single, (*single, Part("B", 1), Part(separator, 1)))


def roberta(start: int, separator: int) -> Frame:
    """Returns the frame `<s> A </s> </s> B </s>`, which has one segment."""
    single = (Part(start), Part("A"), Part(separator))
    return Frame(single, (*single, Part(separator), Part("B"), Part(separator)))


def t5(end: int) -> Frame:
    """Returns the frame `A </s> B </s>`, which has one segment."""
    single = (Part("A"), Part(end))
    return Frame(single, (*single, Part("B"), Part(end)))


def of_processor(processor: Processor | None) -> Frame:
    """Returns the frame that a tokenizer.json describes."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return next((frame for frame in map(of_processor, steps) if frame != Frame()), Frame())
        case {"type": "BertProcessing", "cls": [_, start], "sep": [_, separator]}:
            return bert(start, separator)
        case {"type": "RobertaProcessing", "cls": [_, start], "sep": [_, separator]}:
            return roberta(start, separator)
        case {"single": single, "pair": pair, "special_tokens": tokens}:
            return Frame(_parts(single, tokens), _parts(pair, tokens))
    return Frame()


def kept_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens of two texts stay if they must fit in `room` together. The longer text is cut first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _parts(entries: Sequence[Mapping[str, Any]], tokens: Mapping[str, Any]) -> tuple[Part, ...]:
    parts = []
    for entry in entries:
        ((kind, place),) = entry.items()
        contents = [place["id"]] if kind == "Sequence" else tokens[place["id"]]["ids"]
        parts += [Part(content, place["type_id"]) for content in contents]
    return tuple(parts)

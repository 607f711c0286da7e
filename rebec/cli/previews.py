"""Formats what `rebec prepare --show` prints. It needs no colour, and no text in the data can imitate its marks."""

import itertools
import re
from collections.abc import Mapping, Sequence

from rebec.core import terminal
from rebec.data.previews import Shown
from rebec.data.statistics import Preview, Statistics
from rebec.data.tokenizers import Tokenizer

_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_CONTEXT = 8  # The number of earlier tokens that decoding needs, to keep a leading space.
_MOST_CLASSES = 20
_MOST_TOKENS = 2**15  # A longer document is printed only up to here.

LEGEND = f"Special tokens are in {_OPEN}brackets{_CLOSE}. A line ends in a newline only if it says \\n."


def as_document(preview: Preview) -> dict[str, object]:
    """Returns the fields that --json adds for one set."""
    examples = []
    for shown in preview.documents:
        example = {"ids": shown.ids, "scored": shown.scored, "source": shown.source, "held_out": shown.is_held_out}
        examples.append(example | {"label": shown.label, "whole": shown.is_whole})
    sources = {name: each._asdict() | {"lengths": each.lengths._asdict()} for name, each in preview.sources.items()}
    return {"examples": examples, "sources": sources}


def as_paragraphs(name: str, preview: Preview, is_masked: bool) -> list[str]:
    """Returns a paragraph for each document of the set `name`, and one for each of its sources."""
    tokenizer = preview.dataset.vocabulary
    has_text = not (tokenizer.is_bytes and preview.dataset.reads_only_ids())  # Bytes are only the default tokenizer.
    mark = "maskable" if is_masked else "scored"
    paragraphs = [_document(name, shown, tokenizer if has_text else None, mark) for shown in preview.documents]
    for source, statistics in preview.sources.items():
        rows = [(f"  {title}", _escaped(text)) for title, text in _summary(statistics, is_masked).items()]
        paragraphs.append(f"{name}, summary of {_escaped(source)}:\n{terminal.table(rows)}")
    return paragraphs


def _document(name: str, shown: Shown, tokenizer: Tokenizer | None, mark: str) -> str:
    title = f"{name}, document {shown.number:,} of {_escaped(shown.source)}: {len(shown.ids):,} tokens"
    title += f", {sum(shown.scored):,} {mark}" if shown.label is None else f", label {shown.label!r}"
    lines = [title + (", with text that is held out from training" if shown.is_held_out else "")]
    special = {index: text for text, index in tokenizer.vocabulary.special.items()} if tokenizer else {}
    start = 0
    for is_scored, run in itertools.groupby(shown.scored[:_MOST_TOKENS]):
        stop = start + len(list(run))
        text = _text(shown.ids, start, stop, tokenizer, special) if tokenizer else str(shown.ids[start:stop])[1:-1]
        for line in text.removesuffix("\n").split("\n"):
            visible = re.sub(r" $", r"\\x20", line)  # A space at the end of a prompt changes the answer's tokens.
            lines.append(f"  {mark if is_scored else 'read':>{len(mark)}} | {visible}")
        start = stop
    if start < len(shown.ids) or not shown.is_whole:
        lines.append(f"  The document goes on after these {start:,} tokens.")
    return "\n".join(lines)


def _text(ids: Sequence[int], start: int, stop: int, tokenizer: Tokenizer, special: Mapping[int, str]) -> str:
    """Returns the text of the ids from `start` up to `stop`, with special tokens by name and unknown ids by number."""
    parts = []
    for is_text, run in itertools.groupby(
        ids[start:stop], lambda id_: id_ not in special and id_ < tokenizer.vocab_size
    ):
        own = list(run)
        if is_text:
            text = tokenizer.decode_after(ids[max(0, start - _CONTEXT) : start], own)
            parts.append("\\n\n".join(map(_escaped, text.split("\n"))))
        else:
            parts += [f"{_OPEN}{_escaped(special.get(id_, str(id_)))}{_CLOSE}" for id_ in own]
        start += len(own)
    return "".join(parts)


def _escaped(text: str) -> str:
    """Spells out each character that cannot be seen, that controls the terminal, or that marks a special token."""
    return "".join(char if char.isprintable() and char not in _OPEN + _CLOSE else ascii(char)[1:-1] for char in text)


def _summary(statistics: Statistics, is_masked: bool) -> dict[str, str]:
    lengths = statistics.lengths
    first = f", in the first {lengths.documents:,} documents" if lengths.documents < statistics.documents else ""
    about = "about " if statistics.rows_measured < statistics.rows else ""
    spread = f"min {lengths.min:,}, median {lengths.median:,}, 95th percentile {lengths.p95:,}, max {lengths.max:,}"
    summary = {"Lengths": f"{spread} tokens{first}"}
    if is_masked:
        summary["Scored"] = "the tokens that the model masks, at random in each step"
    elif statistics.scored is not None:
        summary["Scored"] = f"{about}{statistics.scored:.1%} of the tokens"
    summary["Padding"] = (
        f"{about}{statistics.padding:.1%} of {statistics.rows:,} row{'s' if statistics.rows != 1 else ''}"
    )
    if statistics.classes:
        classes = sorted(statistics.classes.items(), key=lambda item: -item[1])
        others = f", and {len(classes) - _MOST_CLASSES:,} rarer classes" if len(classes) > _MOST_CLASSES else ""
        summary["Classes"] = ", ".join(f"{count:,} {name!r}" for name, count in classes[:_MOST_CLASSES]) + others
    if statistics.held_out_tokens:
        summary["Held out"] = f"{statistics.held_out_tokens:,} tokens, for evaluation"
    summary["Left out"] = counts_by_reason(statistics.left_out) or "nothing"
    return summary


def counts_by_reason(left_out: Mapping[str, int]) -> str:
    """Returns a phrase such as "2 records (the text is blank)"."""
    return ", ".join(f"{count:,} record{'s' if count != 1 else ''} ({reason})" for reason, count in left_out.items())

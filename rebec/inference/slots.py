"""A cache on the devices, and the passes that read texts of any length into it with a few compiled shapes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.typing import VariableDict
from jaxtyping import Array

from rebec.core import memory, processes
from rebec.core.hints import Arrays
from rebec.inference.decoder import Decoder, Rows, Shape
from rebec.inference.sampling import Sampler
from rebec.layers.cache import Pieces

_SHORTEST = 128  # The length of the smallest cache.
_PIECES_PER_LENGTH = 16  # Each piece reads a copy of its slot, so a longer cache takes longer pieces.
_SHARE_OF_MEMORY = 0.4  # A cache may take this share of what the weights leave free. It is held twice while it grows.


class Span(NamedTuple):
    """A text, and which part of it to read into which slot."""

    ids: Sequence[int]
    slot: int
    text_length: int  # The length of the whole text, of which `ids` may be only the start.
    prompt_length: int = 0  # A prefix language model sees this many ids at once.
    shared: int = 0  # This many ids are not read, since the slot `parent`, or else the span's own, holds them.
    parent: int | None = None


class Piece(NamedTuple):
    """The part of a span that one row of a pass holds."""

    span: Span
    number: int  # The span's index among those that are being read.
    start: int
    end: int


def bucket(decoder: Decoder, positions: int) -> int:
    """Rounds a number of positions up to one of a few lengths, since each length is compiled."""
    return min(max(_SHORTEST, 1 << (positions - 1).bit_length()), decoder.max_length)


def most_that_fit(decoder: Decoder, variables: VariableDict, choices: Sequence[int], length: int) -> int:
    """Returns the largest of these numbers of slots whose cache fits in memory, or else the smallest."""
    capacity = min(processes.gather(memory.capacity(decoder.mesh.size)).values())
    room = _SHARE_OF_MEMORY * (capacity - memory.bytes_per_device(variables))
    sizes = {count: memory.bytes_per_device(decoder.abstract_cache(Shape(count, length))) for count in choices}
    return max([min(choices), *(count for count, size in sizes.items() if size <= room)])


class Slots:
    """Room for a fixed number of texts. For a model that cannot use a cache, each pass reads one whole text."""

    def __init__(self, decoder: Decoder, variables: VariableDict, count: int) -> None:
        self.shape = Shape(count, length=0)
        self._decoder = decoder
        self._variables = variables
        self._arrays: Arrays = {}

    def reserve(self, positions: int) -> None:
        """Makes room for texts of this many positions, and keeps what the slots hold."""
        length = bucket(self._decoder, positions)
        if length > self.shape.length:
            self.shape = self.shape._replace(length=length)
            self._run("grow")

    def fill(self, spans: Sequence[Span]) -> None:
        """Reads whole texts into their slots, without computing logits."""
        columns = zip(*(span.ids for span in spans), strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))
        if (len(spans) - 1) * shared >= self._decoder.sizes.pass_tokens and not self._decoder.layout.limits:
            # What all the texts start with, such as a system prompt, is read once and copied.
            self._fill([spans[0]._replace(ids=spans[0].ids[:shared])])
            sources = np.arange(self.shape.slots, dtype=np.int32)
            sources[[span.slot for span in spans]] = spans[0].slot
            self._run("copy", sources)
            spans = [span._replace(shared=shared) for span in spans]
        self._fill(spans)

    def read(self, spans: Iterable[Span]) -> Iterator[tuple[list[Piece], Array]]:
        """Reads spans into their slots. For each pass, it yields the piece in each row, and the logits [B, T, V]."""
        rows, width = self._pass_shape
        for pieces in _passes(spans, rows, width):
            yield pieces, self._run("read", self._variables, *_arguments(pieces, rows, width))

    def write(self, rows: Rows, sampler: Sampler, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `steps` more tokens of each slot's text, and their log-probabilities, both [steps, slots]."""
        taken, tokens, logprobs = jax.device_get(self._run("write", self._variables, rows, sampler, np.int32(steps)))
        return tokens[:taken], logprobs[:taken]

    @property
    def _pass_shape(self) -> tuple[int, int]:
        """The number of rows of a pass, and of tokens in each."""
        if not self._decoder.uses_cache:
            return 1, self.shape.length
        tokens = self._decoder.sizes.pass_tokens
        width = min(max(self.shape.length, _SHORTEST) // _PIECES_PER_LENGTH, tokens)
        return tokens // width, width

    def _fill(self, spans: Sequence[Span]) -> None:
        rows, width = self._pass_shape
        for pieces in _passes(spans, rows, width):
            size = next(size for size in (rows // 8, rows // 4, rows) if size >= len(pieces))  # Each is compiled.
            self._run("fill", self._variables, *_arguments(pieces, size, width))

    def _run(self, name: str, *arguments: object) -> Any:
        self._arrays, result = self._decoder.program(name, self.shape)(self._arrays, *arguments)
        return result


def _passes(spans: Iterable[Span], rows: int, width: int) -> Iterator[list[Piece]]:
    """Cuts spans into pieces, and groups those. A span that overwrites a slot in use waits for the next pass."""
    pieces: list[Piece] = []
    for index, span in enumerate(spans):
        if any(span.slot in (piece.span.slot, piece.span.parent) for piece in pieces):
            yield pieces
            pieces = []
        for start in range(span.shared, len(span.ids), width):
            pieces.append(Piece(span, index, start, min(start + width, len(span.ids))))
            if len(pieces) == rows:
                yield pieces
                pieces = []
    if pieces:
        yield pieces


def _arguments(pieces: Sequence[Piece], rows: int, width: int) -> tuple[np.ndarray, Pieces, np.ndarray]:
    """Returns the ids, the pieces and the prompts' lengths for one pass, padded with empty rows."""

    def column(values: Iterable[int]) -> np.ndarray:
        return np.array([*values, *[0] * (rows - len(pieces))], np.int32)

    ids = np.zeros((rows, width), np.int32)
    for row, (span, _, start, end) in enumerate(pieces):
        ids[row, : end - start] = span.ids[start:end]
    spans = [piece.span for piece in pieces]
    arrays = Pieces(
        start=column(piece.start for piece in pieces),
        size=column(piece.end - piece.start for piece in pieces),
        text_length=column(span.text_length for span in spans),
        slot=column(span.slot for span in spans),
    )
    if spans[0].parent is not None:
        parents = column(span.parent or 0 for span in spans)
        arrays = arrays._replace(parent=parents, shared=column(span.shared for span in spans))
    return ids, arrays, column(span.prompt_length for span in spans)

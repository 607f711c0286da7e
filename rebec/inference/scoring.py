"""The log-probabilities of continuations. A context is read once, however many continuations it has."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax.typing import VariableDict

from rebec.core import terminal
from rebec.inference import slots
from rebec.inference.decoder import Decoder
from rebec.inference.slots import Piece, Slots, Span

Pair = tuple[Sequence[int], Sequence[int]]  # The ids of a context, which is never empty, and of its continuation.

_SHARED_LENGTH = 512  # All texts up to this length use one cache, since attention costs less than compiling another.
_CACHED_POSITIONS = 32  # The cache has this many positions for each token of a pass, over all its slots.


class Score(NamedTuple):
    """How likely a model finds a continuation."""

    logprob: float  # The sum over its tokens.
    is_greedy: bool  # Whether each of its tokens is the likeliest one.


class _Target(NamedTuple):
    """A token to score."""

    pair: int  # The index of its pair.
    token: int


_Targets = dict[int, list[_Target]]  # By the position that predicts them.


def score(decoder: Decoder, variables: VariableDict, pairs: Sequence[Pair]) -> list[Score]:
    """Returns the score of each pair's continuation. An empty one has the log-probability 0."""
    logprobs, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
    lengths = {index: len(context) + len(ids) - 1 for index, (context, ids) in enumerate(pairs) if len(ids)}
    least = min(max(lengths.values(), default=0), _SHARED_LENGTH)
    by_length: dict[int, dict[int, Pair]] = collections.defaultdict(dict)
    for index, length in lengths.items():
        by_length[slots.bucket(decoder, max(length, least))][index] = pairs[index]

    advance = terminal.progress("Scored", sum(len(ids) for _, ids in pairs), "tokens")
    for length, chosen in by_length.items():
        for owners, token_logprobs, is_likeliest in _token_scores(decoder, variables, chosen, length):
            np.add.at(logprobs, owners, token_logprobs)
            np.logical_and.at(is_greedy, owners, is_likeliest)
            advance(len(owners))
    return [Score(*pair) for pair in zip(logprobs.tolist(), is_greedy.tolist(), strict=True)]


def logits(decoder: Decoder, variables: VariableDict, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Returns the logits [T, V] of each text."""
    cache = _cache(decoder, variables, slots.bucket(decoder, max(map(len, texts), default=1)))
    count = cache.shape.slots
    results = [np.empty((len(ids), decoder.layout.num_logits), np.float32) for ids in texts]
    for pieces, on_device in cache.read(Span(ids, index % count, len(ids)) for index, ids in enumerate(texts)):
        for (_, index, start, end), row in zip(pieces, np.asarray(decoder.replicate(on_device)), strict=False):
            results[index][start:end] = row[: end - start]
    return results


def _cache(decoder: Decoder, variables: VariableDict, length: int) -> Slots:
    wanted = max(2, _CACHED_POSITIONS * decoder.sizes.pass_tokens // length)
    cache = Slots(decoder, variables, slots.most_that_fit(decoder, variables, [2, wanted], length))
    cache.reserve(length)
    return cache


def _token_scores(
    decoder: Decoder, variables: VariableDict, pairs: dict[int, Pair], length: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields, for the scored tokens of each pass, their pairs, their log-probabilities, and which are the likeliest."""
    cache = _cache(decoder, variables, length)
    targets: list[_Targets] = []  # By span. A span's are listed when it is reached, and dropped as they are scored.

    def spans() -> Iterator[Span]:
        for span, its_targets in _readings(decoder, pairs, cache.shape.slots):
            targets.append(its_targets)
            yield span

    for pieces, logits in cache.read(spans()):
        places, owners, ids = _gathered(pieces, targets, width=logits.shape[1])
        padding = (0, -len(places) % decoder.sizes.pass_tokens)
        logprobs, is_likeliest = jax.device_get(decoder.pick(logits, np.pad(places, padding), np.pad(ids, padding)))
        yield owners, logprobs[: len(places)], is_likeliest[: len(places)]


def _readings(decoder: Decoder, pairs: dict[int, Pair], num_slots: int) -> Iterator[tuple[Span, _Targets]]:
    """Yields a span for each context, and after it one for each continuation, which branches off the context's slot."""
    groups: dict[tuple[tuple[int, ...], object], list[int]] = collections.defaultdict(list)
    for index, (context, ids) in pairs.items():
        regime = tuple(len(context) + len(ids) - 1 > limit for limit in decoder.layout.limits)
        groups[tuple(context), regime if decoder.uses_cache else index].append(index)

    turns = itertools.cycle(range(num_slots))
    for (context, _), members in groups.items():
        parent = next(turns)
        texts = {index: [*context, *pairs[index][1]] for index in members}
        if len(members) == 1:
            ((index, ids),) = texts.items()
            span = Span(ids[:-1], parent, len(ids) - 1, len(context), parent=parent)
            yield span, _targets(index, ids, first=len(context))
            continue
        firsts = [_Target(index, ids[len(context)]) for index, ids in texts.items()]
        yield Span(context, parent, len(texts[members[0]]) - 1, parent=parent), {len(context) - 1: firsts}
        for index, ids in texts.items():
            if len(ids) > len(context) + 1:
                slot = next(slot for slot in turns if slot != parent)
                span = Span(ids[:-1], slot, len(ids) - 1, shared=len(context), parent=parent)
                yield span, _targets(index, ids, first=len(context) + 1)


def _targets(pair: int, ids: Sequence[int], first: int) -> _Targets:
    """Returns the ids from position `first` on, each by the position that predicts it."""
    return {position - 1: [_Target(pair, ids[position])] for position in range(first, len(ids))}


def _gathered(pieces: Sequence[Piece], targets: Sequence[_Targets], width: int) -> np.ndarray:
    """Returns three rows for a pass's targets: their places in its flattened logits, their pairs and their ids."""
    columns = [
        (row * width + position - piece.start, *target)
        for row, piece in enumerate(pieces)
        for position in range(piece.start, piece.end)
        for target in targets[piece.number].pop(position, ())
    ]
    return np.array(columns, np.int32).reshape(-1, 3).T

"""Which part of the training data is held out.

A corpus is read as blocks: an example is one, and so is a document, unless it is long enough for several. A block's
key is a hash of its tokens, and the blocks with the lowest keys are held out. So copies fall on one side, the order of
the files does not matter, and the keys find the same blocks again after the data has changed.

TRUNCATE may cut distinct examples to the same row. It has no say in what is held out, which must not depend on the
length of a row. Instead, training leaves out the examples that it would cut to the same row as one that is scored.
"""

import contextlib
import hashlib
import io
import itertools
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.corpus import Corpus

Part = Literal["all", "kept", "held_out"]  # The last two are the two sides of one split.
Rule = Literal["content", "position"]  # "position" holds out the end of a text, or of a fixed shuffle of examples.

SHARE = 0.01
LABELLED_SHARE = 0.05  # More than of running text, since each example gives only one prediction.
MAX_TOKENS = 1_000_000
MAX_BLOCKS = 1000
MAX_BLOCK_SHARE = 0.1  # Training cannot spare a block whose copies make up more of its source.

_BLOCK = np.dtype([("key", "<u8"), ("start", "<i8"), ("stop", "<i8")])
_CANDIDATES = 2 * MAX_BLOCKS
_TOKENS_READ_AT_ONCE = 2**22
_LONGEST_BLOCK = 8192


class Split(NamedTuple):
    """What is held out, in a form that a run can record."""

    block_length: int  # In tokens. The last block of a document also takes what is left over.
    keys: tuple[int, ...]


NOTHING = Split(1, ())
NO_BLOCKS = np.zeros(0, _BLOCK)


class Unit(NamedTuple):
    """How a kind of data is held out."""

    is_whole: bool  # Whether each document is one block, however long it is.
    share: float


TEXT = Unit(is_whole=False, share=SHARE)
EXAMPLES = Unit(is_whole=True, share=SHARE)
LABELLED = Unit(is_whole=True, share=LABELLED_SHARE)


class Selection(NamedTuple):
    """The part of a corpus that an input serves."""

    part: Part
    unit: Unit
    blocks: np.ndarray | None  # Those that training may not use, as `find` gives them. None under the rule "position".


def rules(rule: Rule) -> dict[str, dict[str, str | float]]:
    """How each kind of data is split, for a run's record."""
    text: dict[str, str | float] = {"rule": "lowest_keys"} if rule == "content" else {"rule": "end"}
    examples: dict[str, str | float] = text if rule == "content" else {"rule": "end_of_shuffle", "seed": 0}
    return {
        "text": {**text, "share": SHARE, "at_most": MAX_TOKENS},
        "examples": {**examples, "share": SHARE, "at_most": MAX_BLOCKS},
        "labelled": {**examples, "share": LABELLED_SHARE, "at_most": MAX_BLOCKS},
    }


def draw(corpora: Sequence[Corpus], units: Sequence[Unit]) -> Split:
    """Holds out a share of each corpus. The lengths of rows and batches, and the seed, have no say."""
    pairs = list(zip(corpora, units, strict=True))
    largest = max((corpus.size for corpus, unit in pairs if not unit.is_whole), default=0)
    tokens = _share_of(largest, SHARE, MAX_TOKENS)
    length = min(max(tokens // 16, min(tokens, 128), 8), _LONGEST_BLOCK)
    length = 2 ** (length.bit_length() - 1)  # So that a little more data is still cut in the same places.
    keys: set[int] = set()
    for corpus, (is_whole, share) in pairs:
        blocks = _lowest(corpus, None if is_whole else length)
        distinct, which = np.unique(blocks["key"], return_inverse=True)
        sizes = np.bincount(which, None if is_whole else blocks["stop"] - blocks["start"])
        if is_whole:
            total = corpus.documents
            wanted = _share_of(total, share, MAX_BLOCKS)
        else:
            total = corpus.size
            wanted = _share_of(total, share, MAX_TOKENS)
        can_spare = sizes <= total * MAX_BLOCK_SHARE
        count = max(1, np.count_nonzero(sizes[can_spare].cumsum() <= wanted))
        keys.update(distinct[can_spare][: min(count, MAX_BLOCKS)].tolist())
    return Split(length, tuple(sorted(keys)))


def find(corpus: Corpus, split: Split, unit: Unit) -> np.ndarray:
    """The `key`, `start` and `stop` of each block of the corpus that is held out, in the order of the keys."""
    if not split.keys:
        return NO_BLOCKS
    length = None if unit.is_whole else split.block_length
    keys = np.array(split.keys, "<u8")

    def held_out(blocks: np.ndarray) -> np.ndarray:
        return blocks[np.isin(blocks["key"], keys)]

    lowest = _lowest(corpus, length)
    if len(np.unique(lowest["key"])) < _CANDIDATES or keys.max() <= lowest["key"].max():
        return held_out(lowest)
    return _scan(corpus, length, held_out, purpose=split.keys)


def records(corpus: Corpus, unit: Unit, keys: Sequence[int] | None = None, cut_to: int | None = None) -> np.ndarray:
    """Like `find`, for all of the records or those with these keys. Only a very long document counts as several.

    With `cut_to`, the key of an example covers only the tokens that a row of this length holds.
    """
    length = None if unit.is_whole else _LONGEST_BLOCK
    limit = _token_limit(corpus, unit, cut_to)
    if keys is None:
        return _scan(corpus, length, lambda blocks: blocks, "all", limit)
    if not keys:
        return NO_BLOCKS
    wanted = np.array(keys, "<u8")
    return _scan(corpus, length, lambda blocks: blocks[np.isin(blocks["key"], wanted)], tuple(keys), limit)


def keys_when_cut(corpus: Corpus, unit: Unit, blocks: np.ndarray, cut_to: int | None) -> list[int]:
    """Returns the key that `records` gives to each of these blocks under `cut_to`."""
    limit = _token_limit(corpus, unit, cut_to)
    keys = []
    for key, start, stop in blocks.tolist():
        if limit is not None and stop - start > limit:
            keys.append(_key(0, corpus.read(start, start + limit).tokens.astype("<i4")))
        else:
            keys.append(key)
    return keys


def spans(corpus: Corpus, selection: Selection) -> list[range]:
    """Returns the positions of the text that is selected."""
    part, unit, held_out = selection
    if part == "all":
        return [range(corpus.size)]
    if held_out is None:
        kept = max(1, corpus.size - _share_of(corpus.size, unit.share, MAX_TOKENS))
        return [range(kept) if part == "kept" else range(kept, corpus.size)]
    if part == "held_out":
        return list(map(range, held_out["start"].tolist(), held_out["stop"].tolist()))
    starts, stops = sorted(held_out["start"].tolist()), sorted(held_out["stop"].tolist())
    return list(map(range, [0, *stops], [*starts, corpus.size]))


def examples(corpus: Corpus, selection: Selection) -> np.ndarray:
    """Returns the numbers of the documents that are selected, in a fixed shuffle."""
    part, unit, held_out = selection
    if not unit.is_whole:  # A block in the middle of a document would otherwise be both trained on and scored.
        raise ConfigError(
            "The row format serves whole documents, but holds out parts of them. Return splits.EXAMPLES from its "
            "split_unit method."
        )
    order = np.random.RandomState(0).permutation(corpus.documents)  # Its draws are the same in every NumPy.
    if part == "all":
        return order
    if held_out is None:
        kept = max(1, len(order) - _share_of(len(order), unit.share, MAX_BLOCKS))
        return order[:kept] if part == "kept" else order[kept:]
    numbers = corpus.offsets().searchsorted(held_out["start"])
    return numbers if part == "held_out" else order[~np.isin(order, numbers)]


def _share_of(count: int, share: float, most: int) -> int:
    return min(max(1, int(count * share)), most)


def _token_limit(corpus: Corpus, unit: Unit, cut_to: int | None) -> int | None:
    """Returns how many tokens of a document a model sees, or None if it sees all of them."""
    if cut_to is None or not unit.is_whole:
        return None
    return cut_to + 1 if corpus.holds_examples else cut_to  # A prompt's first token is only read, so one more fits.


def _lowest(corpus: Corpus, length: int | None) -> np.ndarray:
    def lowest(blocks: np.ndarray) -> np.ndarray:
        return blocks[blocks["key"] <= np.unique(blocks["key"])[:_CANDIDATES][-1]]

    return _scan(corpus, length, lowest, purpose=_CANDIDATES)


def _scan(
    corpus: Corpus,
    length: int | None,
    select: Callable[[np.ndarray], np.ndarray],
    purpose: object,
    limit: int | None = None,
) -> np.ndarray:
    """The blocks that `select` leaves. Finding them reads every token, so they are kept in the token cache."""
    identity = [chunk.name for chunk in corpus.chunks], length, purpose, limit
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    file = corpus.folder.with_name("splits") / f"{name}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return np.load(io.BytesIO(file.read_bytes()))["blocks"]  # The archive has a checksum.
    selected = NO_BLOCKS
    for blocks in _blocks(corpus, length, limit):
        selected = select(np.concatenate([selected, blocks]))
    selected.sort(order=["key", "start"])
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        file.parent.mkdir(exist_ok=True)
        np.savez(draft := file.with_name(f".{uuid.uuid4().hex}.npz"), blocks=selected)
        draft.replace(file)
    return selected


def _blocks(corpus: Corpus, length: int | None, limit: int | None) -> Iterator[np.ndarray]:
    """Yields all blocks, a few at a time. Without a `length`, each document is one. A key covers `limit` tokens."""
    places: list[tuple[int, int, int]] = []
    for place in _places(corpus, length):
        places.append(place)
        if place[2] - places[0][1] >= _TOKENS_READ_AT_ONCE or place[2] == corpus.size:
            origin = places[0][1]
            tokens = corpus.read(origin, place[2]).tokens.astype("<i4", copy=False)
            keyed = []
            for number, start, stop in places:
                block = tokens[start - origin : stop - origin]
                keyed.append((_key(number, block[:limit]), start, stop))
            yield np.array(keyed, _BLOCK)
            places = []


def _places(corpus: Corpus, length: int | None) -> Iterator[tuple[int, int, int]]:
    """Each block's number within its document, its start and its stop."""
    ends = itertools.chain([0], (end for ends in corpus.ends() for end in ends.tolist()))
    for start, stop in itertools.pairwise(ends):
        step = length or stop - start
        last = max(0, (stop - start) // step - 1)
        for number in range(last):
            yield number, start + number * step, start + (number + 1) * step
        yield last, start + last * step, stop


def _key(number: int, tokens: np.ndarray) -> int:
    """With the block's number, so that a document which repeats itself still has distinct blocks."""
    return int.from_bytes(hashlib.sha256(number.to_bytes(8) + tokens.tobytes()).digest()[:8])

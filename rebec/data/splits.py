"""Which part of the training data is held out.

A corpus is read as blocks: an example is one, and so is a document, unless it is long enough for several. A block's
key is a hash of its tokens, and the blocks with the lowest keys are held out. So copies fall on one side, the order of
the files does not matter, and the keys find the same blocks again after the data has changed.

TRUNCATE may cut distinct examples to the same row. It has no say in what is held out, which must not depend on the
length of a row. Instead, training leaves out each example that would be cut to the same row as a scored example.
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

Part = Literal["all", "kept", "held_out"]  # "kept" is the training side of a split, and "held_out" the other side.
Rule = Literal["content", "position"]  # "position" holds out the end of a text, or of a fixed shuffle of examples.

SHARE = 0.01  # The fraction of each source that is held out.
LABELLED_SHARE = 0.05  # A classifier needs a larger fraction, since each example gives only one prediction.
MAX_TOKENS = 1_000_000  # The most tokens of running text to hold out of one source.
MAX_BLOCKS = 1000  # The most distinct blocks to hold out of one source.
MAX_BLOCK_SHARE = 0.1  # A block is never held out if its copies make up more than this fraction of its source.

_BLOCK = np.dtype([("key", "<u8"), ("start", "<i8"), ("stop", "<i8")])
_CANDIDATES = 2 * MAX_BLOCKS
_TOKENS_READ_AT_ONCE = 2**22
_LONGEST_BLOCK = 8192


class Split(NamedTuple):
    """What is held out, in a form that a run can record."""

    block_length: int  # The number of tokens in a block. A document's last block also takes the remainder.
    keys: tuple[int, ...]


NOTHING = Split(1, ())
NO_BLOCKS = np.zeros(0, _BLOCK)


class Unit(NamedTuple):
    """How a kind of data is held out: in whole documents or in parts of them, and what fraction of it."""

    is_whole: bool  # Whether each document is one block, however long it is.
    share: float


TEXT = Unit(is_whole=False, share=SHARE)
EXAMPLES = Unit(is_whole=True, share=SHARE)
LABELLED = Unit(is_whole=True, share=LABELLED_SHARE)


class Selection(NamedTuple):
    """The part of a corpus that an input serves."""

    part: Part
    unit: Unit
    blocks: np.ndarray | None  # The blocks that training may not use, or None under the rule "position".


def rules(rule: Rule) -> dict[str, dict[str, str | float]]:
    """Returns a description of how `rule` holds out text, examples and labelled texts, for a run to store."""
    text: dict[str, str | float] = {"rule": "lowest_keys"}
    examples = text
    if rule == "position":
        text = {"rule": "end"}
        examples = {"rule": "end_of_shuffle", "seed": 0}
    return {
        "text": {**text, "share": SHARE, "at_most": MAX_TOKENS},
        "examples": {**examples, "share": SHARE, "at_most": MAX_BLOCKS},
        "labelled": {**examples, "share": LABELLED_SHARE, "at_most": MAX_BLOCKS},
    }


def choose(corpora: Sequence[Corpus], units: Sequence[Unit], block_length: int | None = None) -> Split:
    """Returns the split that holds out a share of each corpus. It depends on no row length, batch size or seed."""
    pairs = list(zip(corpora, units, strict=True))
    largest = max((corpus.size for corpus, unit in pairs if not unit.is_whole), default=0)
    tokens = _share_of(largest, SHARE, MAX_TOKENS)
    length = min(max(tokens // 16, min(tokens, 128), 8), _LONGEST_BLOCK)
    length = 2 ** (length.bit_length() - 1)  # With a power of two, a little more data is still cut in the same places.
    length = block_length or length  # A source that joins a run is cut as the run's other sources were.
    keys = {key for corpus, unit in pairs for key in _keys_to_hold_out(corpus, unit, length)}
    return Split(length, tuple(sorted(keys)))


def _keys_to_hold_out(corpus: Corpus, unit: Unit, block_length: int) -> list[int]:
    """Returns the keys of the blocks to hold out: the lowest ones, until they make up `unit.share` of the corpus.

    The share counts documents if `unit.is_whole`, and otherwise tokens, in blocks of `block_length`.
    """
    blocks = _lowest(corpus, None if unit.is_whole else block_length)
    keys, key_indices = np.unique(blocks["key"], return_inverse=True)
    if unit.is_whole:
        sizes = np.bincount(key_indices)
        total = corpus.documents
        wanted = _share_of(total, unit.share, MAX_BLOCKS)
    else:
        sizes = np.bincount(key_indices, blocks["stop"] - blocks["start"])
        total = corpus.size
        wanted = _share_of(total, unit.share, MAX_TOKENS)
    is_eligible = sizes <= total * MAX_BLOCK_SHARE
    count = max(1, np.count_nonzero(sizes[is_eligible].cumsum() <= wanted))
    return keys[is_eligible][: min(count, MAX_BLOCKS)].tolist()


def find(corpus: Corpus, split: Split, unit: Unit) -> np.ndarray:
    """Returns the `key`, `start` and `stop` of each held-out block of the corpus, in the order of the keys."""
    if not split.keys:
        return NO_BLOCKS
    length = None if unit.is_whole else split.block_length
    keys = np.array(split.keys, "<u8")

    def held_out(blocks: np.ndarray) -> np.ndarray:
        return blocks[np.isin(blocks["key"], keys)]

    lowest = _lowest(corpus, length)  # These are already cached, and usually include all of the split's keys.
    if len(np.unique(lowest["key"])) < _CANDIDATES or keys.max() <= lowest["key"].max():
        return held_out(lowest)
    return _scan(corpus, length, held_out, purpose=split.keys)


def records(corpus: Corpus, unit: Unit, keys: Sequence[int] | None = None, cut_to: int | None = None) -> np.ndarray:
    """Returns the `key`, `start` and `stop` of every record in the corpus, or of the records that have these keys.

    Only a very long document counts as several records. With `cut_to`, the key of an example covers only the tokens
    that a row of this length holds.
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
    """Returns each block's key, a hash of its tokens, once examples are truncated to a row of `cut_to` tokens."""
    limit = _token_limit(corpus, unit, cut_to)
    keys = []
    for key, start, stop in blocks.tolist():
        if limit is not None and stop - start > limit:
            keys.append(_key(0, corpus.read(start, start + limit).tokens.astype("<i4")))
        else:
            keys.append(key)
    return keys


def spans(corpus: Corpus, selection: Selection) -> list[range]:
    """Returns the ranges of token positions that belong to the selected part: all, kept for training, or held out."""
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
    """Returns the indices of the documents that are selected, in a fixed shuffle."""
    part, unit, held_out = selection
    if not unit.is_whole:  # A block in the middle of a document would otherwise be both trained on and scored.
        raise ConfigError(
            "The row format serves whole documents, but holds out parts of them. Return splits.EXAMPLES from its "
            "split_unit method."
        )
    order = np.random.RandomState(0).permutation(corpus.documents)  # RandomState is stable across NumPy's versions.
    if part == "all":
        return order
    if held_out is None:
        kept = max(1, len(order) - _share_of(len(order), unit.share, MAX_BLOCKS))
        return order[:kept] if part == "kept" else order[kept:]
    indices = corpus.offsets().searchsorted(held_out["start"])
    return indices if part == "held_out" else order[~np.isin(order, indices)]


def _share_of(count: int, share: float, most: int) -> int:
    return min(max(1, int(count * share)), most)


def _token_limit(corpus: Corpus, unit: Unit, cut_to: int | None) -> int | None:
    """Returns how many tokens of a document a model sees, or None if it sees all of them."""
    if cut_to is None or not unit.is_whole:
        return None
    return cut_to + 1 if corpus.holds_examples else cut_to  # A prompt's first token is only read, so one more fits.


def _lowest(corpus: Corpus, length: int | None) -> np.ndarray:
    """Returns the candidates for holding out: the lowest-keyed blocks of `length` tokens, or documents for None."""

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
    """Returns the blocks that `select` keeps, sorted by key. `length` and `limit` are as in `_blocks`.

    Finding them reads every token, so the result is cached on disk. `purpose` identifies `select` in the cache's key.
    """
    identity = [chunk.name for chunk in corpus.chunks], length, purpose, limit
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    file = corpus.folder.with_name("splits") / f"{name}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return np.load(io.BytesIO(file.read_bytes()))["blocks"]  # The zip format's checksum detects damage.
    selected = NO_BLOCKS
    for blocks in _blocks(corpus, length, limit):
        selected = select(np.concatenate([selected, blocks]))
    selected.sort(order=["key", "start"])
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        file.parent.mkdir(exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4().hex}.npz")
        np.savez(draft, blocks=selected)
        draft.replace(file)
    return selected


def _blocks(corpus: Corpus, length: int | None, limit: int | None) -> Iterator[np.ndarray]:
    """Yields the key, start and stop of every block of the corpus, in arrays of a few million tokens' worth.

    Documents are cut into blocks of `length` tokens, or stay whole for None. With `limit`, a key hashes only that many
    of a block's first tokens.
    """
    pending: list[tuple[int, int, int]] = []
    for place in _places(corpus, length):
        pending.append(place)
        _, origin, _ = pending[0]
        _, _, end = place
        if end - origin >= _TOKENS_READ_AT_ONCE or end == corpus.size:
            tokens = corpus.read(origin, end).tokens.astype("<i4", copy=False)
            keyed = []
            for number, start, stop in pending:
                block = tokens[start - origin : stop - origin]
                keyed.append((_key(number, block[:limit]), start, stop))
            yield np.array(keyed, _BLOCK)
            pending = []


def _places(corpus: Corpus, length: int | None) -> Iterator[tuple[int, int, int]]:
    """Yields each block's number within its document, its start and its stop."""
    ends = itertools.chain([0], (end for ends in corpus.ends() for end in ends.tolist()))
    for start, stop in itertools.pairwise(ends):
        step = length or stop - start
        last = max(0, (stop - start) // step - 1)
        for number in range(last):
            yield number, start + number * step, start + (number + 1) * step
        yield last, start + last * step, stop


def _key(number: int, tokens: np.ndarray) -> int:
    """Hashes a block's tokens and its `number` within its document, so that repeats in a document get distinct keys."""
    return int.from_bytes(hashlib.sha256(number.to_bytes(8) + tokens.tobytes()).digest()[:8])

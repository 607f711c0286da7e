"""Each source's place in its own rows, and how a resumed run finds it again after the mixture has changed."""

import collections
import hashlib
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, TypeGuard

_MOST_NAMED = 3


class Source(NamedTuple):
    """A source of today's mixture, with all that can identify it."""

    name: str  # A short name, for messages.
    full_name: str  # The source's absolute paths.
    digest: int  # A checksum of the source's tokens.
    layout: tuple[int, ...]  # The numbers that decide how the tokens are cut into rows, and how those are shuffled.
    is_untouched: bool  # Whether the run is known never to have trained on any of the source's files.

    def at(self, rows: int) -> "Place":
        """Returns the place of this source after it has given so many rows."""
        return Place(short_hash(self.full_name), short_hash(self.digest), short_hash(self.layout), rows)


class Place(NamedTuple):
    """What a checkpoint keeps of a source: hashes of its name, its tokens and its layout, and the rows it has given."""

    name: str
    tokens: str
    layout: str
    rows: int


class State(TypedDict):
    """The position of a training input, in Python literals."""

    step: int
    row: int  # The number of rows that all sources have given.
    # The `Place` of every source that the run has ever had. The index in this list is the source's slot, which seeds
    # its shuffles, so a source keeps its slot for good.
    places: list[tuple[str, str, str, int]]


def is_state(value: object) -> TypeGuard[State]:
    """Returns whether an input's state is a `State`, and not something that a user's input keeps in its own way."""
    return isinstance(value, dict) and value.keys() == State.__required_keys__


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def slots(sources: Sequence[Source], earlier: Sequence[Place]) -> list[int]:
    """Returns the slot of each source: its index in `earlier`, or a new one after those.

    A source that was moved is known by its tokens, and one that was edited by its name.
    """
    today = [source.at(0) for source in sources]
    found: dict[int, int] = {}
    for fields in (("tokens", "name"), ("tokens",), ("name",)):
        key_of = operator.attrgetter(*fields)
        free = collections.defaultdict(list)
        for slot in sorted(set(range(len(earlier))) - set(found.values())):
            free[key_of(earlier[slot])].append(slot)
        for index, place in enumerate(today):
            if index not in found and free[key_of(place)]:
                found[index] = free[key_of(place)].pop(0)
    new = [index for index in range(len(sources)) if index not in found]
    found |= {index: slot for slot, index in enumerate(new, len(earlier))}
    return [found[index] for index in range(len(sources))]


def repeats(sources: Sequence[Source], state: State) -> list[str]:
    """Returns a sentence for each reason why these sources would repeat data if they carried on from `state`."""
    earlier = [Place(*place) for place in state["places"]]
    taken = slots(sources, earlier)
    has_lost_source = any(earlier[slot].rows for slot in set(range(len(earlier))) - set(taken))
    edited, rearranged, regrouped = [], [], []
    for source, slot in zip(sources, taken, strict=True):
        today = source.at(0)
        if slot >= len(earlier):
            if has_lost_source and not source.is_untouched:
                regrouped.append(source.name)
        elif earlier[slot].rows and earlier[slot].tokens != today.tokens:
            edited.append(source.name)
        elif earlier[slot].rows and earlier[slot].layout != today.layout:
            rearranged.append(source.name)
    reasons = [
        (edited, "the tokens are not those that the run was trained on, so the rows are cut and shuffled anew"),
        (rearranged, "another MAX_SEQ_LEN, SEED, TRUNCATE, row format or evaluation data cuts or shuffles rows anew"),
        (regrouped, "a new source starts at its first row, even if it has files of an earlier source"),
    ]
    return [f"Resuming will repeat some data of {_listed(names)}: {why}." for names, why in reasons if names]


def _listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _MOST_NAMED:,} more sources" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + others

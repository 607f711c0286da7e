"""Keeps a run's training data out of its scores, across its starts and for `rebec eval`.

A run records the keys of the blocks that it has held out in all of its starts, the keys of the evaluation records
that it has left out, and hashes of the path and the content of each file that it has trained on. The record holds none
of the data.
"""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.core.errors import ConfigError
from rebec.data import files, mixture, places, splits
from rebec.data.base import HeldOut, History
from rebec.data.dataset import Dataset

_WAY_OUT = "To evaluate, set EVAL_DATA."
_MOST_CHOICES = 1000  # The number of ways to choose a run's earlier sources that are tried.

_log = logging.getLogger(__name__)


class Record(NamedTuple):
    """What a run has held out and what it has trained on, over all of its starts."""

    split: splits.Split
    identity: str | None  # A hash of the held-out data, or None if the run has trained on all of its data.
    trained_files: frozenset[str]  # The hashes of each file's path and content.
    spared: frozenset[int] = frozenset()  # The keys of the evaluation records that the run has never trained on.
    cut_to: int | None = None  # The length of the shortest row to which the run has truncated examples.
    sources: frozenset[str] = frozenset()  # The hashes of the tokens of the sources that hold `split` or `set_aside`.
    set_aside: frozenset[int] = frozenset()  # The keys of the held-out blocks of sources that have left the mixture.

    def encode(self) -> bytes:
        content = {
            "block_length": self.split.block_length,
            "keys": [f"{key:016x}" for key in self.split.keys],
            "trained_files": sorted(self.trained_files),
            "spared": [f"{key:016x}" for key in sorted(self.spared)],
            "identity": self.identity,
            "cut_to": self.cut_to,
            "sources": sorted(self.sources),
            "set_aside": [f"{key:016x}" for key in sorted(self.set_aside)],
        }
        return json.dumps(content).encode()


def for_training(training: Dataset, evaluation: Mapping[str, Dataset], history: History | None) -> HeldOut:
    """Decides what data a run holds out as it starts or resumes. This tokenises the data.

    `history` is None for a new run. Returns the record for the run to store, and the names of the evaluation sets that
    cannot be scored.
    """
    for source in (training, *evaluation.values()):
        source.bytes_to_tokenise()  # This reports a wrong path in any set before hours are spent on the first set.
    earlier = _read(history, training)
    if earlier:
        earlier = _for_todays_sources(earlier, training)
        _follow(earlier, training, [training, *evaluation.values()])
    record, seen = _updated(earlier, training)

    dropped_sets = []
    for name, source in evaluation.items():
        if _is_other_side(source, training) and not record.identity:
            _log.warning("%s Training goes on without evaluation. %s", _why_nothing_is_held_out(earlier), _WAY_OUT)
            dropped_sets.append(name)
        if source.part != "all":
            continue
        file = _trained_file(source, record)
        if file and not _is_same(source, training):
            if training.holds_out_by == "content":
                raise ConfigError(_trained_on(file))
            _log.warning("%s Training goes on without the set %s.", _trained_on(file), name)
            dropped_sets.append(name)
        elif seen and not _is_same(source, training) and seen & set(source.record_keys(None)):
            raise ConfigError(_trained_on_records(source, seen, earlier.cut_to if earlier else None))
    return HeldOut(record.encode(), dropped_sets)


def for_scoring(training: Dataset, evaluation: Mapping[str, Dataset], history: History | None) -> list[str]:
    """Makes the evaluation sets serve the data that the run held out, and refuses data that it trained on.

    Returns the names of the sets that are not refused because the user has named the training data itself in them.
    """
    if not evaluation:
        return []
    record = _read(history, training)
    trained_sets = []
    if record:
        _follow(record, training, evaluation.values())
    for name, source in evaluation.items():
        if _is_other_side(source, training):
            identity = record.identity if record else source.held_out_identity
            if not identity:
                raise ConfigError(f"{_why_nothing_is_held_out(record)} {_WAY_OUT}")
            if record and source.held_out_identity != record.identity:
                raise ConfigError(
                    "TRAIN_DATA no longer holds just the data that the run held out, or the tokenizer "
                    "has changed. Put the data back as it was, or set EVAL_DATA."
                )
        elif record and source.part == "all":
            if file := _trained_file(source, record):
                if not files.names_all_of(training.paths, source.paths):
                    raise ConfigError(_trained_on(file))
                trained_sets.append(name)
            elif seen := _trained_records(training, source.record_keys(record.cut_to), record):
                raise ConfigError(_trained_on_records(source, seen, record.cut_to))
    return trained_sets


def _for_todays_sources(earlier: Record, training: Dataset) -> Record:
    """Returns the record with a split for a mixture that sources may have joined, left or come back to.

    A source that comes back holds out the same blocks as before, so its rows are the same too. A new source holds out a
    share of its own. This also notes in `training` which sources have no file that the run has trained on.
    """
    unknown = [index for index, name in enumerate(_source_hashes(training)) if name not in earlier.sources]
    for index in unknown:
        if not _file_hashes(training, training.found_files[index]) & earlier.trained_files:
            training.untouched.add(index)
    has_only_grown = earlier.sources <= set(_source_hashes(training)) and training.untouched == set(unknown)
    if training.holds_out_by == "position" and earlier.identity and earlier.sources and has_only_grown:
        return earlier._replace(identity=training.held_out_identity)  # Each source holds out its own end.
    if training.part != "kept" or training.holds_out_by != "content":
        return earlier._replace(sources=frozenset(), set_aside=frozenset())
    split = earlier.split._replace(keys=tuple(sorted({*earlier.split.keys, *earlier.set_aside})))
    # A source that has held-out blocks is the run's data in another form, such as a compressed copy.
    added = [index for index in sorted(training.untouched) if not training.keys_found(index, split)]
    if added and earlier.identity and isinstance(training.paths, Mapping):
        split = training.split_with(split, added)
    if added != unknown:  # An edited source may have the text of an absent block in another form, and train on it.
        return earlier._replace(split=split, sources=frozenset(), set_aside=frozenset())
    return earlier._replace(split=split, set_aside=frozenset(split.keys))


def _source_hashes(training: Dataset) -> list[str]:
    return [places.short_hash(digest) for digest in training.digests]


def _updated(earlier: Record | None, training: Dataset) -> tuple[Record, set[int]]:
    """Returns the `earlier` record, which a new run lacks, brought up to date with this training data.

    The second result has the keys of the evaluation records that the run trained on before it resumed.
    """
    identity = training.held_out_identity if training.part == "kept" else None
    if earlier and training.holds_out_by == "position" and identity != earlier.identity:
        identity = None  # The data no longer ends in what was held out.
    keys = sorted(set(training.held_out_keys)) if identity else []
    split = training.split._replace(keys=tuple(keys))
    trained_files = _file_hashes(training, itertools.chain(*training.found_files))
    sources = frozenset(_source_hashes(training))
    if earlier is None:
        spared = frozenset(training.excluded_keys(None))
        return Record(split, identity, trained_files, spared, training.cut_to, sources), set()
    # An evaluation record that an earlier start has trained on stays trained on, even if this start leaves it out.
    excluded = training.excluded_keys(earlier.cut_to)
    seen = _trained_records(training, excluded, earlier)
    cut_to = min(filter(None, [training.cut_to, earlier.cut_to]), default=None)
    trained_files |= earlier.trained_files
    spared = frozenset(excluded) - seen
    set_aside = earlier.set_aside.difference(keys)
    return Record(split, identity, trained_files, spared, cut_to, sources | earlier.sources, set_aside), seen


def _read(history: History | None, training: Dataset) -> Record | None:
    """Returns the record of what the run has held out, or None for a new run. A missing or damaged one is inferred."""
    if history is None:
        return None
    if history.record is None:
        return _inferred(history, training)
    try:
        content = json.loads(history.record.decode())
        split = splits.Split(content["block_length"], tuple(int(key, 16) for key in content["keys"]))
        spared = frozenset(int(key, 16) for key in content["spared"])
        trained_files = frozenset(content["trained_files"])
        sources = frozenset(content["sources"])
        set_aside = frozenset(int(key, 16) for key in content["set_aside"])
        return Record(split, content["identity"], trained_files, spared, content["cut_to"], sources, set_aside)
    except (ValueError, KeyError, TypeError):
        return _inferred(history, training)


def _inferred(history: History, training: Dataset) -> Record:
    """Rebuilds the record of what a run has held out, when the stored one is missing or damaged.

    Data counts as held out only if today's data has exactly the sources that the run trained on.
    """
    try:
        every_file = _file_hashes(training, training.named_files)
    except ConfigError:  # The training files are not there, so none of them can be scored.
        return Record(splits.NOTHING, None, frozenset())
    is_split = history.part == "kept"
    spared = frozenset(training.excluded_keys(None))
    trained = _trained_sources(history, training) if is_split or spared else []
    if not trained:
        # The run may also have trained on the files that today's EVAL_DATA leaves out.
        return Record(splits.NOTHING, None, every_file, cut_to=training.cut_to)
    trained_files = _file_hashes(training, (file for index in trained for file in training.found_files[index]))
    if not is_split:
        return Record(splits.NOTHING, None, trained_files, spared, training.cut_to)
    sources = frozenset(_source_hashes(training)[index] for index in trained)
    return Record(training.split, training.held_out_identity, trained_files, spared, training.cut_to, sources)


def _trained_sources(history: History, training: Dataset) -> Sequence[int]:
    """Returns the indices of today's sources that were exactly the run's last data, though perhaps with other weights.

    The result is empty if there are no such sources. Others may have joined them only under the rule "position", by
    which no source has a say in what another holds out.
    """
    today = range(len(training.corpora))
    if history.fingerprint == training.fingerprint:
        return today
    weights = list(history.weights or [1.0])
    plan = mixture.Plan(training.plan.sources, {0: weights})
    choices: Iterable[Sequence[int]] = [today]
    if training.holds_out_by == "position":
        choices = itertools.islice(itertools.permutations(today, len(weights)), _MOST_CHOICES)
    return next((choice for choice in choices if training.fingerprint_under(plan, choice) == history.fingerprint), [])


def _follow(record: Record, training: Dataset, sources: Iterable[Dataset]) -> None:
    """Gives the run's recorded split to those `sources` that are `training` or its held-out part."""
    for source in sources:
        if source is training or _is_other_side(source, training):
            source.split = record.split


def _is_other_side(source: Dataset, training: Dataset) -> bool:
    """Returns whether `source` serves the held-out part of the training data."""
    return source.part == "held_out" and source.paths == training.paths


def _is_same(source: Dataset, training: Dataset) -> bool:
    return files.are_same(training.paths, source.paths)


def _why_nothing_is_held_out(record: Record | None) -> str:
    if record is None:
        return "The data has too few distinct records or tokens to hold any out."
    return (
        "The run has held out none of this data: it had too few distinct records, had EVAL_DATA, or had other tokens, "
        "from other data or another release of Rebec."
    )


def _trained_file(source: Dataset, record: Record) -> Path | None:
    """Returns a file of `source` that the run has trained on, or None if there is none."""
    for file in itertools.chain(*source.found_files):
        if _hashes_of(file) & record.trained_files:
            return file
    return None


def _trained_records(training: Dataset, keys: Mapping[int, int], record: Record) -> set[int]:
    """Returns the keys of the evaluation records that also occur in files that the run has trained on.

    `keys` maps each evaluation record's key to its key under the run's truncation, which is what is compared. Training
    files that no longer exist are not checked.
    """
    unknown = {key: cut_key for key, cut_key in keys.items() if key not in record.spared}
    if not unknown or training.holds_out_by == "position":
        return set()
    try:
        found_files = training.found_files
    except ConfigError:
        return set()
    seen_when_cut: set[int] = set()
    for source_files in found_files:
        if trained := [file for file in source_files if _content_hash(file) in record.trained_files]:
            seen_when_cut |= training.keys_among(trained, sorted(set(unknown.values())), record.cut_to)
    seen = {key for key, cut_key in unknown.items() if cut_key in seen_when_cut}
    if seen and record.identity:
        seen -= set(record.split.keys)  # An example that was held out has the same key.
    return seen


def _trained_on_records(source: Dataset, seen: set[int], cut_to: int | None) -> str:
    matches = [(corpus, source.records(corpus, sorted(seen))["start"]) for corpus in source.corpora]
    count = sum(len(starts) for _, starts in matches)
    corpus, starts = next((corpus, starts) for corpus, starts in matches if len(starts))
    document = corpus.document_at(int(starts.min()))
    as_cut = f" as TRUNCATE cut it at MAX_SEQ_LEN={cut_to}" if cut_to else ""
    return (
        f"The run has trained on {count:,} of the records in EVAL_DATA, such as "
        f"{corpus.where(document)}{as_cut}, so it cannot be scored on them. Remove them, or name other files."
    )


def _trained_on(file: Path) -> str:
    return (
        f"The run has trained on {file} or a copy of it, so it cannot be scored on it. Name other files in EVAL_DATA."
    )


def _file_hashes(training: Dataset, paths: Iterable[Path]) -> frozenset[str]:
    if training.paths is None:
        return frozenset()
    return frozenset(digest for file in paths for digest in _hashes_of(file))


def _hashes_of(file: Path) -> set[str]:
    """Returns hashes of a file's content, which survives a move or a copy, and of its path, which survives an edit."""
    return {digest for digest in (_hash(files.real_path(file)), _content_hash(file)) if digest}


def _content_hash(file: Path) -> str | None:
    with contextlib.suppress(OSError):  # The error is reported when the file is read as data.
        return _hash(files.sample(file)) if file.stat().st_size else None
    return None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""The data behind a text input: its files, their tokens, and the part of those that it may serve."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import cache, chunks, documents, files, splits, tokenizers
from rebec.data.corpus import Corpus
from rebec.data.row_formats import RowFormat, Source

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, eq=False)
class Dataset:
    """Its fields are those of `TextInput`. Each stage is computed on first use, so making one reads no file."""

    paths: files.Paths | files.Mixture | None
    part: splits.Part
    holds_out_by: splits.Rule
    is_training: bool
    row_format: RowFormat
    tokenizer: str | os.PathLike[str]
    text_field: str
    refuses_padding: bool
    cache_dir: str | None
    cut_to: int | None  # The length of a row, if longer examples are truncated to it.

    def __post_init__(self) -> None:
        self.shares = files.shares(self.paths)
        self.id_limit: int | None = None  # The size of the model's vocabulary, once that is known.
        self.workers: int | None = None  # How many threads tokenise.
        self.evaluated: list[Dataset] = []  # The evaluation sets, whose files and records it leaves out.

    @functools.cached_property
    def vocabulary(self) -> tokenizers.Tokenizer:
        return tokenizers.load(self.tokenizer)

    @functools.cached_property
    def found_files(self) -> list[list[Path]]:
        """Those of each source of the mixture."""
        found = self._named_by_source
        if self.holds_out_by == "position":
            return found
        if shared := files.in_two_sources(found):
            raise ConfigError(
                f"{shared} is in two sources of a mixture, whose weights and epochs would both count it. "
                "Narrow one of them, so that each file is in one source."
            )
        own = list(itertools.chain(*found))
        left_out = {file for other in self._spared_sets for file in files.copies(own, other.named_files)}
        found = [[file for file in source if file not in left_out] for source in found]
        if emptied := [paths for (paths, _), source in zip(self.shares, found, strict=True) if not source]:
            raise ConfigError(
                f"EVAL_DATA names every file of {emptied[0]}, which leaves nothing of it to train on. "
                "Name other files in one of them, or leave EVAL_DATA out to hold a share out."
            )
        return found

    @functools.cached_property
    def _named_by_source(self) -> list[list[Path]]:
        return [self.row_format.find_files(paths) for paths, _ in self.shares]

    @property
    def named_files(self) -> list[Path]:
        """All of the files that its paths name, including those that it leaves out."""
        return list(itertools.chain(*self._named_by_source))

    @functools.cached_property
    def _spared_sets(self) -> list["Dataset"]:
        """The sets that stay out of training. One with just the same files is meant to score the training data."""
        if self.paths is None or self.holds_out_by == "position":
            return []

        def is_within(some: list[Path], others: list[Path]) -> bool:
            return len(files.copies(some, others)) == len(some)

        own, sets = self.named_files, [(other, other.named_files) for other in self.evaluated]
        return [other for other, theirs in sets if not (is_within(own, theirs) and is_within(theirs, own))]

    def record_keys(self, cut_to: int | None) -> dict[int, int]:
        """Maps the key of each distinct record to its key once it is truncated to a row of this length."""
        keys: dict[int, int] = {}
        for corpus in self.corpora:
            blocks = self.records(corpus)
            cut_keys = splits.keys_when_cut(corpus, self._unit(corpus), blocks, cut_to)
            keys.update(zip(blocks["key"].tolist(), cut_keys, strict=True))
        return keys

    def spared_keys(self, cut_to: int | None) -> dict[int, int]:
        """Returns the `record_keys` of the evaluation records, none of which is trained on."""
        keys: dict[int, int] = {}
        for other in self._spared_sets if self.is_training else []:
            other.workers = self.workers
            keys |= other.record_keys(cut_to)
        return keys

    @functools.cached_property
    def _spared(self) -> list[np.ndarray]:
        """The blocks of each source that repeat an evaluation record, as the model sees them."""
        keys = sorted(set(self.spared_keys(self.cut_to).values()))
        spared = [self.records(corpus, keys, self.cut_to) for corpus in self.corpora]
        if count := sum(map(len, spared)):
            _log.info("Records that EVAL_DATA also holds are left out of training: %s in all.", f"{count:,}")
        return spared

    @functools.cached_property
    def _cut_copies(self) -> list[np.ndarray]:
        """The examples of each source that are not held out, but that TRUNCATE cuts to the same row as one that is."""
        if self.part != "kept" or self.cut_to is None or self.holds_out_by == "position":
            return [splits.NO_BLOCKS] * len(self.corpora)
        keys: set[int] = set()
        for corpus, blocks in zip(self.corpora, self.held_out, strict=True):
            if blocks is not None and self._unit(corpus).is_whole:
                keys.update(splits.keys_when_cut(corpus, self._unit(corpus), blocks, self.cut_to))
        copies = []
        for corpus, blocks in zip(self.corpora, self.held_out, strict=True):
            assert blocks is not None
            same_rows = self.records(corpus, sorted(keys), self.cut_to)
            copies.append(same_rows[~np.isin(same_rows["start"], blocks["start"])])
        if count := sum(map(len, copies)):
            _log.info(
                "Examples that TRUNCATE cuts to a held-out one are left out of training: %s in all.", f"{count:,}"
            )
        return copies

    def _unit(self, corpus: Corpus) -> splits.Unit:
        return self.row_format.split_unit(corpus)

    def records(self, corpus: Corpus, keys: Sequence[int] | None = None, cut_to: int | None = None) -> np.ndarray:
        """Returns the key, start and stop of each record in the corpus, or of those that have these keys."""
        return splits.records(corpus, self._unit(corpus), keys, cut_to)

    def keys_among(self, chosen: Sequence[Path], keys: Sequence[int], cut_to: int | None) -> set[int]:
        """Those of the keys whose records are in these files, which belong to one source."""
        corpus = cache.Entry(chosen, self._reader, self.cache_dir).corpus(self.workers)
        return set(self.records(corpus, keys, cut_to)["key"].tolist())

    @property
    def _reader(self) -> documents.DocumentReader:
        return documents.DocumentReader(self.vocabulary, self.text_field, self.refuses_padding)

    @functools.cached_property
    def _entries(self) -> list[cache.Entry]:
        return [cache.Entry(found, self._reader, self.cache_dir) for found in self.found_files]

    def reads_only_ids(self) -> bool:
        """False if its files are not at hand."""
        with contextlib.suppress(ConfigError):
            return all(file.suffix.lower() in documents.ID_SUFFIXES for found in self.found_files for file in found)
        return False

    def bytes_to_tokenise(self) -> int:
        """The size of the files that the cache lacks."""
        return sum(entry.untokenised_bytes() for entry in self._entries)

    @functools.cached_property
    def corpora(self) -> list[Corpus]:
        """One for each source of the mixture. This is what fills the cache."""
        corpora = [entry.corpus(self.workers) for entry in self._entries]
        highest = max((chunk for corpus in corpora for chunk in corpus.chunks), key=lambda chunk: chunk.highest_id)
        if self.id_limit is not None and highest.highest_id >= self.id_limit:
            raise ConfigError(
                f"{highest.where} holds the id {highest.highest_id}, which the model's vocabulary of {self.id_limit} "
                f"lacks. Set VOCAB_SIZE={highest.highest_id + 1} or more."
            )
        if self.is_training and self.text_field != "text" and self.holds_out_by == "content":
            everything = itertools.chain(corpora, (corpus for other in self.evaluated for corpus in other.corpora))
            if all(corpus.holds_examples and self._unit(corpus) == splits.EXAMPLES for corpus in everything):
                raise ConfigError(
                    f"No record has TEXT_FIELD={self.text_field!r}. Name the field that holds the text, or set "
                    "TEXT_FIELD='text' to read the records as examples with answers."
                )
        return corpora

    @functools.cached_property
    def split(self) -> splits.Split:
        """What is held out. To follow a run's record instead, set it before any row is read."""
        is_drawn = self.part != "all" and self.holds_out_by == "content"
        return splits.draw(self.corpora, list(map(self._unit, self.corpora))) if is_drawn else splits.NOTHING

    @functools.cached_property
    def held_out(self) -> list[np.ndarray | None]:
        """The blocks of each source that are held out; None where their position decides."""
        if self.holds_out_by == "position":
            return [None] * len(self.corpora)
        return [splits.find(corpus, self.split, self._unit(corpus)) for corpus in self.corpora]

    @property
    def held_out_keys(self) -> tuple[int, ...]:
        """In order, and once for each copy."""
        return tuple(sorted(key for blocks in self.held_out if blocks is not None for key in blocks["key"].tolist()))

    @property
    def held_out_identity(self) -> str | None:
        """A hash of what is held out. None if there is nothing that training cannot reach."""
        if self.holds_out_by == "content":
            identity: Sequence[int] = self.held_out_keys
        elif files.in_two_sources(self.found_files):
            identity = []
        else:
            counts = (x.documents if self._unit(x).is_whole else x.size for x in self.corpora)
            identity = [chunks.digest(corpus.chunks) for corpus in self.corpora] if max(counts) > 1 else []
        return hashlib.sha256(repr(identity).encode()).hexdigest() if identity else None

    @functools.cached_property
    def _annotations(self) -> list[np.ndarray | None]:
        return [self.row_format.annotate(found, self._reader, self.part) for found in self.found_files]

    def sources(self, row_length: int, truncate: bool) -> Iterator[Source]:
        """Yields each source of the mixture, without what is held out or spared for evaluation."""
        each = zip(self._annotations, self.corpora, self.held_out, self._spared, self._cut_copies, strict=True)
        for annotations, corpus, held_out, repeats, cut_copies in each:
            part, blocks = self.part, held_out
            spared = np.concatenate([repeats, cut_copies])
            if held_out is not None and len(spared) and self.part != "held_out":
                part = "kept"
                blocks = spared if self.part == "all" else np.concatenate([held_out, spared])
            yield Source(corpus, row_length, truncate, annotations, splits.Selection(part, self._unit(corpus), blocks))

    @property
    def fingerprint(self) -> str:
        """A hash of the tokenizer, the tokens, the weights, the records left out and any labels, but not the paths."""
        annotations = b"".join(each.tobytes() for each in self._annotations if each is not None)
        digests = [chunks.digest(corpus.chunks) for corpus in self.corpora]
        identity = self.vocabulary.fingerprint, digests, [f"{share:.6g}" for _, share in self.shares]
        spared = b"".join(blocks["key"].tobytes() for blocks in self._spared)
        of_tokens = hashlib.sha256(repr(identity).encode() + spared).hexdigest()
        return hashlib.sha256(annotations + of_tokens.encode()).hexdigest() if annotations else of_tokens

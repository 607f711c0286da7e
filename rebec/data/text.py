"""The input that reads text, examples and token ids from files."""

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import jax
import numpy as np

from rebec.core.config import Config, instantiate
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count
from rebec.core.tags import Bookkeeping
from rebec.data import cache, chunks, documents, files, rows, splits, tokenizers
from rebec.data.base import BaseInput, Outline, Prepared
from rebec.data.corpus import Corpus
from rebec.layers.nested_map import NestedMap

MAX_BATCH_TOKENS = 2**27
SAMPLE_TOKENS = 2**14

_log = logging.getLogger(__name__)


class TextInput(BaseInput):
    """Packed rows: shuffled in each epoch for training, else once and in order. Files are read on first use.

    `batch_size` counts the rows of all processes.
    """

    is_labelled: ClassVar[bool] = False

    paths: Annotated[files.Paths | files.Mixture | None, Bookkeeping] = None  # None: Python's standard library.
    part: splits.Part = "all"
    holds_out_by: splits.Rule = "content"
    seq_len: Count = 128
    tokenizer: Annotated[str | os.PathLike[str], Bookkeeping] = tokenizers.BYTES
    text_field: str = "text"
    truncate: bool = False
    cache_dir: Annotated[str | None, Bookkeeping] = None
    num_epochs: Annotated[Amount | None, Bookkeeping] = None  # Of training. None: endless.
    reset_for_eval: bool = True
    reads_sample: bool = False  # Ends an evaluation after a fixed amount of data, whatever the size of a batch.
    refuses_padding: bool = True  # In the rows of an array of ids.
    hashes_seed: bool = True  # Otherwise the next seed gives the same orders, one epoch earlier.

    def __post_init__(self) -> None:
        if self.batch_size is None:
            raise ConfigError("TextInput needs a batch_size.")
        if self.batch_size * self.seq_len > MAX_BATCH_TOKENS:
            raise ConfigError(
                f"A batch of {self.batch_size:,} x {self.seq_len:,} tokens is over the limit of {MAX_BATCH_TOKENS:,}. "
                "Lower BATCH_SIZE or MAX_SEQ_LEN."
            )
        if self.num_epochs == 0:
            raise ConfigError("NUM_EPOCHS=0 would train on nothing. Raise it, or set it to None.")
        weighted = self.paths.items() if isinstance(self.paths, Mapping) else [(self.paths, 1)]
        if not (total := sum(weight for _, weight in weighted)):
            raise ConfigError(f"The mixture {self.paths} is empty. Give some data a weight above 0.")
        self._shares = [(paths, weight / total) for paths, weight in weighted if weight]
        self.shape = self.batch_size, self.seq_len
        self.id_limit: int | None = None  # The size of the model's vocabulary, once that is known.
        self.workers: int | None = None  # How many threads tokenise.
        self.evaluated: list[TextInput] = []  # The evaluation sets, whose files and records it leaves out.
        self._own_rows: Sequence[int] = range(self.batch_size)
        self._next_row = 0

    @classmethod
    def outline_from_config(cls, config: Config[Self]) -> Outline:
        return Outline(
            tokenizer=os.fspath(config.tokenizer),
            row_length=config.seq_len,
            global_batch_size=config.batch_size,
            num_epochs=config.num_epochs,
            holds_out_by=config.holds_out_by,
            is_stand_in=config.paths is None,
        )

    @classmethod
    def fill_in_config(cls, config: Config[Self], seed: int, cache_dir: str | None) -> None:
        config.cache_dir = cache_dir or config.cache_dir
        if config.input_random_seed is None:  # Text has always taken the seed, whatever a run pins `takes_seed` to.
            config.input_random_seed = seed

    @classmethod
    def config_for_whole_pass(cls, config: Config[Self]) -> Config[Self]:
        return config.clone().set(eval_loop_num_batches=None, reads_sample=False)

    @classmethod
    def applies_its_tokenizer(cls, config: Config[Self]) -> bool:
        return not instantiate(config).reads_only_ids()

    def join_job(self, evaluation: Sequence[Config[BaseInput]], vocab_limit: int | None) -> None:
        self.id_limit = vocab_limit
        if self.is_training or self.part != "all":
            texts = [config for config in evaluation if issubclass(config.cls, TextInput)]
            self.evaluated = [instantiate(x) for x in texts if x.part == "all" and x.paths is not None]

    def tokenizer_of_ids(self) -> tokenizers.Tokenizer:
        return self.vocabulary

    def paths_to_mount(self) -> list[str]:
        paths = [str(file) for found in self.found_files for file in found] if self.paths else []
        return [*paths, os.path.abspath(self.cache_dir)] if self.cache_dir else paths

    def fill_token_cache(self, workers: int | None) -> Prepared | None:
        self.workers = workers
        if self.part == "held_out" or not self.sources:  # What is held out lies in the training input's files.
            return None
        return Prepared(
            documents=sum(corpus.documents for corpus in self.corpora),
            tokens=sum(corpus.size - corpus.documents * corpus.holds_examples for corpus in self.corpora),
            batch_size=self.shape[0],
            steps_in_epoch=self.steps_in(1) if self.is_training else None,
        )

    def identity_of_whole_pass(self) -> Hashable:
        data = self.held_out_identity if self.part == "held_out" else self.fingerprint
        return data, sum(source.tokens for source in self.sources)

    def fingerprint_of_data(self) -> str:
        return self.fingerprint

    @functools.cached_property
    def vocabulary(self) -> tokenizers.Tokenizer:
        return tokenizers.load(self.tokenizer)

    @functools.cached_property
    def found_files(self) -> list[list[Path]]:
        """Those of each source of the mixture."""
        found = self._named_by_source
        if self.holds_out_by == "position":
            return found
        _refuse_overlap(found)
        own = list(itertools.chain(*found))
        left_out = {file for other in self._spared_sets for file in files.copies(own, other._named_files)}
        found = [[file for file in source if file not in left_out] for source in found]
        if emptied := [paths for (paths, _), source in zip(self._shares, found, strict=True) if not source]:
            raise ConfigError(
                f"EVAL_DATA names every file of {emptied[0]}, which leaves nothing of it to train on. "
                "Name other files in one of them, or leave EVAL_DATA out to hold a share out."
            )
        return found

    @functools.cached_property
    def _named_by_source(self) -> list[list[Path]]:
        return [files.find(paths) for paths, _ in self._shares]

    @property
    def _named_files(self) -> list[Path]:
        return list(itertools.chain(*self._named_by_source))

    @functools.cached_property
    def _spared_sets(self) -> list["TextInput"]:
        """The sets that stay out of training. One with just the same files is meant to score the training data."""
        if self.paths is None or self.holds_out_by == "position":
            return []

        def is_within(some: list[Path], others: list[Path]) -> bool:
            return len(files.copies(some, others)) == len(some)

        own, sets = self._named_files, [(other, other._named_files) for other in self.evaluated]
        return [other for other, theirs in sets if not (is_within(own, theirs) and is_within(theirs, own))]

    @functools.cached_property
    def record_keys(self) -> frozenset[int]:
        """A hash of each distinct record."""
        found = (splits.records(corpus, self.is_labelled)["key"].tolist() for corpus in self.corpora)
        return frozenset(itertools.chain(*found))

    @functools.cached_property
    def spared_keys(self) -> list[int]:
        """The keys of the evaluation records, none of which is trained on."""
        sets = self._spared_sets if self.is_training else []
        for other in sets:
            other.workers = self.workers
        return sorted({key for other in sets for key in other.record_keys})

    @functools.cached_property
    def _spared(self) -> list[np.ndarray]:
        """The blocks of each source that repeat an evaluation record."""
        spared = [splits.records(corpus, self.is_labelled, self.spared_keys) for corpus in self.corpora]
        if count := sum(map(len, spared)):
            _log.info("Records that EVAL_DATA also holds are left out of training: %s in all.", f"{count:,}")
        return spared

    def keys_among(self, chosen: Sequence[Path], keys: Sequence[int]) -> set[int]:
        """Those of the keys whose records are in these files, which belong to one source."""
        corpus = cache.Entry(chosen, self._reader, self.cache_dir).corpus(self.workers)
        return set(splits.records(corpus, self.is_labelled, keys)["key"].tolist())

    def is_same_as(self, other: "TextInput") -> bool:
        """Whether the two name just the same files."""
        if self.paths is None or other.paths is None:
            return self.paths == other.paths
        return files.identities(self.paths) == files.identities(other.paths)

    def names_all_of(self, other: "TextInput") -> bool:
        """Whether the other's files are just those of some of the paths here, and not a part of a folder or a glob."""
        if self.paths is None or other.paths is None:
            return self.paths == other.paths
        theirs, named = files.identities(other.paths), set()
        for entry in files.entries(self.paths):
            with contextlib.suppress(ConfigError):  # To evaluate, the training data need not be at hand.
                named |= own if (own := files.identities(entry)) <= theirs else set()
        return named == theirs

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
            if not self.is_labelled and all(corpus.holds_examples for corpus in everything):
                raise ConfigError(
                    f"No record has TEXT_FIELD={self.text_field!r}. Name the field that holds the text, or set "
                    "TEXT_FIELD='text' to read the records as examples with answers."
                )
        return corpora

    @functools.cached_property
    def split(self) -> splits.Split:
        """What is held out. To follow a run's record instead, set it before any row is read."""
        is_drawn = self.part != "all" and self.holds_out_by == "content"
        return splits.draw(self.corpora, self.is_labelled) if is_drawn else splits.NOTHING

    @functools.cached_property
    def held_out(self) -> list[np.ndarray | None]:
        """The blocks of each source that are held out; None where their position decides."""
        if self.holds_out_by == "position":
            return [None] * len(self.corpora)
        return [splits.find(corpus, self.split, self.is_labelled) for corpus in self.corpora]

    @property
    def held_out_keys(self) -> tuple[int, ...]:
        """In order, and once for each copy."""
        return tuple(sorted(key for blocks in self.held_out if blocks is not None for key in blocks["key"].tolist()))

    @property
    def held_out_identity(self) -> str | None:
        """A hash of what is held out. None if there is nothing that training cannot reach."""
        if self.holds_out_by == "content":
            identity: Sequence[int] = self.held_out_keys
        elif _shared_file(self.found_files):
            identity = []
        else:
            counts = (x.documents if x.holds_examples or self.is_labelled else x.size for x in self.corpora)
            identity = [chunks.digest(corpus.chunks) for corpus in self.corpora] if max(counts) > 1 else []
        return hashlib.sha256(repr(identity).encode()).hexdigest() if identity else None

    def _selections(self) -> Iterator[tuple[Corpus, splits.Part, np.ndarray | None]]:
        """Each corpus, with the part of it that is served and the blocks that divide it."""
        for corpus, held_out, spared in zip(self.corpora, self.held_out, self._spared, strict=True):
            if held_out is None or not len(spared) or self.part == "held_out":
                yield corpus, self.part, held_out
            else:
                yield corpus, "kept", spared if self.part == "all" else np.concatenate([held_out, spared])

    @functools.cached_property
    def sources(self) -> list[rows.Windows | rows.Examples]:
        return [
            rows.Examples(corpus, splits.examples(corpus, part, blocks, False), self.seq_len, self.truncate)
            if corpus.holds_examples
            else rows.Windows(corpus, splits.spans(corpus, part, blocks), self.seq_len)
            for corpus, part, blocks in self._selections()
        ]

    @property
    def fingerprint(self) -> str:
        """Of the tokenizer, the tokens, the mixture's weights and the records left out, wherever the files lie."""
        digests = [chunks.digest(corpus.chunks) for corpus in self.corpora]
        identity = self.vocabulary.fingerprint, digests, [f"{share:.6g}" for _, share in self._shares]
        spared = b"".join(blocks["key"].tobytes() for blocks in self._spared)
        return hashlib.sha256(repr(identity).encode() + spared).hexdigest()

    def summary_of_data(self) -> str:
        if isinstance(self.paths, Mapping):
            pairs = zip(self._shares, self.sources, strict=True)
            text = "Mixture: " + "; ".join(f"{share:.1%} from {paths}, {x.summary}" for (paths, share), x in pairs)
        elif self.paths is None:
            text = f"No TRAIN_DATA was given, so the text is Python's standard library: {self.sources[0].summary}"
        else:
            text = f"Text: {self.sources[0].summary}"
        return f"{text}, in batches of {self.batch_size} x {self.seq_len}"

    def steps_in(self, epochs: float, start: int = 0) -> int:
        """From the row `start` to the end of so many epochs. Each epoch ends its last batch."""
        end, epoch, batch = self._rows_in(epochs), self._epoch, self.shape[0]
        first_stop = min(end, self._epoch_end(start))
        whole, rest = divmod(end - first_stop, epoch)
        first, each, last = (math.ceil(size / batch) for size in (max(0, first_stop - start), epoch, rest))
        return first + whole * each + last

    @functools.cached_property
    def _epoch(self) -> int:
        """In rows. That of a mixture has as many as its sources have together."""
        return max(1, sum(map(len, self.sources)))

    def _epoch_end(self, row: int) -> int:
        return (row // self._epoch + 1) * self._epoch

    def _rows_in(self, epochs: float) -> int:
        """A fraction is rounded up to a whole batch, so that a longer run starts with the same batches."""
        whole, rest = divmod(max(1, round(epochs * self._epoch)), self._epoch)
        return whole * self._epoch + min(self._epoch, rest + -rest % self.shape[0])

    @functools.cached_property
    def _rows(self) -> Any:
        if not self.is_training:
            in_order = rows.in_order(self.sources)
            return in_order[: self._rows_in_sample] if self.reads_sample and len(in_order) else in_order
        if not all(self.sources) and self.truncate:
            raise ConfigError(f"At MAX_SEQ_LEN={self.seq_len}, TRUNCATE leaves no answer to learn. Raise the length.")
        if not all(self.sources):
            raise ConfigError(
                "A source of TRAIN_DATA has only copies of what is held out or in EVAL_DATA. Leave it out, or "
                "evaluate on other records."
            )
        seed = self.input_random_seed or 0
        if self.hashes_seed:  # Grain adds the epoch to a seed, so seeds must lie far apart.
            seeds = np.random.SeedSequence(seed).generate_state(len(self.sources)).tolist()
        else:
            seeds = [(seed + index) % 2**32 for index in range(len(self.sources))]
        endless = rows.shuffled(self.sources, [share for _, share in self._shares], seeds)
        return endless[: self._rows_in(self.num_epochs)] if self.num_epochs else endless

    @property
    def _rows_in_sample(self) -> int:
        return math.ceil(SAMPLE_TOKENS / self.seq_len)

    def serve_own_rows(self, own_rows: Callable[[tuple[int, ...]], Sequence[int]]) -> int:
        self._own_rows = own_rows(self.shape)
        return self.shape[0]

    def get_next(self) -> NestedMap:
        start = self._next_row
        end = min(len(self._rows), start + self.shape[0], self._epoch_end(start) if self.num_epochs else math.inf)
        if start >= end:
            raise StopIteration
        self._next_row = int(end)
        return self._batch([self._rows[start + i] if start + i < end else None for i in self._own_rows])

    def batch_for_shapes(self) -> NestedMap:
        """Returns a whole batch of padding, for its shapes. It needs no file, and the memory of only one row."""
        row = self._batch([None])
        return NestedMap({name: np.broadcast_to(x, (self.shape[0], *x.shape[1:])) for name, x in row.items()})

    def _batch(self, chosen: Sequence[Any]) -> NestedMap:
        return rows.pack(chosen, self.seq_len)

    def reset(self) -> None:
        self._next_row = 0

    def get_state(self) -> int:
        """The same in every process. It counts rows, since the size of a batch may change between starts."""
        return self._next_row

    def set_state(self, state: int) -> None:
        self._next_row = state

    def resume_from_positions(self, step: int, positions: Sequence[str]) -> None:
        if len(set(positions)) == 1:  # Then the run may carry on with any number of processes.
            positions = [positions[0]] * jax.process_count()
        super().resume_from_positions(step, positions)

    def last_step_of_epochs(self, step: int = 0, positions: Sequence[str] = ()) -> int | None:
        if not self.num_epochs:
            return None
        # Earlier starts may have had batches of another size. A subclass may keep a state that is no row number.
        row = int(positions[0]) if positions and positions[0].isdigit() else step * self.shape[0]
        return step + self.steps_in(self.num_epochs, row)


def _refuse_overlap(found: Sequence[Sequence[Path]]) -> None:
    if file := _shared_file(found):
        raise ConfigError(
            f"{file} is in two sources of a mixture, whose weights and epochs would both count it. "
            "Narrow one of them, so that each file is in one source."
        )


def _shared_file(found: Sequence[Sequence[Path]]) -> Path | None:
    seen = set()
    for file in itertools.chain(*found) if len(found) > 1 else ():
        if (identity := files.identity(file)) in seen:
            return file
        seen.add(identity)
    return None

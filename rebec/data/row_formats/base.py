"""The interface of row formats."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebec.core.config import Settings
from rebec.data import files, splits
from rebec.data.corpus import Corpus
from rebec.data.documents import DocumentReader
from rebec.data.rows import pack
from rebec.data.tokenizers import Tokenizer
from rebec.layers.nested_map import NestedMap

SAMPLE_TOKENS = 2**14


class Source(NamedTuple):
    """One source of a data mixture, from which a `RowFormat` makes rows.

    Rows may use only what `spans` or `documents` returns, since the rest is on the other side of the held-out split.
    """

    corpus: Corpus
    row_length: int
    truncate: bool  # Whether a document that must stay whole is cut to a row's length, instead of refused.
    annotations: np.ndarray | None  # What the format's `annotate` returned for these files.
    selection: splits.Selection

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.reader.tokenizer

    def spans(self) -> list[range]:
        """Returns the positions in the corpus of the running text that this input may serve."""
        return splits.spans(self.corpus, self.selection)

    def documents(self) -> np.ndarray:
        """Returns the indices of the whole documents that this input may serve, in a fixed shuffle."""
        return splits.examples(self.corpus, self.selection)


class Rows(abc.ABC):
    """The rows of one epoch over a source."""

    tokens: int  # The number of tokens in all of the rows.
    summary: str = "rows of a custom format"  # A few words for the start of a run, such as "1,024 tokens".
    left_out: Mapping[str, int] = {}  # The number of documents that give no row, by reason.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def row(self, index: int, seed: Sequence[int] = ()) -> Any:
        """Returns a `Row`, or whatever else the format's `batch` takes.

        It must be a pure function of the data, the index and the seed, since a resumed run and each process ask for
        rows in their own order. The seed is new in each epoch of training, and empty in an evaluation.
        """


class RowFormat(Settings):
    """Turns tokenised data into rows, and rows into a batch. Subclasses add fields, and implement `rows`.

    The input does the rest: it caches the tokens, holds data out, shuffles, mixes and resumes.
    """

    def rows(self, source: Source) -> Rows:
        """Returns the rows of one source."""
        raise NotImplementedError

    def batch(self, rows: Sequence[Any], row_length: int) -> NestedMap:
        """Returns the arrays for these rows, with padding for each None. By default it is a language model's batch."""
        return pack(rows, row_length)

    def packer(
        self, all_rows: Sequence[Rows], batch_size: int, row_length: int, row_multiple: int
    ) -> Callable[[Sequence[Any]], NestedMap] | None:
        """Returns a function that stands in for `batch` on a mesh, and gives fewer or shorter rows, or None.

        `all_rows` has the rows of each source. The function's number of rows must be a multiple of `row_multiple`.
        """
        return None

    def split_unit(self, corpus: Corpus) -> splits.Unit:
        """Returns the unit in which data is held out. A format that serves `documents` must hold out whole ones."""
        return splits.EXAMPLES if corpus.holds_examples else splits.TEXT

    def rows_in_sample(self, row_length: int) -> int:
        """Returns how many rows an evaluation during training reads."""
        return math.ceil(SAMPLE_TOKENS / row_length)

    def find_files(self, paths: files.Paths | None) -> list[Path]:
        """Returns the data files that `paths` names. None stands for the default text, Python's standard library."""
        return files.find(paths)

    def reader(self, reader: DocumentReader, paths: Sequence[Path]) -> DocumentReader:
        """Returns what turns these files into documents of tokens. `reader` is the usual one."""
        return reader

    def annotate(self, paths: Sequence[Path], reader: DocumentReader, part: splits.Part) -> np.ndarray | None:
        """Returns what rows need besides tokens, such as each document's label, or None if they need nothing.

        `rows` gets the result as `source.annotations`, and it becomes part of the data's fingerprint.
        """
        return None

"""The input that reads text files."""

import functools
from typing import Any, Literal

import numpy as np

from rebec.layers.errors import ConfigError
from rebec.layers.hints import Amount, Count
from rebec.layers.nested_map import NestedMap
from rebec.trainer.data import cache, files, rows, tokenizers
from rebec.trainer.data.base import BaseInput

HELD_OUT_SHARE = 0.01
MAX_HELD_OUT_TOKENS = 1_000_000
MAX_BATCH_TOKENS = 2**27


class TextInput(BaseInput):
    """Packed rows of text: endless and shuffled for training, else once and in order. Files are read on first use."""

    paths: files.Paths | None = None  # None: Python's standard library.
    part: Literal["all", "kept", "held_out"] = "all"  # The last two are the two sides of one fixed split.
    seq_len: Count = 128
    tokenizer: str = "bytes"
    num_epochs: Amount | None = None
    cache_dir: str | None = None
    reset_for_eval: bool = True

    def __post_init__(self) -> None:
        if self.batch_size is None:
            raise ConfigError("TextInput needs a batch_size.")
        if self.batch_size * self.seq_len > MAX_BATCH_TOKENS:
            raise ConfigError(
                f"A batch of {self.batch_size:,} x {self.seq_len:,} tokens is over the limit of {MAX_BATCH_TOKENS:,}. "
                "Lower BATCH_SIZE or MAX_SEQ_LEN."
            )
        self.shape = self.batch_size, self.seq_len
        self.vocabulary = tokenizers.load(self.tokenizer)
        self.reset()

    @functools.cached_property
    def corpus(self) -> cache.Corpus:
        return cache.load(files.find(self.paths), self.vocabulary, self.cache_dir)

    @property
    def span(self) -> range:
        """The tokens of the corpus that this input serves."""
        everything = range(len(self.corpus.tokens))
        held_out = min(max(1, int(len(everything) * HELD_OUT_SHARE)), MAX_HELD_OUT_TOKENS)
        return {"all": everything, "kept": everything[:-held_out], "held_out": everything[-held_out:]}[self.part]

    @functools.cached_property
    def _rows(self) -> Any:
        if self.is_training:
            return rows.shuffled(self.span, self.seq_len, self.input_random_seed or 0)
        return rows.in_order(self.span, self.seq_len)

    def get_next(self) -> NestedMap:
        start = self._served * self.shape[0]
        indices = range(start, min(start + self.shape[0], len(self._rows)))
        if not indices:
            raise StopIteration
        self._served += 1
        return rows.pack(self.corpus, [self._rows[index] for index in indices], self.shape, self.vocabulary.end_id)

    def blank_batch(self) -> NestedMap:
        """A batch of padding, which has the right shapes and needs no file."""
        return rows.pack(cache.Corpus(np.empty(0), np.empty(0), ""), [], self.shape, self.vocabulary.end_id)

    def reset(self) -> None:
        self._served = 0

    def skip(self, num_batches: int) -> None:
        self._served += num_batches

"""Your own row format: rows that teach a language model to fill in the middle of a text.

rebec --exp=examples/row_format.py:FillingLm
rebec decode --job_log_dir=runs/FillingLm --prompt="def main(<?>):<=>"
"""

from collections.abc import Sequence

import numpy as np

from rebec import Config, ConfigError, experiments
from rebec.data.row_formats import Row, RowFormat, Source, Windows


class FillInTheMiddle(RowFormat):
    """Rewrites the last document of a row as: prefix <?> suffix <=> middle, and the end token."""

    rate: float = 0.5  # The share of the rows that are rewritten.

    def rows(self, source: Source) -> Windows:
        return FilledWindows(source, self.rate)


class FilledWindows(Windows):
    def __init__(self, source: Source, rate: float) -> None:
        self.rate = rate
        self.end_id = source.tokenizer.end_id
        self.hole = source.tokenizer.encode("<?>")
        self.fill = source.tokenizer.encode("<=>")
        added = len(self.hole) + len(self.fill) + 1  # Each row leaves room for the two markers and the end token.
        if source.row_length <= added:
            raise ConfigError(f"The markers take {added} tokens of each row. Raise MAX_SEQ_LEN above that.")
        super().__init__(source._replace(row_length=source.row_length - added))

    def row(self, index: int, seed: Sequence[int] = ()) -> Row:
        row = super().row(index, seed)
        random = np.random.default_rng([index, *seed])  # With no other state, a resumed run gets the same rows.
        if random.random() >= self.rate:
            return row
        start = np.flatnonzero(row.is_first)[-1]  # The row's last document starts here.
        text = row.labels[start:]
        text = text[text != self.end_id]
        cuts = np.sort(random.integers(len(text) + 1, size=2))
        prefix, middle, suffix = np.split(text, cuts)
        labels = np.concatenate([row.labels[:start], prefix, self.hole, suffix, self.fill, middle, [self.end_id]])
        ids = np.concatenate([row.ids[: start + 1], labels[start:-1]])
        is_first = np.pad(row.is_first, (0, len(labels) - len(row.labels)))
        return Row(ids, labels, is_scored=np.ones(len(labels), bool), is_first=is_first)


class FillingLm(experiments.TinyLm):
    FILL_RATE = 0.5

    def datasets(self) -> list[Config]:
        train, *evaluation = super().datasets()  # Evaluation keeps plain rows, so its loss compares with TinyLm's.
        train.row_format = Config(FillInTheMiddle, rate=self.FILL_RATE)
        return [train, *evaluation]

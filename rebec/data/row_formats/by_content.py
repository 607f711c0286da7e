"""The default row format."""

from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.row_formats.examples import PackedExamples
from rebec.data.row_formats.text import Windows


class TextOrExamples(RowFormat):
    """Serves each source as running text or as examples, whichever it holds, so a mixture may have both."""

    def rows(self, source: Source) -> Rows:
        return PackedExamples(source) if source.corpus.holds_examples else Windows(source)

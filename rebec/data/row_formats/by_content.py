"""The default row format."""

from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.row_formats.examples import PackedExamples
from rebec.data.row_formats.text import Windows


class TextOrExamples(RowFormat):
    """The content of each source decides, so a mixture may hold both text and examples."""

    def rows(self, source: Source) -> Rows:
        return PackedExamples(source) if source.corpus.holds_examples else Windows(source)

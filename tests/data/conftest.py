import pytest

from rebec.data import documents


@pytest.fixture
def tokenised(monkeypatch):
    """The pieces that are tokenised."""
    seen, encode_all = [], documents.DocumentReader.encode_all
    monkeypatch.setattr(
        documents.DocumentReader, "encode_all", lambda self, pieces: seen.extend(pieces) or encode_all(self, pieces)
    )
    return seen

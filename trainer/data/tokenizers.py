"""From text to token ids."""

import numpy as np

from rebec.layers.errors import ConfigError


class ByteTokenizer:
    """One id for each byte of UTF-8. Id 0 is never text, which leaves it for padding and for BERT's mask."""

    name = "bytes"
    end_id = 1
    vocab_size = 258

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16) + 2


def load(name: str) -> ByteTokenizer:
    if name != ByteTokenizer.name:
        raise ConfigError(
            f"TOKENIZER={name!r} is not supported. Use 'bytes', or feed your own ids through a BaseInput."
        )
    return ByteTokenizer()

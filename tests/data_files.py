"""Helpers for the tests of data: files to read, and inputs that read them."""

import io
import json
import os
from pathlib import Path

import numpy as np
import sentencepiece

from rebec.trainer import TextInput

END = 1
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def flip_a_bit(file):
    """The file keeps its size and its time."""
    before, content = os.stat(file), bytearray(Path(file).read_bytes())
    content[20] ^= 1
    os.utime(write(file, bytes(content)), ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(file):
    os.truncate(file, 30)


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def text_input(paths, **fields):
    return TextInput(**{"paths": paths, "batch_size": 2, "seq_len": 8, "cache_dir": "cache"} | fields)


def tokens_of(paths, **fields):
    (corpus,) = text_input(paths, **fields).dataset.corpora
    return corpus.read(0, corpus.size).tokens.tolist()


def ids(*documents):
    """Of documents, in bytes."""
    return [token for text in documents for token in (*(byte + 2 for byte in text.encode()), END)]


def segments(batches):
    """For each segment: its ids, labels and weights."""
    return [
        tuple(batch[name][row][batch.segment_ids[row] == segment].tolist() for name in ("ids", "labels", "weights"))
        for batch in batches
        for row in range(len(batch.ids))
        for segment in np.setdiff1d(batch.segment_ids[row], 0)
    ]


def word_tokenizer(path, words, special=("<|endoftext|>",), **sections):
    """A tokenizer.json in which the special tokens come first, then `[UNK]`, then the words."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocab = {word: index for index, word in enumerate([*special, "[UNK]", *words])}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(special)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]"},
    }
    return write(path, json.dumps(description | sections))


def sentencepiece_model(path, text, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 40, "model_type": "bpe", "num_threads": 1, "minloglevel": 2} | options,
    )
    return write(path, model.getvalue())

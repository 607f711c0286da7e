"""Helpers for the tests of chats: real templates, and small tokenizers for them."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
from data_files import write

_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]+\]|<\w+_of_\w+>")


def shipped_templates():
    """The chat templates in the installed `trl`, by name."""
    package = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    files = sorted(Path(package.origin).parent.glob("chat_templates/*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def stand_in(folder, template, special=None, merges=(), starts_texts=False, **settings):
    """Writes a tokenizer of bytes with some `merges`. By default, each marker in the template is a special token."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges)))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"} | settings
    start = settings["bos_token"]
    special = _SPECIAL.findall(template) if special is None else special
    model.add_special_tokens(sorted({start, settings["eos_token"], *special}))
    if starts_texts:
        model.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{start} $A", special_tokens=[(start, model.token_to_id(start))]
        )
    write(f"{folder}/tokenizer.json", model.to_str())
    write(f"{folder}/tokenizer_config.json", json.dumps(settings))
    write(f"{folder}/chat_template.jinja", template)
    return str(folder)

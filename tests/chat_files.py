"""Helpers for the tests of chats: real templates, and small tokenizers for them."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from data_files import word_tokenizer, write

_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]+\]|<\w+_of_\w+>")


def shipped_templates():
    """The chat templates in the installed `trl`, by name."""
    package = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    files = sorted(Path(package.origin).parent.glob("chat_templates/*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def stand_in(folder, template, special=None, merges=(), starts_texts=False, **settings):
    """Writes a tokenizer of bytes with some `merges`. By default, each marker in the template is a special token."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"} | settings
    start = settings["bos_token"]
    special = sorted({start, settings["eos_token"], *(_SPECIAL.findall(template) if special is None else special)})
    # A byte-level vocabulary spells a visible byte as itself, and the 68 others from U+0100 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    vocab = {piece: index for index, piece in enumerate([*special, *alphabet, *map("".join, merges)])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    sections = {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}
    if starts_texts:
        single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        sections["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {start: {"id": start, "ids": [vocab[start]], "tokens": [start]}},
        }
    word_tokenizer(f"{folder}/tokenizer.json", [], special, pre_tokenizer=byte_level, decoder=byte_level, **sections)
    write(f"{folder}/tokenizer_config.json", json.dumps(settings))
    write(f"{folder}/chat_template.jinja", template)
    return str(folder)

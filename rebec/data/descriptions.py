"""Turns a tokenizer's files into one tokenizer.json that gives, with no settings, the ids that Transformers gives."""

import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from rebec.core.errors import ConfigError
from rebec.data import added_tokens, framing, sentencepieces, tokenizer_classes, tokenizer_files
from rebec.data.added_tokens import Description, Token
from rebec.data.tokenizer_classes import CLASSES, PLAIN
from rebec.data.tokenizer_files import Saved

# The class for each of the older kinds of file, if nothing names one.
_USUAL_CLASS = {tokenizer_files.WORDS: "BertTokenizer", tokenizer_files.BPE_VOCABULARY: "GPT2Tokenizer"}
# An option that has one of these values is as good as absent.
_DEFAULTS = {"use_regex": True, "split": True, "prepend_scheme": "always"}
_DEFAULTS |= dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)


class Described(NamedTuple):
    """A tokenizer as Transformers builds it."""

    description: Description
    class_name: str
    tokens: Mapping[str, str]  # The special token for each role, with the class's defaults.
    file: Description  # What the vocabulary's own file says.


def class_of(saved: Saved, file: Description | None = None) -> str | None:
    """Returns the class that Transformers would use, or None if nothing names one. An unknown class is refused."""
    if saved.kind == tokenizer_files.JSON and not saved.follows_class:
        return PLAIN
    steps = json.dumps([(file or {}).get(name) for name in ("pre_tokenizer", "decoder")])
    name = tokenizer_classes.chosen(saved.config, saved.settings(tokenizer_files.MODEL_CONFIG), '"ByteLevel"' in steps)
    if name in (None, PLAIN, *CLASSES):
        return name or _USUAL_CLASS.get(saved.kind)
    if saved.is_named and saved.kind not in _USUAL_CLASS:
        return PLAIN
    raise ConfigError(
        f"Rebec cannot promise the ids of Transformers' {name:.60}. Load it with AutoTokenizer, save it again, and "
        "name the tokenizer.json itself, which is then taken as it is"
    )


def describe(saved: Saved) -> Described:
    """Returns the tokenizer that Transformers builds from these files."""
    model = sentencepieces.Model(saved.content) if saved.kind == tokenizer_files.SENTENCEPIECE else None
    file = {} if model else _read(saved)
    name = class_of(saved, file) or PLAIN
    roles = _roles(saved, name, file, model)
    texts = {role: entry["content"] for role, entry in roles.items()}

    symbols = None
    if model:
        file, symbols = _from_sentencepiece(saved, name, model, texts)
    listed = added_tokens.listed(saved, file.get("added_tokens", ()), roles, symbols)
    if name != PLAIN:
        base = CLASSES[name].build(tokenizer_classes.Source(file, saved.config, texts))
    elif saved.kind in _USUAL_CLASS:
        raise ValueError(f"{saved.kind} does not say how to split words, and neither does its tokenizer_class")
    else:
        base = _without_dropout(file)
        if model and model.adds_a_space:  # The space would otherwise become a part of each token.
            listed = [entry | {"normalized": False} for entry in listed]
    # A file may have been saved with padding or truncation on, which would apply to every document.
    description = added_tokens.add({"version": "1.0", **base, "padding": None, "truncation": None}, listed)

    ids = {entry["content"]: entry["id"] for entry in description["added_tokens"]}
    frame = _frame(saved, name, {role: ids[text] for role, text in texts.items() if text})
    if frame is None:
        return Described(description | {"post_processor": file.get("post_processor")}, name, texts, file)
    processor = frame.as_processor({index: text for text, index in ids.items()})
    return Described(description | {"post_processor": processor}, name, texts, file)


def effect(description: Description) -> list[object]:
    """Returns all that decides a description's ids besides its pieces, in a form that ignores how it was written."""
    options = {key: value for key, value in description["model"].items() if key not in ("type", "vocab", "merges")}
    steps = [_essence(part) for part in (options, description.get("normalizer"), description.get("pre_tokenizer"))]
    return [*steps, description["added_tokens"], framing.of_processor(description.get("post_processor"))]


def _essence(step: Any) -> object:
    if isinstance(step, list):
        return [_essence(item) for item in step]
    if not isinstance(step, dict):
        return step
    idle = {"trim_offsets", "str_rep"}
    if step.get("type") == "Metaspace" and step.get("add_prefix_space"):
        idle.add("add_prefix_space")
    kept = {key: value for key, value in step.items() if key not in idle and value not in (None, "")}
    return {key: _essence(value) for key, value in kept.items() if value != _DEFAULTS.get(key)}


def _read(saved: Saved) -> Description:
    """Returns a tokenizer.json, or the part of one that a vocab.txt, or a vocab.json with its merges, stands for."""
    if saved.kind == tokenizer_files.WORDS:
        words = _lines(saved.content.decode())
        return {"model": {"vocab": {word.rstrip(): index for index, word in enumerate(words)}}}
    content = json.loads(saved.content)
    if saved.kind == tokenizer_files.JSON:
        if not isinstance(content, dict) or "vocab" not in content.get("model", {}):
            raise ValueError("it has no model with a vocabulary")
        return content
    lines = [line.strip(" ") for line in _lines(saved.text(tokenizer_files.MERGES))]
    if not any(lines):
        raise ValueError(f"it needs its {tokenizer_files.MERGES}")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {"model": {"vocab": content, "merges": merges}}


def _lines(text: str) -> list[str]:
    """Returns the lines of a text. `str.splitlines` would also split at characters that a token may hold."""
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def _roles(saved: Saved, name: str, file: Description, model: sentencepieces.Model | None) -> dict[str, Token]:
    """Returns the special token for each role. The settings win over the class, and the class over the file."""
    defaults = dict(model.roles) if model and name == PLAIN else {}
    if file.get("padding"):
        defaults["pad_token"] = file["padding"]["pad_token"]
    if name != PLAIN:
        defaults |= CLASSES[name].tokens
    roles = {role: added_tokens.token(text, is_special=True) for role, text in defaults.items()}
    return {role: entry for role, entry in (roles | added_tokens.named(saved)).items() if entry}


def _from_sentencepiece(
    saved: Saved, name: str, model: sentencepieces.Model, tokens: Mapping[str, str]
) -> tuple[Description, list[Token]]:
    """Returns as much of a tokenizer.json as the class takes from a SentencePiece model, and the tokens to add."""
    if name == PLAIN:
        renamed = {
            int(index): entry["content"] for index, entry in saved.config.get("added_tokens_decoder", {}).items()
        }
        return model.description(saved.config.get("legacy", True), renamed), model.control_tokens
    symbols = model.control_tokens
    if name == "XLMRobertaTokenizer":  # It has four special tokens where the model has three, which shifts every id.
        first = [(tokens[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk")]
        scores = [*first, *model.scores[3:], (tokens["mask_token"], 0.0)]
    elif name == "T5Tokenizer":
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(saved.config.get("extra_ids", 100)))]
        scores = [*model.scores, *((text, 0.0) for text in sentinels)]
        symbols += [added_tokens.token(text, is_special=True) for text in sentinels]
    else:
        ids = {text: index for index, (text, _) in enumerate(model.scores)}
        merges = [pair for text in ids for pair in sentencepieces.halves(text, ids)]
        symbols += [added_tokens.token({"content": text, "normalized": False}) for text in model.user_defined]
        return {"model": {"vocab": ids, "merges": merges}}, symbols
    return {"model": {"vocab": scores}, "normalizer": model.character_map}, symbols


def _without_dropout(file: Description) -> Description:
    """Returns the description without BPE's dropout, which would give a text other ids each time."""
    return file | {"model": file["model"] | {"dropout": None}} if file["model"].get("dropout") else file


def _frame(saved: Saved, name: str, ids: Mapping[str, int]) -> framing.Frame | None:
    """Returns the frame that the class or the settings give, or None if that of the tokenizer.json holds."""
    if name != PLAIN and (make := CLASSES[name].frame):
        return make(*(ids[role] for role in CLASSES[name].frame_roles))
    if saved.kind != tokenizer_files.JSON:  # Beside a tokenizer.json, Transformers ignores these two settings.
        start, end = (ids.get(role) if saved.config.get(f"add_{role}") else None for role in ("bos_token", "eos_token"))
        return framing.each_text(start, end)
    return framing.Frame() if name == "GPTNeoXTokenizer" else None

"""The tokens that a tokenizer matches whole before it splits a text, and the settings that may list them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rebec.data.tokenizer_files import Saved

Description = dict[str, Any]  # The content of a tokenizer.json.
Token = dict[str, Any]  # An entry of its `added_tokens`, with the text in `content`.

# A token that the vocabulary lacks gets the next id, so the order of the roles decides the ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def token(value: str | Mapping[str, Any], is_special: bool = False) -> Token:
    """Returns the entry for a token that settings give as text, or as an object with some of its flags."""
    given = {"content": value} if isinstance(value, str) else value
    is_special = is_special or bool(given.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
    return {
        "content": given["content"],
        **{name: given.get(name, flags[name]) for name in flags},
        "special": is_special,
    }


def pieces_of(description: Description) -> Mapping[str, int]:
    """Returns the id of each token of the model itself, which excludes those that are only added."""
    vocab = description["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def add(description: Description, tokens: Iterable[Token]) -> Description:
    """Returns the description with more added tokens. A known token keeps its id, and a new one takes the next."""
    pieces = pieces_of(description)
    next_id = len(description["model"]["vocab"])
    added: dict[str, Token] = {}
    for entry in (*description.get("added_tokens", ()), *tokens):
        content = entry["content"]
        index = added[content]["id"] if content in added else pieces.get(content, next_id)
        if content:
            added[content] = {"id": index, **token(entry)}
            next_id = max(next_id, index + 1)
    return description | {"added_tokens": sorted(added.values(), key=lambda entry: entry["id"])}


def named(saved: Saved) -> dict[str, Token | None]:
    """Returns the token that the settings give each role, such as `pad_token`, or None if they give it as null."""
    settings = saved.config | _special_tokens_map(saved)
    roles = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        roles |= settings["extra_special_tokens"]
    tokens = {role: token(value, is_special=True) for role, value in roles.items() if isinstance(value, str | dict)}
    return {role: None for role in _ROLES if role in roles} | tokens


def listed(
    saved: Saved, in_file: Sequence[Token], roles: Mapping[str, Token], symbols: list[Token] | None
) -> list[Token]:
    """Returns the tokens that Transformers adds to a vocabulary, in its order.

    `in_file` are the added tokens of the tokenizer.json, and `symbols` those of a SentencePiece model, if there is one.
    """
    in_config, in_map = saved.config, _special_tokens_map(saved)
    unnamed = _unnamed_special_tokens(in_config, in_map)
    by_role = [roles[role] for role in dict.fromkeys([*_ROLES, *roles]) if role in roles]
    names = {entry["content"] for entry in by_role}

    if "added_tokens_decoder" in in_config:
        by_id = {int(index): token(entry) for index, entry in in_config["added_tokens_decoder"].items()}
    else:
        special = names | {entry["content"] for entry in unnamed or ()}
        by_id = {index: token(text, text in special) for text, index in saved.settings("added_tokens.json").items()}
        by_id |= {entry["id"]: token(entry) for entry in in_file}
    tokens = {entry["content"]: token(entry, entry["content"] in names) for _, entry in sorted(by_id.items())}

    if unnamed is None:
        unnamed = symbols or [token(value, is_special=True) for value in in_map.get("additional_special_tokens") or ()]
    for entry in (*by_role, *unnamed):
        tokens.setdefault(entry["content"], entry)
    return list(tokens.values())


def _special_tokens_map(saved: Saved) -> dict[str, Any]:
    """Returns special_tokens_map.json, which counts only in a folder that is older than `added_tokens_decoder`."""
    return {} if "added_tokens_decoder" in saved.config else saved.settings("special_tokens_map.json")


def _unnamed_special_tokens(in_config: Mapping[str, Any], in_map: Mapping[str, Any]) -> list[Token] | None:
    """Returns the special tokens without a role, or None if the settings have no list of them, even an empty one."""
    first = in_config.get("extra_special_tokens") or in_config.get("additional_special_tokens")
    lists = [values for values in (first, in_map.get("extra_special_tokens")) if isinstance(values, list)]
    return [token(value, is_special=True) for values in lists for value in values] if lists else None

"""Recognises credentials, and keeps them out of what Rebec stores and prints. Nothing here imports JAX.

A credential is recognised by its form, or by the name of the knob, field, key or environment variable that holds it.
"""

import ast
import contextlib
import functools
import hashlib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

# A short or word-like credential could be part of any path or sentence, so it is hidden only under its own name.
_SHORT_OR_A_WORD = re.compile(r".{0,7}|[A-Z]?[a-z]{7,14}")
_CERTAIN_NAME = re.compile(
    r"""(^|_)((pg)?password|passwd|passphrase|secret|credentials?|authorization|webhook(_url)?
        |(api|access|secret|private|license|account|wandb)_?key
        |(hf|hub|auth|access|api|bot|bearer|refresh|session|github|slack)_?token
        |(db|database|mysql|pg|postgres|mongo|redis|smtp|e?mail|s?ftp|ssh|proxy|admin|user|auth|login)_?(pass|pwd?))$""",
    re.VERBOSE,
)
_PASS_OF_A_MODEL = re.compile(r"(^|_)(forward|backward|fwd|bwd|compiler|xla)_pass$")
_WORDS = re.compile(r"([A-Za-z]*+\d*+([_., -]|$))+")  # Plain words, such as "two_stage" and "bfloat16".
_LOCATION = re.compile(r"[~.]{0,2}/|gs://|hf:")
_FILE_NAME = re.compile(r"\.(jsonl?|pem|txt|key|ya?ml|toml|csv|parquet|npy|safetensors|gz|zst|zip|tar)$")
# In each form, the group is what stands before the credential.
_FORMS = re.compile(
    r"""(://[^\s/:@\[]*:)(?!\d+/)[^\s'"]+(?=@)  # A URL's password. Digits and a slash are a port and a path.
    |(https?://)[\w.~%-]+(?=@)  # A token in place of a user's name.
    |([?&](?i:[\w-]*(?:token|key|secret|password|signature|sig|credential))=)[^\s&'"{}<%][^\s&'"]*
    |(;\ ?(?i:password|pwd|accountkey|sharedaccesskey)\ ?=\ ?)(?:\{[^}]*}|'[^']+'|[^;'"\n]+)  # A connection string.
    |(\b(?i:password)=)(?!None\b)[^\s;,)'"]+
    |(hooks\.slack\.com/|/api/webhooks/|Bearer\ (?=\S*\d))[\w./+=-]{8,}
    |(/bot\d{5,}:)[\w-]+
    |(?<![\w+/-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}
        |sk-(?=[\w-]*\d)[\w-]{32,}|xox[abeprs]-[\w-]{10,}|AKIA[A-Z0-9]{16}\b|AIza[\w-]{35}\b)
    |-----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----[^-]+(?:-----END\ [A-Z\ ]*-----)?""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"\$?\{[A-Za-z_.]*\d?}|%(\(\w+\))?s|\$[A-Z_]+|<[\w-]+>")
_WEB_ADDRESS = re.compile(r"""(?P<host>https?://[^\s/?'"]+[/?])(?P<path>[^\s'"<]+)""")

_learned: set[str] = set()


def is_credential(name: str, value: object) -> bool:
    """Returns whether the value called `name` is a credential. In ML, most "tokens", "keys" and "passes" are not."""
    return isinstance(value, str) and _is_credential(name, value)


@functools.lru_cache(maxsize=4096)  # The configs of many experiments hold mostly the same paths and values.
def _is_credential(name: str, value: str) -> bool:
    if not value or value == HIDDEN or _FILE_NAME.search(value):
        return False
    name = _in_snake_case(name)
    if _CERTAIN_NAME.search(name):
        return True
    if _LOCATION.match(value) or _PASS_OF_A_MODEL.search(name):
        return False
    if name == "token":
        return bool(re.fullmatch(r"[A-Za-z0-9][\w.+/=:-]{7,}", value))
    looks_random = bool(re.search(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16,}", value))
    match name.rpartition("_")[2]:
        case "pwd":
            return name != "pwd" or looks_random or not _WORDS.fullmatch(value)
        case "pass" | "pw":
            return looks_random or not _WORDS.fullmatch(value)
        case "auth":
            return looks_random or ":" in value
        case "token" | "key" | "cookie":
            return looks_random
    return bool(re.search(r"(^|_)(hook(_url)?|dsn)$", name)) and "://" in value


def _in_snake_case(name: str) -> str:
    """Returns the name in snake case and without a trailing number, so that HOOK2 becomes hook."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("0123456789_")


def is_login(name: str) -> bool:
    """Returns whether a pair of strings under this name is a user and a password, like the `auth` of HTTP clients."""
    return _in_snake_case(name).endswith(("auth", "login"))


def _names_of_items(name: str, count: int) -> list[str]:
    return ["user", "password"] if count == 2 and is_login(name) else [name] * count


@functools.lru_cache(maxsize=4096)
def spans_of_known_forms(text: str) -> tuple[tuple[int, int], ...]:
    """Returns the start and the end of each credential in the text that is known by its form."""
    spans = []
    for match in _FORMS.finditer(text):
        start = match.end(match.lastindex) if match.lastindex else match.start()
        if not _PLACEHOLDER.fullmatch(text[start : match.end()]):
            spans.append((start, match.end()))
    return tuple(spans)


def learn(values: Mapping[str, object]) -> None:
    """Remembers the credentials among these named values, so that they are also hidden wherever else they appear."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            learn({key: item for key, item in value.items() if isinstance(key, str)})
        elif isinstance(value, list | tuple):
            for item_name, item in zip(_names_of_items(name, len(value)), value, strict=True):
                learn({item_name: item})
        elif isinstance(value, str) and is_credential(name, value):
            _learned.add(value)


def hide(text: str) -> str:
    """Returns the text with `<hidden>` in place of each credential."""
    return hide_within(text)


def hide_within(value: Any, name: str = "") -> Any:
    """Returns a copy of the JSON value called `name`, with its credentials hidden. Its keys count as names too."""
    known = _learned | {text for variable, text in os.environ.items() if is_credential(variable, text)}
    secrets = sorted((text for text in known if not _SHORT_OR_A_WORD.fullmatch(text)), key=len, reverse=True)
    # A URL in the environment may be a webhook. It may also name data, so a checksum of its path lets a change show.
    addresses = tuple(text for text in os.environ.values() if _WEB_ADDRESS.fullmatch(text))

    def without_private_path(address: re.Match[str]) -> str:
        is_private = address[0].startswith(addresses) and not _FILE_NAME.search(address[0])
        return _without_path(address) if is_private else address[0]

    def hidden(value: object, name: str) -> object:
        if isinstance(value, Mapping):
            return {hidden(key, ""): hidden(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(hidden, value, _names_of_items(name, len(value))))
        if not isinstance(value, str):
            return value
        if is_credential(name, value):
            return HIDDEN
        for secret in secrets:
            value = value.replace(secret, HIDDEN)
        for start, end in reversed(spans_of_known_forms(value)):
            value = value[:start] + HIDDEN + value[end:]
        return _WEB_ADDRESS.sub(without_private_path, value)

    return hidden(value, name)


def _without_path(address: re.Match[str]) -> str:
    digest = hashlib.sha256(address["path"].encode(errors="backslashreplace")).hexdigest()
    return f"{address['host']}<text {digest[:8]}>"


def may_be_equal(first: object, second: object) -> bool:
    """Returns whether two JSON values could be equal, given that credentials in either may have been hidden."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(may_be_equal(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(may_be_equal, first, second))
    if not isinstance(first, str) or not isinstance(second, str):
        return bool(first == second)
    if _WEB_ADDRESS.sub(_without_path, first) == _WEB_ADDRESS.sub(_without_path, second):
        return True
    return _could_stand_for(first, second) or _could_stand_for(second, first)


def _could_stand_for(hidden: str, text: str) -> bool:
    pattern = ".*".join(map(re.escape, hidden.split(HIDDEN)))
    return re.fullmatch(pattern, text, re.DOTALL) is not None


def is_in_flag(name: str, text: str) -> bool:
    """Returns whether `text`, the value of the flag for the setting `name`, is a credential or contains one."""
    if text.lower() in ("none", "true", "false"):
        return False
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # It may not parse.
        items = ast.literal_eval(text) if text.startswith(("(", "[")) else None
        if isinstance(items, list | tuple) and any(map(is_credential, _names_of_items(name, len(items)), items)):
            return True
    if hide(text) != text or is_credential(name, text.strip("'\"")):
        return True
    dict_items = re.findall(r"""["']([\w-]+)["']\s*:\s*["']([^"']*)""", text)
    return any(is_credential(key, value) for key, value in dict_items)


def without_credentials(flags: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in flags.items() if not is_in_flag(name, text)}


def hide_in_record(record: logging.LogRecord) -> bool:
    """Hides the credentials in a log record. This is a logging filter that lets every record through."""
    record.msg, record.args = hide(record.getMessage()), None
    return True

"""Recognises credentials, and keeps them out of what Rebec stores and prints. Nothing here imports JAX.

A credential is known by the name that it has, as a knob, a field, a key or an environment variable, or by its form.
"""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

# Such a credential could be part of any path or sentence, so it is hidden only under its own name.
_SHORT_OR_A_WORD = re.compile(r".{0,7}|[A-Z]?[a-z]{7,14}")
_CERTAIN_NAME = re.compile(
    r"""(^|_)(password|passwd|passphrase|secret|credentials?|authorization|webhook(_url)?
        |(api|access|secret|private|license|account|wandb)_?key
        |(hf|hub|auth|access|api|bot|bearer|refresh|session|github|slack)_?token)$""",
    re.VERBOSE,
)
_FILE_NAME = re.compile(r"\.(jsonl?|pem|txt|key|ya?ml|toml|csv|parquet)$")
_FORMS = re.compile(
    r"""(?P<kept>://[^\s/:@]*:)[^\s/'"]+(?=@)  # A URL's password.
    |(?P<scheme>https?://)[\w.~%-]+(?=@)  # A token in place of a user's name.
    |(?P<query>[?&](?i:[\w-]*(?:token|key|secret|password|signature|sig|credential))=)[^\s&'"{}<%][^\s&'"]*
    |(?P<hook>hooks\.slack\.com/|/api/webhooks/|Bearer\ (?=\S*\d))[\w./+=-]{8,}
    |(?<![\w+/-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}
        |sk-(?=[\w-]*\d)[\w-]{32,}|xox[abeprs]-[\w-]{10,}|AKIA[A-Z0-9]{16}\b|AIza[\w-]{35}\b)
    |-----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----[^-]+""",
    re.VERBOSE,
)

_learned: set[str] = set()


def is_credential(name: str, value: Any) -> bool:
    """Whether a value is one, going by its name. In this field, most tokens and keys are not."""
    if not isinstance(value, str) or not value or value == HIDDEN or _FILE_NAME.search(value):
        return False
    name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _CERTAIN_NAME.search(name):
        return True
    if name == "token":
        return bool(re.fullmatch(r"[A-Za-z0-9][\w.+/=:-]{7,}", value))
    if re.search(r"(^|_)(token|key|auth|cookie|pass)$", name):  # Only if it looks random.
        return bool(re.search(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16,}", value))
    return bool(re.search(r"(^|_)(hook(_url)?|dsn)$", name)) and "://" in value


def has_known_form(text: str) -> bool:
    return _FORMS.search(text) is not None


def learn(values: Mapping[str, Any]) -> None:
    """Notes the credentials among these named values, so that they are also hidden wherever else they turn up."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            learn({key: item for key, item in value.items() if isinstance(key, str)})
        elif is_credential(name, value):
            _learned.add(value)


def hide(text: str) -> str:
    """The text, with a mark in place of each credential."""
    return hide_within(text)


def hide_within(value: Any, name: str = "") -> Any:
    """The same for a JSON value, whose keys count as names."""
    known = _learned | {text for variable, text in os.environ.items() if is_credential(variable, text)}
    secrets = sorted((text for text in known if not _SHORT_OR_A_WORD.fullmatch(text)), key=len, reverse=True)

    def hidden(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {hidden(key, ""): hidden(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hidden(item, name) for item in value]
        if not isinstance(value, str):
            return value
        if is_credential(name, value):
            return HIDDEN
        for secret in secrets:
            value = value.replace(secret, HIDDEN)
        return _FORMS.sub(lambda match: "".join(filter(None, match.groups())) + HIDDEN, value)

    return hidden(value, name)


def is_in_flag(name: str, text: str) -> bool:
    """Whether the text of a setting, as a flag gives it, is a credential or holds one."""
    if text.lower() in ("none", "true", "false"):
        return False
    entries = re.findall(r"""["']([\w-]+)["']\s*:\s*["']([^"']*)""", text)  # Those of a dict.
    return hide(text) != text or any(is_credential(*pair) for pair in [(name, text.strip("'\"")), *entries])


def without_credentials(flags: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in flags.items() if not is_in_flag(name, text)}


def hide_in_record(record: logging.LogRecord) -> bool:
    """A filter for a handler of the log."""
    record.msg, record.args = hide(record.getMessage()), None
    return True

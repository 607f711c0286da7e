"""Turns the messages of OpenAI, ShareGPT and other trainers into the one form that chat templates read."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from rebec.core.errors import ConfigError
from rebec.data.records import Record, checked_text, json_files

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 1000

_ROLE_OF = {
    "human": "user",
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
# The fields with which trainers say whether a turn is learned, and the value that says that it is.
_TURN_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable", "learn"), True),
    "masked": False,
}
_FALSE = ("false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "ложь")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IDLE_PART_FIELDS = {"type", "text", "annotations", "cache_control", "logprobs"}


class MissingAnswerError(ConfigError):
    """A turn of the assistant holds nothing but null."""


def normalised(messages: object, record: Record, field: str) -> list[Message]:
    """Returns the checked messages in a record's `field`. Each has one of the `ROLES`, and text as its content.

    A turn that is not to be learned has the weight 0. Fields that are not known here stay as they are, and so do
    the arguments of tool calls, since only the chat template shows what it reads and in which form.
    """
    messages = structured(messages, record, repr(field))
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ConfigError(f"{record.where}: {field!r} must be a list of objects, each with a role and a content.")
    return [
        _message(message, record, f"message {number}") for number, message in enumerate(limited(messages, record), 1)
    ]


def limited(messages: list[Any], record: Record) -> list[Any]:
    if len(messages) > MAX_MESSAGES:
        raise ConfigError(f"{record.where} is over the limit of {MAX_MESSAGES:,} messages. Split the conversation.")
    return messages


def structured(value: object, record: Record, what: str) -> Any:
    """Returns a value that should be a list or an object. Tables hold those as JSON text, and none as an empty cell."""
    if not isinstance(value, str):
        return value
    try:
        return json_files.parse(value, record) if value.strip() else None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError(
            f"{record.where}: {what} must be a list or an object, or the JSON text of one, not {value!r:.60}. If a "
            "program wrote this table, have it write JSON Lines or Parquet instead."
        ) from None


def is_false(value: object) -> bool:
    """Returns whether a value is false, also as a person types it or as a spreadsheet saves it in its own language."""
    return isinstance(value, bool | str) and unicodedata.normalize("NFKC", str(value)).strip(" .").lower() in _FALSE


def as_number(value: object) -> float | None:
    """Returns the number that a flag or a weight stands for, also as a table spells it, or None if it is neither."""
    if isinstance(value, str):
        if is_false(value):
            return 0
        word = value.strip().lower()
        try:
            return float({"true": "1", "yes": "1", "no": "0"}.get(word, word.replace(",", ".")))
        except ValueError:
            return None
    return value if isinstance(value, int | float) else None


def as_tool(function: object) -> object:
    """Returns a function, or a call of one, in the wrapper that OpenAI's `tools` and `tool_calls` have."""
    is_bare = isinstance(function, dict) and "name" in function
    return {"type": "function", "function": function} if is_bare else function


def _message(given: Mapping[str, Any], record: Record, what: str) -> Message:
    if len(given) == 2 and given.get("role") in ROLES and isinstance(given.get("content"), str):
        return {**given, "content": checked_text(given["content"], record, f"the content of {what}")}  # Most are so.
    message = {name: value for name, value in given.items() if value is not None}
    for name, usual in _SHAREGPT_FIELDS.items():
        if name in message and usual not in message:
            message[usual] = message.pop(name)
    speaker = checked_text(message.get("role"), record, f"the role of {what}").strip().lower()
    role = _ROLE_OF.get(speaker, speaker)
    if role not in ROLES:  # An answer under another name would silently go unlearned.
        raise ConfigError(f"{record.where}: {what} has the role {message['role']!r:.40}. Use {', '.join(ROLES)}.")
    message["role"] = role
    if message == {"role": "assistant"} and not given.keys().isdisjoint(("content", "value")):
        raise MissingAnswerError(f"{record.where}: the content of {what} must be text, not null.")
    if speaker in ("function_call", "tool_call"):
        message["function_call"] = message.pop("content", "")
    if "function_call" in message or "tool_calls" in message:
        _gather_calls(message, record, what)
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    message["content"] = _content(message, record, what)
    if not message.keys().isdisjoint(_TURN_FLAGS):
        _gather_flags(message, record, what)
    return message


def _gather_calls(message: Message, record: Record, what: str) -> None:
    """Moves the calls of a message into its `tool_calls`, in place."""
    if "tool_calls" in message:
        message["tool_calls"] = structured(message["tool_calls"], record, f"the tool_calls of {what}") or []
    if call := structured(message.pop("function_call", None), record, f"the function call of {what}"):
        calls = call if isinstance(call, list) else [call]
        message["tool_calls"] = [*message.get("tool_calls", []), *map(as_tool, calls)]
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise ConfigError(f"{record.where}: the tool calls of {what} must be a list of objects, not {calls!r:.60}.")
    if calls:
        message.setdefault("content", "")


def _content(message: Message, record: Record, what: str) -> str:
    """Returns the text of a message, which may be given in parts. A tool's result may be any JSON value."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    has_parts = all(isinstance(part, dict) and "type" in part for part in parts)
    if message["role"] == "tool" and not isinstance(content, str | None) and not (has_parts and parts is content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = "".join(_text_of_part(part, record, what) for part in content)
    return checked_text(content, record, f"the content of {what}")


def _text_of_part(part: object, record: Record, what: str) -> str:
    if isinstance(part, dict):
        if part.get("type", "text") not in _TEXT_PARTS:
            raise ConfigError(
                f"{record.where}: {what} has a part of the type {part['type']!r:.40}, and Rebec reads only parts of "
                "text. Write it as text, reasoning_content or tool_calls, or leave the record out."
            )
        if others := [name for name, value in part.items() if value is not None and name not in _IDLE_PART_FIELDS]:
            raise ConfigError(
                f"{record.where}: a part of {what} has the field {others[0]!r:.40}, which Rebec cannot honour. A turn "
                "is learned whole or not at all. Remove the field."
            )
        part = part.get("text")
    return checked_text(part, record, f"a part of {what}")


def _gather_flags(message: Message, record: Record, what: str) -> None:
    """Replaces the flags that say whether a turn is learned by its `weight`, in place."""
    flags = {name: message.pop(name) for name in _TURN_FLAGS if name in message}
    verdicts = set()
    for name, value in flags.items():
        if as_number(value) not in (0, 1):
            raise ConfigError(f"{record.where}: {what} has the {name} {value!r:.40}. Use 0 or 1.")
        verdicts.add(as_number(value) == _TURN_FLAGS[name])
    if len(verdicts) > 1:
        raise ConfigError(f"{record.where}: the fields {' and '.join(flags)} of {what} disagree. Keep one of them.")
    is_learned = verdicts.pop()
    # A weight of 1 is the default, which some programs write on every turn.
    if is_learned and message["role"] != "assistant" and list(flags) != ["weight"]:
        raise ConfigError(
            f"{record.where}: {what} is marked to be learned by {list(flags)[-1]!r}, and Rebec learns only the "
            "assistant's turns. Remove that field."
        )
    if not is_learned:
        message["weight"] = 0

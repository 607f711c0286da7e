"""Turns a record of any shape into a conversation or a prompt."""

import contextlib
import json
from typing import Any, NamedTuple

from rebec.core.errors import ConfigError
from rebec.data import records
from rebec.data.records import Record

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 1000
FIELDS = ("prompt", "completion", "messages", "system", "tools", "chat_template_kwargs")  # For `records.read`.


class Conversation(NamedTuple):
    """Checked messages, and what else the chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None
    template_kwargs: dict[str, Any]


def prompt_of(record: Record) -> str | Conversation:
    """Returns what a model should continue: the record's plain prompt, or its conversation, which needs no answer."""
    if record.fields.get("messages") is None:
        return records.checked_text(record.field("prompt"), record, "'prompt'")
    return conversation_of(record)


def conversation_of(record: Record) -> Conversation:
    return Conversation(_messages(record), _tools(record), record.fields.get("chat_template_kwargs") or {})


def _messages(record: Record) -> list[dict[str, Any]]:
    """Returns the checked messages of a conversation, with the record's `system` field as the first message."""
    messages = record.fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ConfigError(f"{record.where}: 'messages' must be a list of objects, each with a role and a content.")
    if len(messages) > MAX_MESSAGES:
        raise ConfigError(f"{record.where} is over the limit of {MAX_MESSAGES:,} messages. Split the conversation.")
    messages = [{name: value for name, value in message.items() if value is not None} for message in messages]
    for number, message in enumerate(messages, 1):
        if message.get("tool_calls"):
            message.setdefault("content", "")
        if message.get("weight", 1) not in (0, 1):
            raise ConfigError(f"{record.where}: message {number} has the weight {message['weight']!r:.40}. Use 0 or 1.")
        for name in ("role", "content"):
            records.checked_text(message.get(name), record, f"the {name} of message {number}")
        if message["role"] not in ROLES:  # An answer under another name would silently go unlearned.
            raise ConfigError(
                f"{record.where}: message {number} has the role {message['role']!r:.40}. Use {', '.join(ROLES)}."
            )
    system = record.fields.get("system")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": records.checked_text(system, record, "'system'")})
    return messages


def _tools(record: Record) -> list[object] | None:
    tools = record.fields.get("tools")
    if isinstance(tools, str):  # Tables often hold the tools as JSON text.
        with contextlib.suppress(ValueError):
            tools = json.loads(tools)
    if tools and not isinstance(tools, list):
        raise ConfigError(f"{record.where}: 'tools' must be a JSON list, not {tools!r:.60}. Mend it, or leave it out.")
    return tools or None

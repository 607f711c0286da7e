"""Renders a conversation so that nothing in it vanishes, or refuses it.

A plain message is whole if its text is in its own stretch. For anything else, the template is given the same
conversation again with a numbered mark around each text, and every mark must come out.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rebec.core.errors import ConfigError
from rebec.data.chat.templates import TAG, Message, Messages, RejectedError, Rendering, Template

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_PLAIN_FIELDS = {"role", "content", "weight"}
# These say where a message came from. They are neither its text nor bear on the loss.
_IDLE_FIELDS = {"name", "id", "tool_call_id", "call_id", "annotations", "timestamp"}
_KNOWN_FIELDS = {*_PLAIN_FIELDS, *_IDLE_FIELDS, *REASONING_FIELDS, "tool_calls"}
_EMPTY: tuple[object, ...] = (None, "", [], {})
# A mark is made of digits, since templates change the case of letters and escape other characters.
_MARK_START = "7304918265"
_MARK = re.compile(rf"{_MARK_START}(\d{{8}})")
_AROUND_TAGS = re.compile(f"({TAG.pattern})")

_Render = Callable[..., Rendering]


class _Part(NamedTuple):
    """A text that must reach the tokens."""

    turn: int | None  # The index of its message, if it is not part of a tool's description.
    field: str
    text: str


class _MisplacedError(RejectedError):
    """All of the conversation is in the text, but the stretches do not show where its answers are."""

    lost_parts = 0


def render_whole(
    template: Template, messages: Messages, learned: Sequence[int], add_generation_prompt: bool = False
) -> tuple[Messages, Rendering]:
    """Returns the messages in the form that the template can show in full, and their rendering.

    Each of the `learned` turns then lies within its own stretches, and no other message does.
    """
    _refuse_unknown_fields(template, messages)
    errors = []
    for form in _forms(template, messages):
        for render in (template.render, template.render_by_prefixes):
            try:
                rendering = render(form, add_generation_prompt)
                _check(template, render, messages, form, rendering, learned, add_generation_prompt)
                return form, rendering
            except RejectedError as error:
                errors.append(error)
                if not isinstance(error, _MisplacedError):
                    break
    raise min(errors, key=lambda error: error.lost_parts)


def _refuse_unknown_fields(template: Template, messages: Messages) -> None:
    for number, message in enumerate(messages, 1):
        for name in sorted(message.keys() - _KNOWN_FIELDS):
            if message[name] not in _EMPTY and not template.mentions(name):
                raise ConfigError(
                    f"Message {number} has the field {name!r:.40}, which neither Rebec nor the chat template reads. "
                    "Remove it, or set CHAT_TEMPLATE to a template that does. To leave an answer unlearned, give it "
                    "'weight': 0."
                )


def _forms(template: Template, messages: Messages) -> Iterator[Messages]:
    """Yields the conversation in each form that some templates need, starting with the one that most take."""
    messages = list(map(_with_reasoning_aliases, messages))
    if template.needs_parts:
        messages = [{**m, "content": [{"type": "text", "text": m.get("content") or ""}]} for m in messages]
    if not any("tool_calls" in message for message in messages):
        yield messages
        return
    for as_text in (False, True):
        form = [_with_calls(message, as_text) for message in messages]
        # OpenAI's null content reaches a template as no content at all, and some templates need an empty one.
        yield list(map(_without_blank_content, form))
        yield [{"content": "", **message} for message in form]


def _with_reasoning_aliases(message: Message) -> Message:
    """Returns the message with its reasoning under both names that templates read, as Transformers gives it."""
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], "reasoning_content": message[name], **message}
    return message


def _without_blank_content(message: Message) -> Message:
    if message.get("content") or "tool_calls" not in message:
        return message
    return {name: value for name, value in message.items() if name != "content"}


def _with_calls(message: Message, as_text: bool) -> Message:
    """Returns the message with the arguments of its calls as objects, or else as the JSON text of those."""

    def converted(call: Any) -> Any:
        if isinstance(call, dict) and "function" in call:
            return call | {"function": converted(call["function"])}
        if not isinstance(call, dict) or isinstance(arguments := call.get("arguments"), str) == as_text:
            return call
        if as_text:
            return call | {"arguments": json.dumps(arguments or {}, ensure_ascii=False)}
        try:
            return call | {"arguments": json.loads(str(arguments).strip() or "{}")}
        except ValueError:  # A tool may take free text, such as code.
            return call

    if not message.get("tool_calls"):  # Some templates take an empty list for a call.
        return {name: value for name, value in message.items() if name != "tool_calls"}
    return {**message, "tool_calls": list(map(converted, message["tool_calls"]))}


def _check(
    template: Template,
    render: _Render,
    messages: Messages,
    form: Messages,
    rendering: Rendering,
    learned: Sequence[int],
    add_generation_prompt: bool,
) -> None:
    """Refuses a rendering of `form`, which is a form of the `messages`, unless it has all of them in their places."""
    marker = _Marker()
    marked = [
        form[turn] if _is_plain_and_whole(message, turn, rendering) else marker.message(form[turn], turn)
        for turn, message in enumerate(messages)
    ]
    tools = [marker.tool(tool) for tool in template.tools or ()]
    misplaced = [turn for turn in learned if turn not in rendering.stretches]
    if marker.parts:
        try:
            text, stretches = render(marked, add_generation_prompt, tools)
        except RejectedError:  # The template insists on certain texts, so look for the texts themselves.
            lost = [part for part in marker.parts if not _is_spelt_in(rendering.text, part.text)]
        else:
            found = set(_MARK.findall(text))
            lost = [part for number, part in enumerate(marker.parts) if f"{number:08}" not in found]
            for turn in learned:
                within = {int(n) for span in stretches.get(turn, ()) for n in _MARK.findall(text, *span)}
                if within != marker.numbers.get(turn, set()):
                    misplaced.append(turn)
        if add_generation_prompt:  # Many models are meant to answer without their earlier reasoning.
            lost = [part for part in lost if part.field not in REASONING_FIELDS]
        if lost:
            error = _left_out(messages, lost[0])
            error.lost_parts = len(lost)
            raise error
    if misplaced:
        raise _MisplacedError(
            f"The chat template does not set message {min(misplaced) + 1} apart from the others, so it cannot be "
            "learned alone. Set CHAT_TEMPLATE to a template that writes the messages one by one."
        )


def _is_plain_and_whole(message: Message, turn: int, rendering: Rendering) -> bool:
    content = message.get("content")
    if not isinstance(content, str) or not message.keys() <= _PLAIN_FIELDS:
        return False
    content = content.strip()
    return any(rendering.text.find(content, start, end) >= 0 for start, end in rendering.stretches.get(turn, ()))


def _is_spelt_in(text: str, part: str) -> bool:
    return part in text or any(json.dumps(part, ensure_ascii=escapes)[1:-1] in text for escapes in (False, True))


def _left_out(messages: Messages, part: _Part) -> RejectedError:
    if part.turn is None:
        return RejectedError(
            "The chat template leaves out the record's 'tools'. Set CHAT_TEMPLATE to a template that writes them, or "
            "describe them in a system message."
        )
    message = messages[part.turn]
    what, advice = f"the {part.field}", "write that into a message that it keeps"
    if part.field in REASONING_FIELDS:
        what, advice = "the reasoning", "remove it"
        if any(later["role"] == "assistant" for later in messages[part.turn + 1 :]):
            advice = "make a record for each answer, with reasoning only in its last"
    return RejectedError(
        f"The chat template leaves out {what} of message {part.turn + 1}, whose role is {message['role']!r}. Set "
        f"CHAT_TEMPLATE to a template that keeps it, or {advice}."
    )


class _Marker:
    """Makes copies of messages and tools, in which each text stands between two numbered marks."""

    def __init__(self) -> None:
        self.parts: list[_Part] = []  # The text beside each mark, by the mark's number.
        self.numbers: dict[int | None, set[int]] = {}  # The marks in each turn.

    def message(self, message: Message, turn: int) -> Message:
        marked = dict(message)
        by_text: dict[str, Any] = {}  # It is enough that reasoning comes out under one of its names.
        for field in REASONING_FIELDS:
            if field in message:
                if repr(message[field]) not in by_text:
                    by_text[repr(message[field])] = self._value(message[field], turn, field)
                marked[field] = by_text[repr(message[field])]
        said = [field for field in ("content", "tool_calls") if field in message]
        return marked | {field: self._value(message[field], turn, field) for field in said}

    def tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return self._value(tool, None, "tools")
        if "function" in tool:
            return tool | {"function": self.tool(tool["function"])}
        return tool | {name: self._value(tool[name], None, "tools") for name in ("name", "description") if name in tool}

    def _value(self, value: Any, turn: int | None, field: str, is_argument: bool = False) -> Any:
        if isinstance(value, str):
            thought, closing, said = value.rpartition("</think>") if field == "content" else ("", "", value)
            if not closing and not TAG.sub("", value).strip():
                return self._text(value, turn, field)
            return self._between_tags(thought, turn, "reasoning") + closing + self._between_tags(said, turn, field)
        if isinstance(value, list):
            return [self._value(item, turn, field, is_argument) for item in value]
        if not isinstance(value, dict):
            return value
        if is_argument:
            return {self._text(key, turn, field): self._value(item, turn, field, True) for key, item in value.items()}
        keys = [key for key in value if key == "name" or key not in (*_IDLE_FIELDS, "type")]
        return value | {key: self._value(value[key], turn, field, key == "arguments") for key in keys}

    def _between_tags(self, text: str, turn: int | None, field: str) -> str:
        """Marks each piece of a text by itself, since templates cut texts at tags and may keep only one side."""
        pieces = _AROUND_TAGS.split(text)
        return "".join(piece if number % 2 else self._text(piece, turn, field) for number, piece in enumerate(pieces))

    def _text(self, text: str, turn: int | None, field: str) -> str:
        core = text.strip()
        if not core:
            return text
        first = len(self.parts)
        self.parts += [_Part(turn, field, core)] * 2
        self.numbers.setdefault(turn, set()).update((first, first + 1))
        return text.replace(core, f"{_MARK_START}{first:08}{core}{_MARK_START}{first + 1:08}", 1)

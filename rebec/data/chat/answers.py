"""Finds the characters to score in a rendering: each answer, from the end of its prompt to the end of its closer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rebec.data.chat.completeness import REASONING_FIELDS
from rebec.data.chat.sandbox import Span
from rebec.data.chat.templates import TAG, Message, Messages, RejectedError, Rendering, Template, shared_length

_LONGEST_TAG = 64
_FINAL_TAG = re.compile(rf"(?:{TAG.pattern})\Z")
_END_OF_CALL = re.compile("tool.?call|function|invoke", re.IGNORECASE)  # Such a tag ends a call, and not the turn.
_SPACE = re.compile(r"\s*")


class Specials(NamedTuple):
    """How a tokenizer's special tokens are spelt."""

    pattern: re.Pattern[str]
    ends: frozenset[str]  # Those that end any text.


class Answer(NamedTuple):
    """Characters to score. An answer has several of these if the template writes a tool's result within it."""

    start: int
    end: int
    closer: str  # What ends it: a special token, some plain text, or nothing.


def find(
    template: Template, messages: Messages, learned: Sequence[int], rendering: Rendering, specials: Specials
) -> list[Answer]:
    """Returns the places of the `learned` turns in the rendering of the messages."""
    text = rendering.text
    headers: dict[str, str] = {}  # The generation prompt after a message of each role.
    found = []
    for turn in learned:
        message = messages[turn]
        after = messages[turn - 1]["role"] if turn else "user"
        for number, (start, end) in enumerate(rendering.stretches[turn]):
            body = None if message.get("tool_calls") else _body(message, text, start, end)
            if number == 0:
                if after not in headers:
                    # The first message has no prompt of its own, so it borrows that of a question.
                    before = messages[:turn] or [{"role": "user", "content": "?"}]
                    headers[after] = _generation_prompt(template, before, text[:start])
                # After a tool's result, a model may well have to go on without any prompt.
                is_bare = not any(map(message.get, REASONING_FIELDS)) and (after != "tool" or bool(headers[after]))
                start = _after_header(headers[after], text, start, body, is_bare)
            found.append(_closed(text, start, end, body, specials))
    return sorted(found)


def _generation_prompt(template: Template, messages: Messages, known: str) -> str:
    """Returns what decoding would write after these messages, whose text is likely to be `known`."""
    try:
        prompt = template.render(messages, add_generation_prompt=True).text
        if known in ("", prompt) or not prompt.startswith(known):
            known = template.render(messages).text
    except RejectedError:
        return ""
    return prompt[shared_length(known, prompt) :]


def _body(message: Message, text: str, start: int, end: int) -> Span | None:
    """Returns where the message's content lies within its stretch, or None if the template has rewritten it."""
    content = message.get("content") or ""
    content = content if isinstance(content, str) else content[0]["text"]
    for spelling in (content, content.strip()) if content.strip() else ():
        at = text.rfind(spelling, start, end)
        while at >= 0 and _is_within_tag(text, at, at + len(spelling)):  # The answer "end" is not in <|im_end|>.
            at = text.rfind(spelling, start, at + len(spelling) - 1)
        if at >= 0:
            return at, at + len(spelling)
    return None


def _is_within_tag(text: str, start: int, end: int) -> bool:
    tags = TAG.finditer(text, max(0, end - _LONGEST_TAG), start + _LONGEST_TAG) if end - start < _LONGEST_TAG else ()
    return any(tag.start() <= start and end <= tag.end() and tag.span() != (start, end) for tag in tags)


def _after_header(header: str, text: str, start: int, body: Span | None, is_bare: bool) -> int:
    """Returns where the model takes over from the generation prompt, in an answer whose stretch begins at `start`.

    If the text does not have that prompt, an answer that `is_bare` is taken to begin with its content.
    """
    shared = shared_length(header, text, start)
    if header[:shared].strip():
        return min(start + shared, body[0]) if body else start + shared
    if header.strip() and text.endswith(header, 0, start):  # The template wrote it at the end of the question.
        return start
    return body[0] if body and is_bare and text[start : body[0]].strip() else start


def _closed(text: str, start: int, end: int, body: Span | None, specials: Specials) -> Answer:
    """Returns the answer that begins at `start` and ends with its closer, which is usually the last of its stretch."""
    said = body[1] if body else start
    end = said + len(text[said:end].rstrip())
    if body:
        token = specials.pattern.search(text, said, end)
        while token and token[0] not in specials.ends and (following := specials.pattern.match(text, token.end(), end)):
            token = following
        if token:
            return Answer(start, token.end(), token[0])
        if said < end:
            return Answer(start, end, text[said:end].strip())
    else:
        tail = max(start, end - _LONGEST_TAG)
        last = [token for token in specials.pattern.finditer(text, tail, end) if token.end() == end]
        tag = last[0] if last else _FINAL_TAG.search(text, tail, end)
        if tag and not _END_OF_CALL.search(tag[0]):
            return Answer(start, end, tag[0])
    # The template does not close the turn. In that case, as in GLM's, the token that opens the next one does.
    space = _SPACE.match(text, end)
    token = specials.pattern.match(text, space.end() if space else end)
    return Answer(start, token.end(), token[0]) if token else Answer(start, end, "")

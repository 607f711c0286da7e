"""The ids of conversations, and which of them are scored."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.chat import answers, completeness, offsets, templates
from rebec.data.chat.answers import Answer
from rebec.data.chat.templates import Message, Messages, Template
from rebec.data.chat.texts import BATCH_CHARS

if TYPE_CHECKING:
    from rebec.data.tokenizers import Tokenizer


def encode_prompt(
    tokenizer: "Tokenizer",
    messages: Messages,
    add_generation_prompt: bool = True,
    tools: Sequence[object] | None = None,
    options: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Returns the ids of a conversation, by default followed by the start of the assistant's turn.

    `options` are its `chat_template_kwargs`. As in training, a conversation of which a part would vanish is refused,
    but a prompt may lose the reasoning of earlier answers.
    """
    template = Template(tokenizer, len(messages), tools, options)
    _, rendering = completeness.render_whole(template, _prepared(tokenizer, messages), (), add_generation_prompt)
    return tokenizer.vocabulary.encode_marked([rendering.text])[0]


def encode_chats(tokenizer: "Tokenizer", chats: Iterable[Sequence[Any]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the ids and the mask of each `[messages, tools]` or `[messages, tools, chat_template_kwargs]`.

    The ids are Transformers', up to the last answer's closer. A chat's error is raised in its own turn.
    """
    batch: list[tuple[str, list[Answer]]] = []
    chars = 0
    try:
        for chat in chats:
            batch.append(located(tokenizer, *chat))
            chars += len(batch[-1][0])
            if chars >= BATCH_CHARS:
                yield from _encoded(tokenizer, batch)
                batch, chars = [], 0
    except (ConfigError, RecursionError):
        yield from _encoded(tokenizer, batch)
        raise
    yield from _encoded(tokenizer, batch)


def located(
    tokenizer: "Tokenizer",
    messages: Messages,
    tools: Sequence[object] | None = None,
    options: Mapping[str, Any] | None = None,
) -> tuple[str, list[Answer]]:
    """Returns the text of a conversation, and the places in it of the answers to learn."""
    learned = templates.answers(messages)
    if not learned:
        raise ConfigError("The conversation has no answer to learn. Leave it out.")
    template = Template(tokenizer, len(messages), tools, options)

    def locate(prepared: Messages) -> tuple[str, list[Answer]]:
        form, rendering = completeness.render_whole(template, prepared, learned)
        return rendering.text, answers.find(template, form, learned, rendering, _specials(tokenizer))

    prepared = _prepared(tokenizer, messages)
    text, found = locate(prepared)
    # An answer may also bring the template's own closer, which is known only now.
    closers = tuple({answer.closer for answer in found if templates.TAG.fullmatch(answer.closer)})
    bare = [_without_ending(message, closers) for message in prepared]
    return (text, found) if bare == prepared else locate(bare)


def _encoded(
    tokenizer: "Tokenizer", batch: Sequence[tuple[str, list[Answer]]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    vocabulary = tokenizer.vocabulary
    for (text, found), ids in zip(batch, vocabulary.encode_marked([text for text, _ in batch]), strict=True):
        spans = offsets.token_spans(vocabulary, _specials(tokenizer).pattern, text, ids, [span[:2] for span in found])
        is_scored = np.zeros(spans[-1][1], bool)
        for first, stop in spans:
            is_scored[first:stop] = True
        ids = ids[: len(is_scored)]
        if found[-1].closer in vocabulary.special:
            yield ids, is_scored
        else:  # Without a special token after its answer, the model would not stop in other programs.
            yield np.append(ids, tokenizer.end_id), np.append(is_scored, True)


def _prepared(tokenizer: "Tokenizer", messages: Messages) -> Messages:
    """Returns the messages without a start token before the first, or an end token after an answer.

    Data that was once written for a template often has these, and the template adds them again.
    """
    specials = _specials(tokenizer)
    bare = [_without_ending(message, tuple(specials.ends)) for message in messages]
    if bare and isinstance(first := bare[0].get("content"), str):
        bare[0] = {**bare[0], "content": first.removeprefix(tokenizer.named_tokens.get("bos_token", ""))}
    # With this setting, Transformers would spell the token out as text.
    if tokenizer.vocabulary.settings.get("sanitize_control_tokens") and (token := specials.pattern.search(repr(bare))):
        raise ConfigError(
            f"A message has the special token {token[0]}, which this tokenizer's sanitize_control_tokens keeps out of "
            "messages. Remove it, or leave the conversation out."
        )
    return bare


def _without_ending(message: Message, endings: tuple[str, ...]) -> Message:
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, str) or not content.rstrip().endswith(endings):
        return message
    ending = next(filter(content.rstrip().endswith, endings))
    return {**message, "content": content.rstrip().removesuffix(ending)}


@functools.lru_cache(maxsize=3)
def _specials(tokenizer: "Tokenizer") -> answers.Specials:
    special = tokenizer.vocabulary.special
    pattern = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
    return answers.Specials(pattern, frozenset(name for name in special if special[name] in tokenizer.end_ids))

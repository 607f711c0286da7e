"""The ids of texts, pairs and conversations, and which of them are scored."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.chat import templates

if TYPE_CHECKING:
    from rebec.data.tokenizers import Tokenizer


def encode_texts(tokenizer: "Tokenizer", texts: Iterable[tuple[str, bool]]) -> Iterator[np.ndarray]:
    """Yields the ids of each text, which comes with whether it ends a document and so gets the end token."""
    for text, ends_document in texts:
        ids = tokenizer.encode(text)
        yield np.append(ids, tokenizer.end_id) if ends_document else ids


def encode_pairs(tokenizer: "Tokenizer", pairs: Iterable[Sequence[Any]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the ids and the mask of each `[prompt, completion]`."""
    for prompt, completion in pairs:
        yield _encode_pair(tokenizer, prompt, completion)


def _encode_pair(tokenizer: "Tokenizer", prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of a prompt, its completion and the end token, and a mask that is true after the prompt.

    Wherever the tokenizer allows it, the prompt has the same ids as it has in decoding.
    """
    prompt_ids = tokenizer.prompt(prompt)
    together = tokenizer.prompt(prompt + completion)
    ids = np.append(prompt_ids, tokenizer.encode(completion))
    if not np.array_equal(ids, together) and tokenizer.decode(ids) != tokenizer.decode(together):
        ids = together  # Some tokenizers put a space before each text.
    return np.append(ids, tokenizer.end_id), np.arange(len(ids) + 1) >= _common_length(ids, prompt_ids)


def encode_prompt(
    tokenizer: "Tokenizer", messages: templates.Messages, add_generation_prompt: bool = True
) -> np.ndarray:
    """Returns the ids of a conversation, by default followed by the start of the assistant's turn."""
    template = tokenizer.chat_templates["default"]
    text = templates.render(template, tokenizer.named_tokens, messages, add_generation_prompt)
    return tokenizer.vocabulary.encode_marked([text])[0]


def encode_chats(tokenizer: "Tokenizer", chats: Iterable[Sequence[Any]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the ids and the mask of each `[messages, tools]` or `[messages, tools, chat_template_kwargs]`."""
    for chat in chats:
        yield _encode_chat(tokenizer, *chat)


def _encode_chat(
    tokenizer: "Tokenizer",
    messages: templates.Messages,
    tools: Sequence[object] | None = None,
    options: Mapping[str, object] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    template = tokenizer.chat_templates["default"]
    variables = {**tokenizer.named_tokens, **(options or {}), "tools": tools}
    special = re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokenizer.vocabulary.special))})")
    text = templates.render(template, variables, messages)
    (ids,) = tokenizer.vocabulary.encode_marked([text])
    is_answer = np.zeros(len(ids), bool)
    stop = 0
    closing = None  # The special token that follows the latest answer, if the template writes one.
    for turn in templates.answers(messages):
        before, after = templates.around(template, variables, messages, turn)
        if not text.endswith(after):
            raise ConfigError(f"The tokenizer's chat template does not show where message {turn + 1} ends.")
        closing = special.match(after)
        end = len(text) - len(after) + (closing.end() if closing else 0)
        start, stop = (_common_length(ids, part) for part in tokenizer.vocabulary.encode_marked([before, text[:end]]))
        is_answer[start:stop] = True
    if closing:
        return ids[:stop], is_answer[:stop]
    # Without an end token after its answer, the model would never learn to stop.
    return np.append(ids[:stop], tokenizer.end_id), np.append(is_answer[:stop], True)


def stop_ids(tokenizer: "Tokenizer", in_chat: bool) -> list[int]:
    """Returns the ids that end a text: the model's end tokens and, in a chat, the token that closes an answer."""
    ids = list(tokenizer.end_ids)
    if in_chat:
        turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
        with contextlib.suppress(ConfigError):  # The template may require other turns.
            conversation, _ = _encode_chat(tokenizer, turns)
            ids += conversation[-1:].tolist()
    return list(dict.fromkeys(ids))


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    """Returns the length of the prefix that two arrays share."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())

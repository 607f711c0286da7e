"""Where decoding stops: at an end token and, in a chat, at whatever closes an answer in training."""

import contextlib
import functools
from typing import TYPE_CHECKING

from rebec.data.chat import completeness, conversations
from rebec.data.chat.templates import Message, RejectedError

if TYPE_CHECKING:
    from rebec.data.tokenizers import Tokenizer

_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "ask", "arguments": {"what": "why"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "name": "ask", "content": "So."}


def stop_ids(tokenizer: "Tokenizer", in_chat: bool) -> list[int]:
    """Returns the ids that end a text: the model's end tokens and, in a chat, the tokens that close an answer."""
    special = tokenizer.vocabulary.special
    closers = [special[closer] for closer in _closers(tokenizer) if closer in special] if in_chat else []
    return list(dict.fromkeys([*tokenizer.end_ids, *closers]))


def stop_texts(tokenizer: "Tokenizer", in_chat: bool) -> list[str]:
    """Returns the closers of an answer for which the tokenizer has no special token, such as "<|im_end|>" for GPT-2's.

    An answer ends where its decoded text first has one of them. That may be within a token, such as ".<".
    """
    return [closer for closer in _closers(tokenizer) if closer not in tokenizer.vocabulary.special] if in_chat else []


@functools.lru_cache(maxsize=3)
def _closers(tokenizer: "Tokenizer") -> list[str]:
    """Returns what closes an answer and what closes a tool call, from whichever short chats the template accepts."""

    def sample(*messages: Message) -> list[tuple[str, str]]:
        """Returns the text and the closer of each answer."""
        for opening in ([], [{"role": "system", "content": "Answer."}]):
            with contextlib.suppress(RejectedError):
                text, found = conversations.located(tokenizer, [*opening, *messages])
                return [(text[answer.start : answer.end], answer.closer) for answer in found]
        return []

    last = sample(_QUESTION, _ANSWER)
    earlier = sample(_QUESTION, _ANSWER, _QUESTION, _ANSWER)
    call = (sample(_QUESTION, _CALLING, _RESULT, _ANSWER) or sample(_QUESTION, _CALLING))[:1]
    closers = dict.fromkeys(closer for _, closer in (*last, *earlier, *call) if closer)
    # What closes an earlier answer may also close the reasoning within the last one, as gpt-oss's <|end|> does.
    reasoned = [pair for field in completeness.REASONING_FIELDS for pair in sample(_QUESTION, _ANSWER | {field: "So."})]
    return [closer for closer in closers if not any(closer in text.removesuffix(own) for text, own in reasoned)]

"""Turns a prompt into ids, and refuses one that the model cannot read. It needs no weights."""

import dataclasses
import json
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data import chat, shapes
from rebec.data.records import Record, in_memory
from rebec.data.tokenizers import Tokenizer
from rebec.inference.answers import Prompt
from rebec.layers.models import BaseModel, DecodingTask

MASK = "[MASK]"


@dataclasses.dataclass(frozen=True)
class Prompter:
    """Encodes prompts for a model, which can read `positions` tokens."""

    model: BaseModel
    known_tokenizer: Tokenizer | None  # This is None if nothing says what the model's ids stand for.
    positions: int

    @property
    def tokenizer(self) -> Tokenizer:
        if self.known_tokenizer is None:
            raise ConfigError(
                "Nothing says what this model's ids stand for, since it was trained on raw ids or by another program. "
                f"Name their tokenizer, as {option('--fdl.TOKENIZER=tokenizer.json')}, hf:NAME or bytes."
            )
        return self.known_tokenizer

    def encode(self, prompt: object, where: str, is_chat: bool = False, system: str | None = None) -> Prompt:
        """Returns a text, a conversation, a record or ids as the model reads them. Errors call it `where`.

        With `is_chat` or a `system` prompt, a text is a user's message.
        """
        if isinstance(prompt, Prompt):
            return prompt
        if _are_ids(prompt):
            if is_chat or system is not None:
                raise ConfigError(f"{where} is given as ids, which cannot be put in a chat. Give its text.")
            return Prompt(self.checked(prompt, where))
        content = _content(prompt, where, is_chat, system)
        if self.model.decoding_task == DecodingTask.FILL_MASKS:
            ids = _with_masks(content, self.model, self.tokenizer) if isinstance(content, str) else []
            if self.model.mask_token_id not in ids:
                raise ConfigError(f"{where} has no mask, or is a chat. BERT fills in masks, as in 'To be or n{MASK}t'.")
            return Prompt(self.checked(ids, where))
        if isinstance(content, str):
            return Prompt(self.checked(self.tokenizer.prompt(content), where))
        return Prompt(self.checked(_in_template(content, self.tokenizer, where), where), is_chat=True)

    def pair(self, pair: object, where: str) -> tuple[list[int], list[int]]:
        """Returns the ids of a prompt and of its continuation, cut where training cuts a prompt from its completion."""
        pair = pair.tolist() if isinstance(pair, np.ndarray) else pair
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise ConfigError(f"{where} must be a prompt and its continuation, as in ('The sky is', ' blue').")
        prompt, continuation = pair
        encoded = self.encode(prompt, where)
        context: Any = encoded.ids
        if isinstance(continuation, str):
            _check_text(continuation, where)
            text = _content(prompt, where, False, None) if isinstance(prompt, Mapping | Record) else prompt
            if isinstance(text, str):
                context, continuation = chat.split_pair(self.tokenizer, text, continuation)
                context = context if len(context) else [self.tokenizer.start_id]  # Its one token has merged.
            else:
                continuation = self._following(encoded, continuation)
        if not _are_ids(continuation):
            raise ConfigError(f"{where}: the continuation must be a text or ids, not {continuation!r:.60}.")
        ids = self.checked([*context, *continuation], where, unread=1 if len(continuation) else 0)
        return ids[: len(context)], ids[len(context) :]

    def _following(self, prompt: Prompt, text: str) -> np.ndarray:
        """Returns the ids of a text after a prompt, without the space that some tokenizers put before a new text."""
        before = self.tokenizer.decode(prompt.ids)
        # A template that ends on a marker, as Llama 2's does, writes that space before the answer.
        is_new_text = not before[-1:].isspace() if prompt.is_chat else not before
        return self.tokenizer.encode(text) if is_new_text else chat.split_pair(self.tokenizer, "\n", text)[1]

    def checked(self, ids: Any, where: str, unread: int = 0) -> list[int]:
        """Returns ids as a list, if the model has them all. The last `unread` of them need no position."""
        if not _are_ids(ids) or not len(ids):
            raise ConfigError(f"{where} must be a list of one or more token ids, not {ids!r:.60}.")
        ids = np.asarray(ids)
        if len(ids) - unread > self.positions:
            raise ConfigError(
                f"{where} has {len(ids):,} tokens, and the model has {self.positions:,} trained positions. Shorten it."
            )
        limit = self.model.vocab_limit or np.iinfo(np.int32).max
        if len(unknown := ids[(ids < 0) | (ids >= limit)]):
            raise ConfigError(
                f"{where} holds id {unknown[0]:,}, and the model has only {limit:,} ids. "
                "Set TOKENIZER to the one that it was trained with."
            )
        return ids.tolist()


def as_list(prompts: Any) -> list[Any]:
    """Returns the prompts in a collection of them. One text, record, conversation or list of ids is one prompt."""
    if isinstance(prompts, str | bytes | Mapping | Prompt | Record) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if isinstance(prompts, jax.Array | np.ndarray) else list(in_memory.rows(prompts))
    is_conversation = all(isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in items)
    return [items] if items and (is_conversation or _are_ids(items)) else items


def _are_ids(value: Any) -> bool:
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.ndim == 1 and np.issubdtype(array.dtype, np.integer)
    is_list = isinstance(value, list | tuple | range) and not isinstance(value, Record)
    return is_list and all(isinstance(item, numbers.Integral) for item in value)


def _check_text(text: object, where: str) -> None:
    if not isinstance(text, str):
        raise ConfigError(f"{where} must be a text, not {text!r:.60}.")
    if re.search("[\ud800-\udfff]", text):  # These are Python's stand-ins for bytes that it could not decode.
        raise ConfigError(f"{where} is not valid UTF-8. Convert it, for example with iconv.")


def _content(prompt: object, where: str, is_chat: bool, system: str | None) -> str | shapes.Conversation:
    """Returns the text or the conversation that a prompt stands for."""
    is_chat = is_chat or system is not None
    if isinstance(prompt, str):
        _check_text(prompt, where)
        content: str | shapes.Conversation = prompt
    elif isinstance(prompt, Record):
        content = shapes.prompt_of(prompt, is_chat)
    elif isinstance(prompt, Mapping | list | tuple | np.ndarray):
        given = prompt if isinstance(prompt, Mapping) else {"messages": prompt}
        fields = {name: _with_lists(value) for name, value in given.items()}
        content = shapes.prompt_of(_Given(Path(where), 0, fields), is_chat)
    else:
        raise ConfigError(f"{where} must be a text, a list of messages, a record or ids, not {prompt!r:.60}.")
    if isinstance(content, str):
        if not is_chat:
            return content
        content = shapes.Conversation([{"role": "user", "content": content}], None, {})
    if system is None:
        return content
    _check_text(system, option("--system"))
    if content.messages[0]["role"] == "system":
        raise ConfigError(f"{where} has a system prompt of its own. Remove it, or leave out {option('--system')}.")
    return content._replace(messages=[{"role": "system", "content": system}, *content.messages])


def _with_lists(value: Any) -> Any:
    """Returns a list for a tuple or an array. pandas reads Parquet's lists as arrays, also within messages."""
    if isinstance(value, np.ndarray):
        return json.loads(json.dumps(value, default=in_memory.plain))
    return list(value) if isinstance(value, tuple) else value


class _Given(Record):
    """A record that came from Python, and not from a file."""

    @property
    def where(self) -> str:
        return str(self.file)


def _in_template(conversation: shapes.Conversation, tokenizer: Tokenizer, where: str) -> np.ndarray:
    """Returns the ids of a conversation, up to the start of the answer that comes next."""
    messages, tools, template_kwargs = conversation
    if messages[-1]["role"] == "assistant":
        raise ConfigError(f"{where} ends with an answer, so there is nothing to answer. Remove its last message.")
    try:
        return chat.encode_prompt(tokenizer, messages, tools=tools, options=template_kwargs)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _with_masks(prompt: str, model: BaseModel, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of a prompt in which MASK, or the tokenizer's own mask token, stands for the model's mask."""
    mask_id = model.mask_token_id
    if tokenizer.mask_id is None or tokenizer.is_bytes:
        if not tokenizer.is_bytes:  # A token holds the space before its word, so a mask stands for that too.
            prompt = prompt.replace(f" {MASK}", MASK)
        first, *others = (tokenizer.encode(piece).tolist() for piece in prompt.split(MASK))
        ids = first + [token for piece in others for token in (mask_id, *piece)]
    else:  # The whole text is encoded at once, since a mask token may take in the space before it.
        (own_ids,) = tokenizer.vocabulary.encode_marked([prompt.replace(MASK, tokenizer.named_tokens["mask_token"])])
        ids = np.where(own_ids == tokenizer.mask_id, mask_id, own_ids).tolist()
    if model.reads_frames:
        ids = tokenizer.framed(np.array(ids, np.int32)).ids.tolist()
    return ids

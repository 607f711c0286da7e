"""Turns conversations, and prompts with their completions, into token ids and a mask of what is learned."""

from rebec.data.chat.encoding import encode_chats, encode_pairs, encode_prompt, encode_texts, stop_ids
from rebec.data.chat.templates import PLAIN_TEMPLATE, Messages, answers, check_syntax

__all__ = [
    "PLAIN_TEMPLATE",
    "Messages",
    "answers",
    "check_syntax",
    "encode_chats",
    "encode_pairs",
    "encode_prompt",
    "encode_texts",
    "stop_ids",
]

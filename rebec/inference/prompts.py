"""Turns a prompt into ids, and refuses one that the model cannot read. It needs no weights."""

import re

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import chat
from rebec.data.tokenizers import Tokenizer
from rebec.inference.generation import Options
from rebec.layers.models import BaseModel, DecodingTask

MASK = "[MASK]"


def encode(prompt: str, model: BaseModel, tokenizer: Tokenizer, options: Options, positions: int) -> list[int]:
    """Returns the prompt's ids, and refuses more than `positions` of them or an id that the model lacks."""
    if re.search("[\ud800-\udfff]", prompt):  # These are Python's stand-ins for bytes that it could not decode.
        raise ConfigError("--prompt is not valid UTF-8. Convert it, for example with iconv.")
    if model.decoding_task == DecodingTask.FILL_MASKS:
        ids = _with_masks(prompt, model, tokenizer, options)
    elif options.chat:
        ids = chat.encode_prompt(tokenizer, [{"role": "user", "content": prompt}]).tolist()
    else:
        ids = tokenizer.prompt(prompt).tolist()
    if len(ids) > positions:
        raise ConfigError(
            f"The prompt has {len(ids):,} tokens, and the model has {positions:,} trained positions. Shorten it."
        )
    if model.vocab_limit is not None and max(ids) >= model.vocab_limit:
        raise ConfigError(
            f"The prompt holds id {max(ids):,}, and the model has only {model.vocab_limit:,} ids. "
            "Set TOKENIZER to the one that it was trained with."
        )
    return ids


def _with_masks(prompt: str, model: BaseModel, tokenizer: Tokenizer, options: Options) -> list[int]:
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
    masks = ids.count(mask_id)
    if options.chat or not masks:
        raise ConfigError(f"BERT fills in masks. Give it a prompt such as --prompt='To be or n{MASK}t', and no --chat.")
    if options.max_tokens is not None and masks > options.max_tokens:
        raise ConfigError(f"The prompt has {masks} masks, which is more than --max_tokens={options.max_tokens}.")
    return ids

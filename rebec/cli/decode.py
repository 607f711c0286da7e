"""`rebec decode`: continues a prompt or, with BERT, fills in its masks."""

import functools
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.core.errors import ConfigError
from rebec.data import tokenizers
from rebec.data.tokenizers import Tokenizer
from rebec.inference.decoder import Decoder, position_limit
from rebec.inference.generation import Sampler, continuation
from rebec.layers import BertModel, LanguageModel
from rebec.resolving import pretrained
from rebec.resolving.target import find_provenance, open_target, read_weights
from rebec.trainer import out_of_memory

MASK = "[MASK]"
_DEFAULT_MAX_TOKENS = 128

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not math.isfinite(flags.temperature) or math.isnan(flags.top_p or 0):
        raise ConfigError("--temperature and --top_p must be finite numbers.")
    if re.search("[\ud800-\udfff]", flags.prompt or ""):  # Python's stand-ins for bytes that it could not decode.
        raise ConfigError("--prompt is not valid UTF-8. Convert it, for example with iconv.")
    with open_target(invocation.request, "read") as (resolved, _, folder):
        job, model = resolved.job, resolved.job.task.model
        if not isinstance(model, LanguageModel | BertModel):
            raise ConfigError(
                f"{job.name} cannot decode: its {type(model).__name__} is no LanguageModel, which continues a text, "
                "and no BertModel, which fills in masks. To score it, use rebec eval."
            )
        found = find_provenance(invocation.request, folder, job)
        if (name := pretrained.tokenizer_of(*resolved, found)) is None:
            raise ConfigError(
                "Nothing says what this model's ids stand for, since it was trained on raw ids or by another program. "
                "Name their tokenizer, as --fdl.TOKENIZER=tokenizer.json, hf:NAME or bytes."
            )
        tokenizer, limit = tokenizers.load(name), position_limit(model, found.positions if found else None)
        prompt = _masked_prompt(flags, tokenizer, model) if isinstance(model, BertModel) else _prompt(flags, tokenizer)
        _check_fits(prompt, model, limit)
        bound = job.bound_model(job.sample_batch())
        with out_of_memory.explained(bound):
            decoder = Decoder(
                bound, read_weights(invocation.request, folder, job, bound).arrays, job.task.train.random_seed
            )
            if isinstance(model, BertModel):
                return _fill(flags, tokenizer, decoder, prompt)
            return _continue(flags, tokenizer, decoder, prompt, limit)


def _prompt(flags: Any, tokenizer: Tokenizer) -> list[int]:
    if flags.chat:
        return tokenizer.encode_chat([{"role": "user", "content": flags.prompt or ""}], True).tolist()
    return tokenizer.prompt(flags.prompt or "").tolist()


def _masked_prompt(flags: Any, tokenizer: Tokenizer, model: BertModel) -> list[int]:
    pieces = (flags.prompt or "").split(MASK)
    ids = [token for piece in pieces for token in (model.mask_token_id, *tokenizer.encode(piece).tolist())][1:]
    if flags.chat or not (masks := ids.count(model.mask_token_id)):
        raise ConfigError(f"BERT fills in masks. Give it a prompt such as --prompt='To be or n{MASK}t', and no --chat.")
    if flags.max_tokens is not None and masks > flags.max_tokens:
        raise ConfigError(f"The prompt has {masks} masks, which is more than --max_tokens={flags.max_tokens}.")
    return ids


def _check_fits(prompt: list[int], model: Any, limit: int) -> None:
    if len(prompt) > limit:
        raise ConfigError(
            f"The prompt has {len(prompt):,} tokens, and the model has {limit:,} trained positions. Shorten it."
        )
    if max(prompt) >= model.vocab_limit:
        raise ConfigError(
            f"The prompt holds id {max(prompt):,}, and the model has only {model.vocab_limit:,} ids. "
            "Set TOKENIZER to the one that it was trained with."
        )


def _sampler(flags: Any, tokenizer: Tokenizer, model: Any, *banned: int) -> Sampler:
    ids = set(range(min(tokenizer.vocab_size, model.vocab_limit))) - {tokenizer.mask_id, *banned}
    return Sampler(sorted(ids), flags.temperature, flags.top_k, flags.top_p, flags.seed)


def _continue(flags: Any, tokenizer: Tokenizer, decoder: Decoder, prompt: list[int], limit: int) -> Output:
    wanted = _DEFAULT_MAX_TOKENS if flags.max_tokens is None else flags.max_tokens
    count = min(wanted, limit + 1 - len(prompt))  # The last token needs no position.
    sampler = _sampler(flags, tokenizer, decoder.model)
    tokens = continuation(decoder, sampler, prompt, count, tokenizer.stop_ids(flags.chat))
    screen = sys.__stdout__  # While a command runs, sys.stdout leads to standard error.
    streams = screen is not None and screen.isatty() and not flags.json
    as_text = functools.partial(tokenizer.decode_after, [] if flags.chat else prompt)
    ids = stream(tokens, as_text, screen) if screen and streams else list(tokens)
    stop = "end" if len(ids) < count else "max_tokens" if count == wanted else "positions"
    if stop == "positions":
        _log.warning("Stopped after %s tokens, at the last of %s trained positions.", f"{count:,}", f"{limit:,}")
    elif stop == "end" and not ids:
        _log.info("The model ended the text at once. Try another prompt, or --temperature=1.")
    text = as_text(ids)
    return Output({"text": text, "ids": ids, "stop": stop}, "" if streams else text)


def _fill(flags: Any, tokenizer: Tokenizer, decoder: Decoder, prompt: list[int]) -> Output:
    """All masks are filled from one pass, as in training."""
    mask_id = decoder.model.mask_token_id
    sampler = _sampler(flags, tokenizer, decoder.model, mask_id, tokenizer.end_id)
    places = [place for place, token in enumerate(prompt) if token == mask_id]
    ids = [sampler.choose(logits) for logits in decoder.logits(prompt, places)]
    fills = dict(zip(places, ids, strict=True))
    filled = tokenizer.decode([fills.get(place, token) for place, token in enumerate(prompt)])
    return Output({"text": tokenizer.decode(ids), "ids": ids, "filled": filled}, filled)


def stream(tokens: Iterable[int], as_text: Callable[[list[int]], str], screen: TextIO) -> list[int]:
    """Prints each character once its last token has come, and returns the ids."""
    ids, shown = [], 0
    try:
        for token in tokens:
            ids.append(token)
            text = as_text(ids).rstrip("\N{REPLACEMENT CHARACTER}")
            print(terminal.printable(text[shown:]), end="", file=screen, flush=True)
            shown = max(shown, len(text))
    finally:
        print(terminal.printable(as_text(ids)[shown:]), file=screen)
    return ids

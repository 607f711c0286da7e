"""From logits to text: choosing tokens, continuing a prompt and filling in masks. V: the model's vocabulary."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data import chat
from rebec.data.tokenizers import Tokenizer
from rebec.inference.decoder import Decoder

_DEFAULT_MAX_TOKENS = 128

# A function that gathers new ids as they come, for example to print them. Its second argument turns ids into text.
Collect = Callable[[Iterable[int], Callable[[list[int]], str]], list[int]]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """How to decode. Each field is the flag of `rebec decode` that has its name."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    chat: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.temperature) or math.isnan(self.top_p or 0):
            raise ConfigError("--temperature and --top_p must be finite numbers.")


class Continuation(NamedTuple):
    """What a language model wrote after a prompt, and why it stopped."""

    text: str
    ids: list[int]
    stop: Literal["end", "max_tokens", "positions"]


class Filling(NamedTuple):
    """What a masked language model put in place of the masks."""

    text: str
    ids: list[int]
    filled: str  # The whole prompt, with its masks replaced.


@dataclasses.dataclass
class Sampler:
    """Samples the next token from among `ids`, applying the temperature, then top-k, then top-p."""

    ids: Sequence[int]
    temperature: float = 0.0  # With 0, the likeliest id is always chosen.
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._ids = np.array(self.ids)
        self._random = np.random.default_rng(self.seed)

    def choose(self, logits: Float[np.ndarray, " V"]) -> int:
        scores = logits[self._ids].astype(np.float64)
        if not np.isfinite(scores.max()):
            step = option("--restore_checkpoint_step", in_python="step")
            raise ConfigError(f"The model's logits are not finite. Try an earlier {step}.")
        if self.temperature == 0:
            return int(self._ids[scores.argmax()])
        kept = np.argsort(-scores, kind="stable")[: self.top_k]
        cumulative = np.exp((scores[kept] - scores.max()) / self.temperature).cumsum()
        if self.top_p is not None:
            count = np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1  # The fewest ids that reach top_p.
            cumulative = cumulative[:count]
        rank = np.searchsorted(cumulative, self._random.random() * cumulative[-1])
        return int(self._ids[kept[rank]])


def continuation(
    decoder: Decoder, sampler: Sampler, prompt: Sequence[int], count: int, stop_ids: Container[int]
) -> Iterator[int]:
    """Yields up to `count` ids that follow the prompt. Any of `stop_ids` ends the text, and is not yielded."""
    next_logits = decoder.reader(len(prompt), len(prompt) + count - 1)
    ids = list(prompt)
    for _ in range(count):
        chosen = sampler.choose(next_logits(ids))
        if chosen in stop_ids:
            return
        ids.append(chosen)
        yield chosen


def continue_text(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompt: list[int],
    options: Options,
    positions: int,
    collect: Collect | None = None,
) -> Continuation:
    """Continues the prompt until the model ends the text, or reaches `max_tokens` or the last of its `positions`."""
    wanted = _DEFAULT_MAX_TOKENS if options.max_tokens is None else options.max_tokens
    count = min(wanted, positions + 1 - len(prompt))  # The last token needs no position.
    sampler = _sampler(decoder, tokenizer, options)
    tokens = continuation(decoder, sampler, prompt, count, chat.stop_ids(tokenizer, options.chat))
    tokens = chat.until_stop_text(tokenizer, tokens, options.chat)
    as_text = functools.partial(tokenizer.decode_after, [] if options.chat else prompt)
    ids = collect(tokens, as_text) if collect else list(tokens)
    if len(ids) < count:
        if not ids:
            _log.info("The model ended the text at once. Try another prompt, or --temperature=1.")
        return Continuation(as_text(ids), ids, "end")
    if count < wanted:
        _log.warning("Stopped after %s tokens, at the last of %s trained positions.", f"{count:,}", f"{positions:,}")
        return Continuation(as_text(ids), ids, "positions")
    return Continuation(as_text(ids), ids, "max_tokens")


def fill_masks(decoder: Decoder, tokenizer: Tokenizer, prompt: list[int], options: Options) -> Filling:
    """Fills in all of the prompt's masks from a single forward pass, as in training."""
    mask_id = decoder.model.mask_token_id
    sampler = _sampler(decoder, tokenizer, options, banned=(mask_id, tokenizer.end_id))
    mask_positions = [position for position, token in enumerate(prompt) if token == mask_id]
    ids = [sampler.choose(logits) for logits in decoder.logits(prompt, mask_positions)]
    fills = dict(zip(mask_positions, ids, strict=True))
    filled = tokenizer.decode([fills.get(position, token) for position, token in enumerate(prompt)])
    return Filling(tokenizer.decode(ids), ids, filled)


def _sampler(decoder: Decoder, tokenizer: Tokenizer, options: Options, banned: Iterable[int] = ()) -> Sampler:
    """Returns a sampler over the ids that both the model and the tokenizer know."""
    known = min(tokenizer.vocab_size, decoder.model.vocab_limit or tokenizer.vocab_size)
    ids = set(range(known)) - {tokenizer.mask_id, *banned}
    return Sampler(sorted(ids), options.temperature, options.top_k, options.top_p, options.seed)

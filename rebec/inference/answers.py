"""What a caller asks of generation, and the texts that it gives back."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data.tokenizers import Tokenizer

MAX_SAMPLES = 2**16
MAX_ANSWERS = 2**24
_DEFAULT_MAX_TOKENS = 128
_LEAD_IN = 8  # A token's text depends on no more than this many tokens before it.
_HALF_CHARACTER = "\N{REPLACEMENT CHARACTER}"

# Why a text ended: at an end token, at a stop string, after `max_tokens`, or at the model's last position.
Stop = Literal["end", "stop", "max_tokens", "positions"]


@dataclasses.dataclass(frozen=True)
class Options:
    """How to generate. Each field is the flag of `rebec decode` that has its name."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    stop: Sequence[str] = ()
    samples: int = 1
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self._require("max_tokens", numbers.Integral | None, 0, math.inf)
        self._require("temperature", numbers.Real, 0, math.inf)
        self._require("top_k", numbers.Integral | None, 1, math.inf)
        self._require("top_p", numbers.Real | None, 0, 1)
        self._require("seed", numbers.Integral, 0, 2**32 - 1)
        self._require("samples", numbers.Integral, 1, MAX_SAMPLES)
        self._require("batch_size", numbers.Integral | None, 1, 4096)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ConfigError(f"{option('--stop')} takes texts that are not empty, not {self.stop!r:.60}.")
        needs_sampling = {"top_k": self.top_k is not None, "top_p": self.top_p is not None, "samples": self.samples > 1}
        for name, is_given in needs_sampling.items():
            if is_given and not self.temperature:
                raise ConfigError(
                    f"{option(f'--{name}')} has no effect when the likeliest token is taken. "
                    f"Add {option('--temperature=1')}."
                )

    @property
    def num_tokens(self) -> int:
        return _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens

    def _require(self, name: str, kind: Any, low: float, high: float) -> None:
        value = getattr(self, name)
        if isinstance(value, kind) and (value is None or (low <= value <= high and value < math.inf)):
            if isinstance(value, numbers.Integral):  # NumPy's integers overflow, and lack some of Python's methods.
                object.__setattr__(self, name, int(value))
            return
        noun = "finite number" if isinstance(0.5, kind) else "whole number"
        limits = f"of {low} or more" if high == math.inf else f"from {low} to {high:,}"
        raise ConfigError(f"{option(f'--{name}')} must be a {noun} {limits}, not {value!r:.60}.")


class Prompt(NamedTuple):
    """A prompt that the model can read."""

    ids: list[int]
    is_chat: bool = False


@dataclasses.dataclass(frozen=True)
class Answer:
    """What a model wrote after a prompt, or in place of its masks."""

    text: str  # It ends before any stop string. It is empty if the model has no tokenizer.
    ids: list[int]  # The tokens of that text, without an end token. The last may reach into a stop string.
    stop: Stop
    logprobs: list[float]  # The model's log-probability of each id, before the temperature, top-k and top-p.
    filled: str | None = None  # With a masked language model, the whole prompt with its masks replaced.


@dataclasses.dataclass
class Draft:
    """An answer while it is being written."""

    index: int  # Its place among all the answers: each prompt's samples in turn.
    prompt: Prompt
    tokenizer: Tokenizer | None
    # The ids and the strings that end the text, each with the reason that it gives.
    stop_ids: Mapping[int, Stop]
    stop_texts: Mapping[str, Stop]
    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    stop: Stop | None = None  # This is None until the answer is finished.
    _end: int | None = None  # The place of a stop string in the text.

    @property
    def length(self) -> int:
        """The number of tokens, with the prompt's."""
        return len(self.prompt.ids) + len(self.ids)

    @property
    def text(self) -> str:
        """The text so far. It leaves out half a character, and what may turn out to be the start of a stop string."""
        text = self._text_of(self.ids)
        if self.stop:
            return text[: self._end]
        text = text.rstrip(_HALF_CHARACTER)
        starts = [stop[:size] for stop in self.stop_texts for size in range(1, len(stop))]
        return text[: len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)]

    @property
    def answer(self) -> Answer:
        assert self.stop, "The answer is not finished."
        return Answer(self.text, self.ids, self.stop, self.logprobs)

    def add(self, token: int, logprob: float) -> None:
        """Takes the next token, which may end the answer."""
        check_finite(logprob)
        if token in self.stop_ids:
            self.stop = self.stop_ids[token]
            return
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self.stop_texts and self.tokenizer:
            # A token has at least one byte, so a stop string spans no more tokens than it has bytes.
            reach = max(len(stop.encode(errors="replace")) for stop in self.stop_texts)
            count = reach + _LEAD_IN
            tail = self.tokenizer.decode(_last(self.tokenizer, [*self._lead_in, *self.ids[-count:]], count))
            if any(stop in tail for stop in self.stop_texts):
                self._cut_at_stop_text(reach)

    def _cut_at_stop_text(self, reach: int) -> None:
        text = self._text_of(self.ids)
        if found := [(text.index(stop), reason) for stop, reason in self.stop_texts.items() if stop in text]:
            self._end, self.stop = min(found)
            counts = range(max(0, len(self.ids) - reach), len(self.ids) + 1)
            kept = next(count for count in counts if self._text_of(self.ids[:count]).startswith(text[: self._end]))
            del self.ids[kept:], self.logprobs[kept:]

    @functools.cached_property
    def _lead_in(self) -> list[int]:
        """The end of the prompt, which decides whether the text starts with a space."""
        return _last(self.tokenizer, self.prompt.ids, _LEAD_IN) if self.tokenizer and not self.prompt.is_chat else []

    def _text_of(self, ids: list[int]) -> str:
        return self.tokenizer.decode_after(self._lead_in, ids) if self.tokenizer else ""


def _last(tokenizer: Tokenizer, ids: list[int], count: int) -> list[int]:
    """Returns the last `count` ids, less those that end a character which began before them.

    A tokenizer that falls back on bytes would decode all the bytes that follow half a character as invalid too.
    """
    tails = [ids[-count:][skipped:] for skipped in range(4)]  # A character has at most four bytes.
    return next((tail for tail in tails if not tokenizer.decode(tail).startswith(_HALF_CHARACTER)), tails[0])


def check_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        step = option("--restore_checkpoint_step", in_python="step")
        raise ConfigError(f"The model's logits are not finite. Try an earlier {step}.")

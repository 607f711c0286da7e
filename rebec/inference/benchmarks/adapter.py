"""Answers lm-eval's three kinds of request as its `hf` model does. Encoding them needs no weights."""

import collections
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.chat import completeness, templates
from rebec.data.tokenizers import Tokenizer
from rebec.inference.answers import Answer, Options, Prompt, check_finite
from rebec.inference.benchmarks.tasks import lm_eval
from rebec.inference.model import Model

# Options of generation that Rebec lacks, each with the value at which it does nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "skip_special_tokens": True}
_OPEN_END = "REBEC_OPEN_END "  # This shows where a template ends a message, and whether it trims the message.

Pair = tuple[np.ndarray, np.ndarray]


class Request(NamedTuple):
    """One request of lm-eval's, as ids that fit the model's context."""

    kind: str  # This is loglikelihood, loglikelihood_rolling or generate_until.
    pairs: Sequence[Pair]  # The contexts and continuations to score. For generation, the prompt and no ids.
    options: Options | None = None  # How to generate.
    is_truncated: bool = False


class Encoder:
    """Encodes requests for a model that has this tokenizer, and reads at most `limit` tokens."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._start = np.array([tokenizer.start_id], np.int32)
        self._ids = functools.lru_cache(maxsize=4)(self._encode)  # An item's choices share a context.

    def request(self, kind: str, arguments: Sequence[Any]) -> Request:
        if kind == "generate_until":
            return self._prompt(*arguments)
        return self._windows(*arguments) if kind == "loglikelihood_rolling" else self._pair(*arguments)

    def chat(self, messages: templates.Messages, add_generation_prompt: bool = True) -> str:
        """Returns the text of a conversation. Without the generation prompt, its last message stays open."""
        if not add_generation_prompt:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _OPEN_END}]
        template = templates.Template(self._tokenizer, len(messages), None, None)
        text = completeness.render_whole(template, messages, (), add_generation_prompt)[1].text
        if add_generation_prompt:
            return text
        opened = text[: text.rindex(_OPEN_END.strip())]
        return opened if _OPEN_END in text else opened.rstrip()

    def _encode(self, text: str, with_start: bool = True) -> np.ndarray:
        """Returns a text's ids, after the start token if the tokenizer adds one and the text has none."""
        (ids,) = self._tokenizer.vocabulary.encode_marked([text])
        if with_start and ids[:1].tolist() != [self._tokenizer.start_id]:
            return np.insert(ids, 0, self._tokenizer.vocabulary.frame.start_ids)
        return ids

    def _pair(self, context: str, continuation: str) -> Request:
        if context:  # Spaces at its end belong to the continuation's first token.
            before = self._ids(context.rstrip())
            after = self._encode(context + continuation)[len(before) :]
        else:
            ids = self._encode(continuation, with_start=False)
            before, after = self._start, ids[1:] if ids[:1].tolist() == [self._tokenizer.start_id] else ids
        if not len(after):
            raise ConfigError(f"The continuation {continuation!r:.40} adds no token to its context. Mend the item.")
        room = self._limit + 1 - len(after)
        if room < 1:
            raise ConfigError(
                f"A continuation has {len(after):,} tokens, and the model's context has {self._limit:,}. "
                "Choose a task with shorter answers."
            )
        before = before if len(before) else self._start
        return Request("loglikelihood", [(before[-room:], after.copy())], is_truncated=len(before) > room)

    def _windows(self, text: str) -> Request:
        utils = lm_eval("utils")
        windows = utils.get_rolling_token_windows(self._encode(text).tolist(), self._tokenizer.start_id, self._limit, 1)
        disjoint = map(utils.make_disjoint_window, windows)
        pairs = [(np.array(before, np.int32), np.array(after, np.int32)) for before, after in disjoint]
        return Request("loglikelihood_rolling", pairs)

    def _prompt(self, context: str, keywords: Mapping[str, Any]) -> Request:
        options = _options(keywords)
        room = self._limit - options.num_tokens
        if room < 1:
            raise ConfigError(
                f"An answer may have {options.num_tokens:,} tokens, which leaves no room for a prompt in the model's "
                f"context of {self._limit:,}. Lower max_gen_toks under the task's generation_kwargs."
            )
        ids = self._encode(context)
        ids = ids if len(ids) else self._start
        return Request("generate_until", [(ids[-room:], ids[:0])], options, is_truncated=len(ids) > room)


def _options(keywords: Mapping[str, Any]) -> Options:
    given = dict(lm_eval("models.utils").normalize_gen_kwargs(keywords))
    stop = tuple(text for text in given.pop("until") if text)
    max_tokens, temperature = given.pop("max_gen_toks"), given.pop("temperature", 1.0)
    does_sample, top_k, top_p = given.pop("do_sample"), given.pop("top_k", None), given.pop("top_p", None)
    for name, value in given.items():
        if value is not None and value != _NEUTRAL.get(name):
            raise ConfigError(f"Rebec cannot generate with {name}={value!r:.40}. Remove it from generation_kwargs.")
    if does_sample and temperature:
        return Options(max_tokens, temperature, top_k or None, top_p, stop=stop)
    return Options(max_tokens, stop=stop)


def fingerprint(requests: Sequence[Request]) -> str:
    """Returns a hash of all that the model is asked."""
    digest = hashlib.sha256()
    for kind, pairs, options, _ in requests:
        digest.update(repr((kind, options, [(len(before), len(after)) for before, after in pairs])).encode())
        for pair in pairs:
            digest.update(np.concatenate(pair, dtype=np.int32).tobytes())
    return digest.hexdigest()


def respond(model: Model, requests: Sequence[Request], is_chat: bool) -> list[Any]:
    """Returns the model's response to each request, in the form that lm-eval's tasks take."""
    responses: list[Any] = [None] * len(requests)
    by_options = collections.defaultdict[Options | None, list[int]](list)
    for index, request in enumerate(requests):
        by_options[request.options].append(index)

    scored = by_options.pop(None, [])
    scores = iter(model.scores(pair for index in scored for pair in requests[index].pairs))
    for index in scored:
        own = [next(scores) for _ in requests[index].pairs]
        logprob = float(sum(score.logprob for score in own))
        check_finite(logprob)
        responses[index] = (logprob, own[0].is_greedy) if requests[index].kind == "loglikelihood" else logprob

    for options, indices in by_options.items():
        prompts = [Prompt(requests[index].pairs[0][0].tolist(), is_chat) for index in indices]
        for index, prompt, answer in zip(indices, prompts, model.generate(prompts, **vars(options)), strict=True):
            responses[index] = _text_alone(model.tokenizer, prompt, answer)
    return responses


def _text_alone(tokenizer: Tokenizer, prompt: Prompt, answer: Answer) -> str:
    """Returns an answer as lm-eval decodes it: without its prompt, so that SentencePiece drops its leading space."""
    if prompt.is_chat:  # Such an answer was decoded alone already.
        return answer.text
    in_place, alone = tokenizer.decode_after(prompt.ids[-8:], answer.ids), tokenizer.decode(answer.ids)
    return answer.text.removeprefix(" ") if in_place == f" {alone}" else answer.text

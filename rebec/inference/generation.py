"""Writes the answers to many prompts at once. Whenever a text ends, its slot goes to the next prompt."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from flax.typing import VariableDict

from rebec.data import chat
from rebec.data.tokenizers import Tokenizer
from rebec.inference import slots
from rebec.inference.answers import Answer, Draft, Options, Prompt, Stop, check_finite
from rebec.inference.decoder import Decoder, Rows
from rebec.inference.sampling import Sampler
from rebec.inference.slots import Slots, Span

# The cache reserves this many positions ahead of all texts together, and at least so many for each. Every token attends
# over the whole cache, so more would cost time, and fewer would compile more lengths.
_ROOM = 1024
_ROOM_FOR_EACH = 64


class Writer:
    """Generates with one set of options. `positions` is the most tokens that the model may read.

    Without a tokenizer, answers have ids and no text.
    """

    def __init__(
        self, decoder: Decoder, variables: VariableDict, tokenizer: Tokenizer | None, positions: int, options: Options
    ) -> None:
        self._decoder = decoder
        self._variables = variables
        self._tokenizer = tokenizer
        self._positions = positions
        self._options = options

    def continue_texts(self, prompts: Sequence[Prompt]) -> Iterator[Draft]:
        """Yields each answer every time that it has grown. Its `stop` is set the last time."""
        drafts = self._drafts(prompts)
        yield from [draft for draft in drafts if self._finish_if_full(draft)]
        # With the shortest prompts first, the cache is no longer than they need.
        waiting = collections.deque(sorted((draft for draft in drafts if not draft.stop), key=lambda x: x.length))
        if not waiting:
            return
        sampler = self._sampler()
        cache = Slots(self._decoder, self._variables, self._num_slots(waiting))
        active: dict[int, Draft] = {}  # By slot.
        while waiting or active:
            free = [slot for slot in range(cache.shape.slots) if slot not in active]
            admitted = {slot: waiting.popleft() for slot in free[: len(waiting)]}
            active |= admitted
            self._reserve(cache, active.values())
            if self._decoder.uses_cache:
                limits = self._decoder.layout.limits
                outgrown = {slot: draft for slot, draft in active.items() if draft.length - 1 in limits}
                cache.fill([_span(slot, draft, with_last=False) for slot, draft in (admitted | outgrown).items()])
                tokens, logprobs = cache.write(self._rows(active, cache), sampler, self._steps(active.values(), cache))
            else:
                tokens, logprobs = self._next_without_cache(active[0], cache, sampler)
            for slot, draft in list(active.items()):
                for token, logprob in zip(tokens[:, slot].tolist(), logprobs[:, slot].tolist(), strict=True):
                    if not draft.stop:
                        draft.add(token, logprob)
                if draft.stop or self._finish_if_full(draft):
                    del active[slot]
                yield draft

    def fill_masks(self, prompts: Sequence[Prompt]) -> Iterator[Answer]:
        """Fills in all of a prompt's masks from a single forward pass, as in training."""
        mask_id, tokenizer = self._decoder.model.mask_token_id, self._tokenizer
        sampler = self._sampler(banned=(mask_id, tokenizer.end_id) if tokenizer else (mask_id,))
        cache = Slots(self._decoder, self._variables, 1)
        for index, (ids, _) in enumerate(prompts):
            cache.reserve(len(ids))
            ((_, logits),) = cache.read([Span(ids, 0, len(ids))])
            places = np.flatnonzero(np.equal(ids, mask_id)).astype(np.int32)
            for sample in range(self._options.samples):
                identity = np.tile(np.array([index, sample], np.int32), (len(places), 1))
                tokens, logprobs = jax.device_get(self._decoder.draw(logits, sampler, identity, places))
                check_finite(logprobs.sum())
                filled = np.array(ids)
                filled[places] = tokens
                text, whole = (tokenizer.decode(tokens), tokenizer.decode(filled)) if tokenizer else ("", "")
                yield Answer(text, tokens.tolist(), "end", logprobs.tolist(), whole)

    def _drafts(self, prompts: Sequence[Prompt]) -> list[Draft]:
        stops = {is_chat: self._stops(is_chat) for is_chat in {prompt.is_chat for prompt in prompts}}
        repeated = [prompt for prompt in prompts for _ in range(self._options.samples)]
        return [Draft(index, prompt, self._tokenizer, *stops[prompt.is_chat]) for index, prompt in enumerate(repeated)]

    def _stops(self, is_chat: bool) -> tuple[dict[int, Stop], dict[str, Stop]]:
        """Returns the ids and the strings that end a text. A special token has no text, so its id must end it."""
        if self._tokenizer is None:
            return {}, {}
        special = self._tokenizer.vocabulary.special
        ids: dict[int, Stop] = {special[text]: "stop" for text in self._options.stop if text in special}
        texts: dict[str, Stop] = {text: "stop" for text in self._options.stop if text not in special}
        ids |= dict.fromkeys(chat.stop_ids(self._tokenizer, is_chat), "end")
        texts |= dict.fromkeys(chat.stop_texts(self._tokenizer, is_chat), "end")
        return ids, texts

    def _sampler(self, banned: Iterable[int] = ()) -> Sampler:
        """Returns a sampler over the ids that both the model and the tokenizer know."""
        options = self._options
        ids = np.arange(self._decoder.layout.num_logits)
        known, masks = self._decoder.model.vocab_limit or len(ids), []
        if self._tokenizer:
            known = min(known, self._tokenizer.vocab_size)
            masks = [] if self._tokenizer.mask_id is None else [self._tokenizer.mask_id]
        return Sampler(
            allowed=(ids < known) & ~np.isin(ids, [*masks, *banned]),
            temperature=np.float32(min(options.temperature, 1e30)),
            top_k=np.int32(min(options.top_k or 0, known)),
            top_p=np.float32(1 if options.top_p is None else options.top_p),
            seed=np.uint32(options.seed),
        )

    def _last_length(self, draft: Draft) -> int:
        """Returns the most positions that a text can take up. Its last token needs none."""
        return min(len(draft.prompt.ids) + self._options.num_tokens - 1, self._positions)

    def _finish_if_full(self, draft: Draft) -> bool:
        if draft.length > self._last_length(draft):
            draft.stop = "max_tokens" if len(draft.ids) == self._options.num_tokens else "positions"
        return draft.stop is not None

    def _num_slots(self, drafts: Sequence[Draft]) -> int:
        if not self._decoder.uses_cache:
            return 1
        if self._options.batch_size:
            return self._options.batch_size
        choices = self._decoder.sizes.slots
        enough = next((count for count in choices if count >= len(drafts)), choices[-1])
        length = slots.bucket(self._decoder, max(map(self._last_length, drafts)))
        return slots.most_that_fit(self._decoder, self._variables, choices[: choices.index(enough) + 1], length)

    def _reserve(self, cache: Slots, drafts: Iterable[Draft]) -> None:
        room = max(_ROOM // cache.shape.slots, _ROOM_FOR_EACH)
        lengths = [(draft.length, self._last_length(draft)) for draft in drafts]
        if max(length for length, _ in lengths) > cache.shape.length:
            cache.reserve(max(min(length + room, last) for length, last in lengths))

    def _steps(self, drafts: Iterable[Draft], cache: Slots) -> int:
        """Returns how many tokens all texts can take before one is full, or must be read again from its start."""
        steps = self._decoder.sizes.steps
        for draft in drafts:
            limits = (self._last_length(draft), cache.shape.length, *self._decoder.layout.limits)
            steps = min(steps, *(limit + 1 - draft.length for limit in limits if limit >= draft.length))
        return steps

    def _rows(self, active: dict[int, Draft], cache: Slots) -> Rows:
        count = cache.shape.slots
        most_stops = max(len(draft.stop_ids) for draft in active.values())
        token, position, identity = (np.zeros(shape, np.int32) for shape in (count, count, (count, 2)))
        stop_ids = np.full((count, 16 * (most_stops // 16 + 1)), -1, np.int32)  # Each width is compiled.
        for slot, draft in active.items():
            token[slot] = (draft.ids or draft.prompt.ids)[-1]
            position[slot] = draft.length - 1
            identity[slot] = divmod(draft.index, self._options.samples)
            stop_ids[slot, : len(draft.stop_ids)] = list(draft.stop_ids)
        return Rows(token, position, np.isin(np.arange(count), list(active)), identity, stop_ids)

    def _next_without_cache(self, draft: Draft, cache: Slots, sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows({0: draft}, cache)
        ((_, logits),) = cache.read([_span(0, draft, with_last=True)])
        token, logprob = jax.device_get(self._decoder.draw(logits, sampler, rows.identity, rows.position))
        return token[None], logprob[None]


def _span(slot: int, draft: Draft, with_last: bool) -> Span:
    """Returns a text to read from its start. The compiled loop reads the last token, since it needs those logits."""
    ids = [*draft.prompt.ids, *draft.ids]
    return Span(ids if with_last else ids[:-1], slot, len(ids), len(draft.prompt.ids))

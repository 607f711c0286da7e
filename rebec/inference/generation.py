"""From logits to text: choosing tokens, and continuing a prompt. V: the model's vocabulary."""

import dataclasses
from collections.abc import Container, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from rebec.core.errors import ConfigError
from rebec.inference.decoder import Decoder


@dataclasses.dataclass
class Sampler:
    """Chooses among `ids`: by temperature, then top-k, then top-p."""

    ids: Sequence[int]
    temperature: float = 0.0  # 0: always the likeliest id.
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._ids = np.array(self.ids)
        self._random = np.random.default_rng(self.seed)

    def choose(self, logits: Float[np.ndarray, " V"]) -> int:
        scores = logits[self._ids].astype(np.float64)
        if not np.isfinite(scores.max()):
            raise ConfigError("The model's logits are not finite. Try an earlier --restore_checkpoint_step.")
        if self.temperature == 0:
            return int(self._ids[scores.argmax()])
        kept = np.argsort(-scores, kind="stable")[: self.top_k]
        mass = np.exp((scores[kept] - scores.max()) / self.temperature).cumsum()
        if self.top_p is not None:
            mass = mass[: np.searchsorted(mass, self.top_p * mass[-1]) + 1]  # The fewest ids that reach it.
        return int(self._ids[kept[np.searchsorted(mass, self._random.random() * mass[-1])]])


def continuation(
    decoder: Decoder, sampler: Sampler, prompt: Sequence[int], count: int, stop_ids: Container[int]
) -> Iterator[int]:
    """Up to `count` ids that follow the prompt. One of `stop_ids` ends them, and is left out."""
    read, ids = decoder.reader(len(prompt), len(prompt) + count - 1), list(prompt)
    while len(ids) < len(prompt) + count and (chosen := sampler.choose(read(ids))) not in stop_ids:
        ids.append(chosen)
        yield chosen

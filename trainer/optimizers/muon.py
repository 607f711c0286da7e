"""Muon, from Optax, told which weights are matrices and how each is laid out."""

import re
from collections.abc import Mapping

import optax
from optax.contrib import MuonDimensionNumbers

from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Fraction
from rebec.layers.weights import Weight
from rebec.trainer.optimizers.base import BaseOptimizer

_SEPARATE_MATRICES = ("qkv", "expert")  # A leading dimension with one of these names stacks separate matrices.
_HEADS = ("heads", "head")  # These dimensions together form one side of an attention matrix.


class Muon(BaseOptimizer):
    """Orthogonalised momentum for the hidden matrices, and Adam for embeddings, output layers and vectors."""

    beta: Fraction = 0.95
    newton_schulz_steps: Count = 5
    # The root mean square of a matrix's update. The default is close to Adam's, so one learning rate serves both.
    update_rms: Amount = 0.2
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.99
    left_to_adam: str = "softmax|logits|embed|/bias$"  # Weights whose paths match this regex also go to Adam.
    weight_decay: Amount | None = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._left_to_adam = re.compile(self.left_to_adam, re.IGNORECASE)
        except re.error as error:
            raise ConfigError(f"left_to_adam={self.left_to_adam!r} is not a regular expression: {error}.") from None

    def descent_of(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        muon = optax.contrib.muon(
            self.get_learning_rate,
            beta=self.beta,
            ns_steps=self.newton_schulz_steps,
            consistent_rms=self.update_rms,
            adam_b1=self.adam_beta1,
            adam_b2=self.adam_beta2,
            muon_weight_dimension_numbers=lambda params: {path: self._matrix_axes(weights[path]) for path in params},
        )
        return optax.chain(muon, optax.scale(-1), self.decay(lambda path: self.weight_decay))

    def _matrix_axes(self, weight: Weight) -> MuonDimensionNumbers | None:
        """Returns the axes of a weight's rows and columns, counted from the end, or None to leave it to Adam."""
        hparams = weight.hparams
        rank = len(hparams.shape)
        names = hparams.dim_names or ()
        if rank < 2 or hparams.products_per_token == 0 or self._left_to_adam.search(weight.path):
            return None
        axes = range(-rank, 0)
        if names and names[0] in _SEPARATE_MATRICES:
            axes = axes[1:]
        head_axes = [axis for axis in axes if names and names[axis] in _HEADS]
        columns = head_axes or [-1]
        rows = [axis for axis in axes if axis not in columns]
        return MuonDimensionNumbers(rows, columns)

"""Muon, from Optax, told which weights are matrices and how each is laid out."""

import re
from collections.abc import Mapping

import optax
from optax.contrib import MuonDimensionNumbers

from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Fraction
from rebec.layers.weights import Weight
from rebec.trainer.optimizers.base import BaseOptimizer

_SEPARATE_MATRICES = ("qkv", "expert")  # A leading dimension of one of these names holds several.
_HEADS = ("heads", "head")  # Together, one side of an attention matrix.


class Muon(BaseOptimizer):
    """Orthogonalised momentum for the hidden matrices, and Adam for embeddings, output layers and vectors."""

    beta: Fraction = 0.95
    newton_schulz_steps: Count = 5
    update_rms: Amount = 0.2  # Of a matrix's update. Adam's is about this, so one learning rate serves both.
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.99
    left_to_adam: str = "softmax|logits|embed|/bias$"  # A regular expression for the paths of more weights for Adam.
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
        """The axes of the rows and of the columns, counted from the end. None leaves the weight to Adam."""
        hparams = weight.hparams
        rank, names = len(hparams.shape), hparams.dim_names or ()
        if rank < 2 or hparams.products_per_token == 0 or self._left_to_adam.search(weight.path):
            return None
        axes = range(-rank + any(name in _SEPARATE_MATRICES for name in names[:1]), 0)
        columns = [axis for axis in axes if names and names[axis] in _HEADS] or [-1]
        return MuonDimensionNumbers([axis for axis in axes if axis not in columns], columns)

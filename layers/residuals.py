"""What attention, feed-forward and expert blocks share: norms, dropout and a skip connection around a branch."""

from typing import Annotated, Any, Literal

from flax import linen as nn
from jaxtyping import Array

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.core.tags import TrainingOnly
from rebec.layers.base import BaseLayer
from rebec.layers.normalizations import LayerNorm
from rebec.layers.stochastics import Dropout

NormPolicy = Literal["pre", "primer_hybrid", "post", "post_skip"]

# For each policy: where its norms stand, with the prefixes of their names.
_NORMS = {
    "pre": {"before": ""},  # x + f(norm(x))
    "primer_hybrid": {"before": "pre_", "after": "post_"},  # x + norm(f(norm(x)))
    "post": {"after": ""},  # x + norm(f(x))
    "post_skip": {"after_skip": ""},  # norm(x + f(x))
}


class ResidualBlock(BaseLayer):
    input_dims: Natural = 0
    norm_policy: NormPolicy = "pre"
    ln_tpl: Config[Any] = template_field(LayerNorm)
    residual_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    residual_droppath_prob: Annotated[Fraction, TrainingOnly] = 0.0  # Drops the branch for a whole example.

    @nn.nowrap
    def create_norms(self, stem: str = "layer_norm", output_dims: int = 0) -> None:
        if self.norm_policy not in _NORMS:
            raise ConfigError(f"{self.label}: norm_policy={self.norm_policy!r} must be one of {', '.join(_NORMS)}.")
        for where, prefix in _NORMS[self.norm_policy].items():
            dim = self.input_dims if where == "before" else output_dims or self.input_dims
            self.create_child(prefix + stem, self.ln_tpl, dim=dim)

    @nn.nowrap
    def create_residual_dropout(self, template: Config[Any]) -> None:
        self.create_child("residual_dropout", template, keep_prob=1 - self.residual_dropout_prob)
        if self.residual_droppath_prob:
            droppath = Config(Dropout, keep_prob=1 - self.residual_droppath_prob, noise_shape_broadcast_dims=(-2, -1))
            self.create_child("residual_droppath", droppath)

    @nn.nowrap
    def norm(self, where: str, x: Array, stem: str = "layer_norm") -> Array:
        """Applies the norm that the policy has at this place, if it has one."""
        prefix = _NORMS[self.norm_policy].get(where)
        return x if prefix is None else getattr(self, prefix + stem)(x)

    @nn.nowrap
    def join(self, skip: Array | None, branch: Array, stem: str = "layer_norm", weight: float = 1.0) -> Array:
        """Everything that follows the branch."""
        x = self.residual_dropout(self.norm("after", branch, stem))
        if skip is not None:
            x = self.residual_droppath(x) if self.residual_droppath_prob else x
            x = skip + (x if weight == 1 else x * weight)
        return self.norm("after_skip", x, stem)

"""What attention, feed-forward and expert blocks share: norms, dropout and a skip connection around a branch."""

from typing import Annotated, Any, Literal

from flax import linen as nn
from jaxtyping import Array, Float

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.core.tags import Shape, TrainingOnly
from rebec.layers.base import BaseLayer
from rebec.layers.normalizations import LayerNorm
from rebec.layers.stochastics import Dropout

NormPolicy = Literal["pre", "primer_hybrid", "post", "post_skip"]

NormPlace = Literal["before", "after", "after_skip"]

# For each policy, this maps the place of each norm to the prefix of that norm's name.
_NORMS: dict[str, dict[NormPlace, str]] = {
    "pre": {"before": ""},  # x + f(norm(x))
    "primer_hybrid": {"before": "pre_", "after": "post_"},  # x + norm(f(norm(x)))
    "post": {"after": ""},  # x + norm(f(x))
    "post_skip": {"after_skip": ""},  # norm(x + f(x))
}


class ResidualBlock(BaseLayer):
    """The base of blocks that compute x + f(x). A subclass writes that sum, with `norm` at each of the three places."""

    input_dims: Annotated[Natural, Shape] = 0
    norm_policy: NormPolicy = "pre"
    ln_tpl: Config[Any] = template_field(LayerNorm)
    residual_dropout_prob: Annotated[Fraction, TrainingOnly] = 0.0
    residual_droppath_prob: Annotated[Fraction, TrainingOnly] = 0.0  # Drops the branch for a whole example.

    @nn.nowrap
    def create_norms(self, stem: str = "layer_norm", output_dims: int = 0) -> None:
        """Creates the policy's norms, whose names end in `stem`. `output_dims` is the branch's width, if it differs."""
        if self.norm_policy not in _NORMS:
            raise ConfigError(f"{self.label}: norm_policy={self.norm_policy!r} must be one of {', '.join(_NORMS)}.")
        output_dims = output_dims or self.input_dims
        for place, prefix in _NORMS[self.norm_policy].items():
            dim = self.input_dims if place == "before" else output_dims
            self.create_child(prefix + stem, self.ln_tpl, dim=dim)

    @nn.nowrap
    def create_residual_dropout(self, template: Config[Any]) -> None:
        self.create_child("residual_dropout", template, keep_prob=1 - self.residual_dropout_prob)
        if self.residual_droppath_prob:
            droppath = Config(Dropout, keep_prob=1 - self.residual_droppath_prob, noise_shape_broadcast_dims=(-2, -1))
            self.create_child("residual_droppath", droppath)

    @nn.nowrap
    def norm(self, place: NormPlace, x: Float[Array, "... D"], stem: str = "layer_norm") -> Float[Array, "... D"]:
        """Applies the norm that the policy has at this place, or returns `x` unchanged if the policy has none there."""
        prefix = _NORMS[self.norm_policy].get(place)
        if prefix is None:
            return x
        return getattr(self, prefix + stem)(x)

    @nn.nowrap
    def drop_path(self, branch: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Applies stochastic depth: zeroes the branch of a whole example with probability `residual_droppath_prob`."""
        return self.residual_droppath(branch) if self.residual_droppath_prob else branch

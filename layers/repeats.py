"""One layer run several times over, each time with its own slice of stacked weights."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array

from rebec.layers import context
from rebec.layers.base import BaseLayer
from rebec.layers.checkpoint_policy import AutodiffCheckpointType, custom_policy
from rebec.layers.config import Config, template_field
from rebec.layers.errors import ConfigError
from rebec.layers.weights import StackAxis


def in_sequence(run: Callable[[Any, Array], Array], layer: nn.Module, x: Array, axis: StackAxis, policy: Any) -> Array:
    """Feeds `x` through `run(copy, x)` for each copy of `layer` along a stacking axis."""

    def step(layer: nn.Module, x: Array, index: Array) -> tuple[Array, context.Notes]:
        with context.enter(depth=context.deeper(index, axis.size)) as notes:
            return run(layer, x).astype(x.dtype), notes

    scan = nn.scan(
        nn.remat(step, policy=policy, prevent_cse=False),
        variable_axes={True: 0},
        split_rngs={True: True},
        metadata_params={nn.PARTITION_NAME: axis.mesh_axis},
        check_constancy_invariants=False,  # The check traces the body a second time.
    )
    x, notes = scan(layer, x, jnp.arange(axis.size))
    context.hand_up(notes)
    return x


class Repeat(BaseLayer):
    sub_tpl: Config[Any] = template_field(None)
    x_times: int = 0
    sublayer_name: str = "sub"
    checkpoint_policy: AutodiffCheckpointType = AutodiffCheckpointType.SAVE_NOTHING

    def setup(self) -> None:
        if self.x_times < 1:
            raise ConfigError(f"{self.label} needs x_times above 0.")
        self.create_child(self.sublayer_name, self.sub_tpl)

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        """Every copy gets the same further arguments."""
        axis = StackAxis("layer", self.x_times, *(self.weight_split_dims_mapping.wt or ()))
        context.current().survey.stacks[self.path] = [axis]
        sub, policy = getattr(self, self.sublayer_name), custom_policy(self.checkpoint_policy)
        return in_sequence(lambda layer, x: layer(x, *args, **kwargs), sub, inputs, axis, policy)

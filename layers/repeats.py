"""Runs one layer several times, each time with its own slice of stacked weights."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PyTree

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.tags import Layout
from rebec.layers import context
from rebec.layers.base import BaseLayer
from rebec.layers.checkpoint_policy import AutodiffCheckpointType, RematPolicy, custom_policy
from rebec.layers.weights import StackAxis


def with_slice(run: Callable[..., Array], index: int | Array) -> Callable[..., Array]:
    """Wraps `run(layer, ...)` so that the layer sees only slice `index` of its stacked weights.

    A stacked weight may be an array or a list of its slices.
    """

    def select(variables: PyTree) -> PyTree:
        return jax.tree.map(lambda stacked: stacked[index], variables, is_leaf=lambda x: isinstance(x, list))

    return nn.map_variables(run, True, select)


def in_sequence(
    run: Callable[[nn.Module, Array], Array], layer: nn.Module, x: Array, axis: StackAxis, policy: RematPolicy | None
) -> Array:
    """Feeds `x` through `run(copy, x)` for each copy of `layer` along a stacking axis."""
    if context.current().is_decoding:  # A compiled loop would copy each layer's weights and cache for every token.
        for index in range(axis.size):
            with context.enter(depth=context.deeper(index, axis.size)):
                x = with_slice(run, index)(layer, x).astype(x.dtype)
        return x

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
    """Runs `x_times` copies of `sub_tpl` in sequence, as a scan over their stacked weights."""

    sub_tpl: Config[Any] = template_field(None)
    x_times: int = 0
    sublayer_name: str = "sub"
    checkpoint_policy: Annotated[AutodiffCheckpointType, Layout] = AutodiffCheckpointType.SAVE_NOTHING

    supports_cache = True

    def setup(self) -> None:
        if self.x_times < 1:
            raise ConfigError(f"{self.label} needs x_times above 0.")
        self.create_child(self.sublayer_name, self.sub_tpl)

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        """Passes `inputs` through the copies in order. Every copy gets the same `args` and `kwargs`."""
        axis = StackAxis("layer", self.x_times, *(self.weight_split_dims_mapping.wt or ()))
        context.current().report.stacks[self.path] = [axis]
        sub = getattr(self, self.sublayer_name)
        policy = custom_policy(self.checkpoint_policy)
        return in_sequence(lambda layer, x: layer(x, *args, **kwargs), sub, inputs, axis, policy)

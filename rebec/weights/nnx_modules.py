"""Refuses NNX modules within a Linen model. Linen does not see their weights, which would never be trained."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import linen as nn
from flax.linen.module import InterceptorContext

from rebec.core.errors import ConfigError


@contextlib.contextmanager
def refusing_unwrapped() -> Iterator[None]:
    """Raises if a Linen module that is traced in the block holds or creates NNX weights, except through `ToLinen`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:  # A model that uses NNX has imported it by the time it is traced.
        yield
        return
    running: list[nn.Module] = []

    def refuse() -> None:
        if running and not any(isinstance(module, nnx.bridge.ToLinen) for module in running):
            raise ConfigError(
                f"{type(running[-1]).__name__} uses an NNX module, whose weights a Linen model cannot train. "
                "Wrap it, as in flax.nnx.bridge.to_linen(nnx.Linear, 4, 8), or use a Linen module."
            )

    def has_weights(value: object) -> bool:
        return isinstance(value, nnx.Module) and bool(jax.tree.leaves(nnx.state(value, nnx.Param)))

    def watch(
        call: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], method: InterceptorContext
    ) -> object:
        running.append(method.module)
        try:
            members = list(vars(method.module).values())
            leaves = jax.tree.leaves(members, is_leaf=lambda value: isinstance(value, nnx.Module))
            if any(has_weights(leaf) for leaf in leaves):
                refuse()
            return call(*args, **kwargs)
        finally:
            running.pop()

    def create(param: Any, *args: object, **kwargs: object) -> None:
        refuse()
        super(nnx.Param, param).__init__(*args, **kwargs)

    # NNX has no hook for new weights, and a module that is only a local of a compact method shows nowhere else.
    nnx.Param.__init__ = create
    try:
        with nn.intercept_methods(watch):
            yield
    finally:
        del nnx.Param.__init__

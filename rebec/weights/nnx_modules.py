"""Refuses NNX modules within a Linen model. Linen does not see their weights, which would never be trained."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
from flax import linen as nn

from rebec.core.errors import ConfigError


@contextlib.contextmanager
def refusing_bare_ones() -> Iterator[None]:
    """Watches the modules that are traced within it, for NNX weights that they hold or that their methods create."""
    if (nnx := sys.modules.get("flax.nnx")) is None:  # A model that uses it has imported it, by its first trace.
        yield
        return
    running: list[nn.Module] = []

    def refuse() -> None:
        if running and not any(isinstance(module, nnx.bridge.ToLinen) for module in running):
            raise ConfigError(
                f"{type(running[-1]).__name__} uses an NNX module, whose weights a Linen model cannot train. "
                "Wrap it, as in flax.nnx.bridge.to_linen(nnx.Linear, 4, 8), or use a Linen module."
            )

    def has_weights(value: Any) -> bool:
        return isinstance(value, nnx.Module) and bool(jax.tree.leaves(nnx.state(value, nnx.Param)))

    def watch(call: Any, args: Any, kwargs: Any, method: Any) -> Any:
        running.append(method.module)
        try:
            members = list(vars(method.module).values())
            if any(map(has_weights, jax.tree.leaves(members, lambda value: isinstance(value, nnx.Module)))):
                refuse()
            return call(*args, **kwargs)
        finally:
            running.pop()

    def create(param: Any, *args: Any, **kwargs: Any) -> None:
        refuse()
        super(nnx.Param, param).__init__(*args, **kwargs)

    # NNX has no hook for new weights, and a module that is only a local of a compact method shows nowhere else.
    nnx.Param.__init__ = create
    try:
        with nn.intercept_methods(watch):
            yield
    finally:
        del nnx.Param.__init__

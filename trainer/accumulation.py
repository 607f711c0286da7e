"""One step as several microbatches in turn, with the result of the whole batch and a share of its activations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.data.base import num_rows
from rebec.layers.models import Metrics


class Pass(NamedTuple):
    """What the model gives for one batch."""

    metrics: Metrics
    updated: Arrays  # New values of the variables that are not trained.
    grads: Arrays  # Of the mean loss.


def in_microbatches(run: Callable[[Any, Int[Array, " B"] | None], Pass], batch: Any, count: int, zeros: Arrays) -> Pass:
    """Combines `run(microbatch, its rows' places in the batch)`. `zeros` has the gradient's shapes and shardings."""
    if count == 1:
        return run(batch, None)
    rows = num_rows(batch)
    if rows % count:
        fitting = max(n for n in range(1, min(count, rows) + 1) if rows % n == 0)
        raise ConfigError(
            f"GRAD_ACCUM_STEPS={count} must divide the batch of {rows} rows: it splits BATCH_SIZE, and does not "
            f"multiply it. Set GRAD_ACCUM_STEPS={fitting}, or BATCH_SIZE={rows + -rows % count}."
        )

    def add(sums: Arrays, index: Array) -> tuple[Arrays, Any]:
        def part(x: Array) -> Array:
            """Strided, so that each device keeps the rows that it has."""
            return x.reshape(-1, count, *x.shape[1:])[:, index] if x.shape[:1] == (rows,) else x

        metrics, updated, grads = run(jax.tree.map(part, batch), part(jnp.arange(rows)))
        return {path: sums[path] + _weighed(grads[path], metrics["loss"][1]) for path in sums}, (metrics, updated)

    sums, (metrics, updated) = jax.lax.scan(add, zeros, jnp.arange(count))
    metrics = {name: _pooled(name, *pairs) for name, pairs in metrics.items()}
    grads = {path: _divided(total, metrics["loss"][1]) for path, total in sums.items()}
    return Pass(metrics, jax.tree.map(_merged, updated), grads)


def _weighed(mean: Array, weight: Array) -> Array:
    """A microbatch of padding adds nothing, even if its mean is NaN."""
    return jnp.where(weight > 0, mean * weight, 0)


def _divided(total: Array, weight: Array) -> Array:
    return total / jnp.where(weight > 0, weight, 1)


def _pooled(name: str, means: Array, weights: Array) -> tuple[Array, Array]:
    if name.startswith("num_"):  # A count, such as num_predictions.
        return means.sum(), weights.mean()
    return _divided(_weighed(means, weights).sum(), weights.sum()), weights.sum()


def _merged(values: Array) -> Array:
    """Every microbatch starts from the step's variables, so that a running mean or a counter moves once a step."""
    return values.mean(axis=0) if jnp.issubdtype(values.dtype, jnp.floating) else values[-1]

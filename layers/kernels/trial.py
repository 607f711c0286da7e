"""Checks one attention kernel against the plain one on the device at hand, and times it.

B: batch, T: length, N: heads, H: head width.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rebec.core import hardware
from rebec.layers.kernels import plain
from rebec.layers.kernels.choice import Kernel
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.masks import AttentionMask

# The largest relative errors that pass. Rounding to bfloat16 gives at most a quarter of each.
_WHOLE_ERROR = 0.02  # Over a whole array.
_LOCAL_ERROR = 0.3  # For one head at one token.
_LONGEST = 8192  # Longer rows are shortened, so that one head of the plain kernel fits in memory.
_CPU_TOKENS = 2048
_ACCELERATOR_TOKENS = 16384
_MEAN_DOCUMENT = 1024  # The mean length of a document in packed rows.
_RESULTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")


class WrongResultError(Exception):
    """A kernel's results differ from the plain kernel's, or from its own when they must repeat."""


def run(kernel: Kernel, case: Case, compiler_options: Mapping[str, Any], must_repeat: bool = False) -> float:
    """Checks a kernel's output and gradients, and returns the seconds of a forward and backward pass on packed rows.

    A wrong result raises WrongResultError. With `must_repeat`, so does a second call that is not bit-identical.
    """
    if case.length > _LONGEST:
        padding = -case.length % 128  # The shortened row needs as much padding to a whole block as the real row.
        case = case._replace(length=_LONGEST - padding)
    tokens = _CPU_TOKENS if hardware.current().platform == "cpu" else _ACCELERATOR_TOKENS
    rows = max(2, tokens // case.length)
    random = np.random.default_rng(0)
    arrays = _random_inputs(case, rows, random)
    step = jax.jit(functools.partial(_differentiate, kernel.attend, case), compiler_options=dict(compiler_options))
    reference = jax.jit(functools.partial(_differentiate, _plain_by_head, case))

    layouts = dict(_segment_layouts(rows, case.length, random))
    for layout, ids in layouts.items():
        results = jax.device_get(step(*arrays, ids))
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(reference(*(x.astype(jnp.float32) for x in arrays), ids))
        for name, actual, correct in zip(_RESULTS, results, expected, strict=True):
            _compare(np.float32(actual), correct, f"its {name} on {layout}")
        if must_repeat and not all(map(np.array_equal, results, jax.device_get(step(*arrays, ids)))):
            raise WrongResultError("it gives other bits each time, and the run is deterministic")
    return _median_seconds(functools.partial(step, *arrays, layouts["packed rows"]))


def _random_inputs(case: Case, rows: int, random: np.random.Generator) -> list[Array]:
    """Returns a query, key, value and output gradient. All are exact in bfloat16, to which devices may round them."""
    logit_scale = max(3.0, (case.cap or 0) / 5)  # Large enough that a single key matters and the cap has an effect.

    def normal(heads: int, scale: float) -> Array:
        values = scale * random.standard_normal((rows, case.length, heads, case.head_dims), np.float32)
        return jnp.asarray(values.astype(jnp.bfloat16).astype(case.dtype))

    query = normal(case.heads, logit_scale / case.head_dims**0.5)
    return [query, normal(case.kv_heads, 1.0), normal(case.kv_heads, 1.0), normal(case.heads, 1.0)]


def _segment_layouts(rows: int, length: int, random: np.random.Generator) -> Iterator[tuple[str, Int[Array, "B T"]]]:
    """Yields the name and the segment ids of each layout of rows that a kernel must get right."""

    def documents(mean_length: float) -> np.ndarray:
        return 1 + (random.random((rows, length)) < 1 / mean_length).cumsum(axis=1, dtype=np.int32)

    is_token = np.arange(length) < random.integers(length - length // 8, length + 1, (rows, 1))
    yield "packed rows", jnp.asarray(documents(min(_MEAN_DOCUMENT, length / 2)) * is_token)
    yield "whole rows", jnp.ones((rows, length), jnp.int32)
    yield "short documents", jnp.asarray(documents(64))
    yield "segments with gaps", jnp.asarray(documents(length / 8) % 3)


def _differentiate(attend: Callable[[Operands, Case], Array], case: Case, *arrays: Array) -> tuple[Array, ...]:
    query, key, value, d_output, ids = arrays
    mask = AttentionMask(ids, causal=case.causal, window=case.window)

    def output_of(query: Array, key: Array, value: Array) -> Array:
        return attend(Operands(query, key, value, mask), case)

    output, backward = jax.vjp(output_of, query, key, value)
    return output, *backward(d_output)


def _plain_by_head(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    """Runs the plain kernel on one head of one row at a time, to save memory."""
    rows, length, heads, head_dims = operands.query.shape

    @jax.checkpoint
    def one_head(arrays: tuple[Array, ...]) -> Array:
        query, key, value, ids = arrays
        return plain.attend(Operands(query, key, value, operands.mask.replace(segments=ids)), case)

    by_head = (plain.repeat_heads(x, heads).swapaxes(1, 2).reshape(-1, 1, length, 1, head_dims) for x in operands[:3])
    output = jax.lax.map(one_head, (*by_head, jnp.repeat(operands.mask.segments, heads, axis=0)[:, None]))
    return output.reshape(rows, heads, length, head_dims).swapaxes(1, 2)


def _compare(actual: Any, expected: np.ndarray, subject: str) -> None:
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    typical = max(np.sqrt(np.mean(np.square(sizes))), 1e-3)  # With one key for each query, a gradient is zero.
    whole = np.sqrt(np.mean(np.square(errors))) / typical
    local = np.max(errors / np.maximum(sizes, typical))
    if not np.isfinite(whole):
        raise WrongResultError(f"{subject} is not finite")
    if whole > _WHOLE_ERROR or local > _LOCAL_ERROR:
        raise WrongResultError(f"{subject} differs from the plain kernel's by {whole:.1%}, and by {local:.0%} at worst")


def _median_seconds(step: Callable[[], object]) -> float:
    """Returns the median time of a step, over at least three calls that take at least 0.3 s in all."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        start = time.perf_counter()
        jax.block_until_ready(step())
        times.append(time.perf_counter() - start)
    return statistics.median(times)

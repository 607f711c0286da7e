"""The blockwise kernel equals the plain one, whatever the mask, the options and the tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rebec.layers import AttentionMask, ConfigError
from rebec.layers.kernels import blockwise, plain
from rebec.layers.kernels.blockwise import Tiling
from rebec.layers.kernels.operands import Case, Operands


def results(attend, operands, case):
    """The output, and the gradient of every operand that has one."""

    def run(query, key, value, bias, dropout):
        return attend(Operands(query, key, value, operands.mask, bias, dropout), case)

    @jax.jit
    def differentiate(*arrays):
        output, backward = jax.vjp(run, *arrays)
        return output, backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))

    return jax.tree.leaves(differentiate(*operands[:3], *operands[4:]))


def random_operands(seed, length, options, dtype=np.float32):
    random = np.random.default_rng(seed)
    rows, kv_heads, groups, head_dims = random.choice([1, 2, 4]), *random.integers(1, 3, 2), random.integers(1, 9)
    keys = random.integers(1, 30) if "cross" in options else length
    heads = kv_heads * groups

    def ids(length):
        runs = (random.random((rows, length)) < 0.2).cumsum(axis=1)
        return jnp.asarray(random.choice([0, -1, 1, 7, 2**31 - 1], 30)[runs] if "gaps" in options else runs + 1)

    def pairwise(*sizes):
        return [random.choice([1, size]) for size in sizes]

    mask = AttentionMask(
        ids(length),
        key_segments=ids(keys) if "cross" in options else None,
        extra=jnp.asarray(random.random((*pairwise(rows, heads, length), keys)) < 0.5) if "extra" in options else None,
        causal="causal" in options,
        window=int(random.integers(1, 12)) if "window" in options else None,
    )
    shapes = [(rows, length, heads, head_dims), *[(rows, keys, kv_heads, head_dims)] * 2]
    bias = random.normal(size=(*pairwise(rows, heads), length, keys)).astype(dtype) if "bias" in options else None
    dropout = random.integers(0, 3, (rows, heads, length, keys)).astype(dtype) if "dropout" in options else None
    operands = Operands(*(random.normal(size=shape).astype(dtype) for shape in shapes), mask, bias, dropout)
    tiling = Tiling(int(random.choice([1, rows])), *map(int, random.integers(1, 10, 2)))
    return operands, Case.of(operands, 2.0 if "cap" in options else None, 0.5 if "sink" in options else None), tiling


OPTIONS = ["causal", "window", "gaps", "cross", "extra", "bias", "dropout", "cap", "sink"]


@settings(max_examples=14)
@example(seed=1, length=23, options=set(OPTIONS))
@example(seed=2, length=17, options={"extra", "cross", "dropout"})  # Some queries see no key.
@example(seed=3, length=29, options={"causal", "window"})
@example(seed=4, length=29, options={"window", "gaps"})
@given(seed=st.integers(0, 2**16), length=st.integers(1, 29), options=st.sets(st.sampled_from(OPTIONS)))
def test_it_equals_the_plain_kernel_on_random_masks(seed, length, options):
    operands, case, tiling = random_operands(seed, length, options)
    actual = results(functools.partial(blockwise.attend, tiling=tiling), operands, case)
    for ours, right in zip(actual, results(plain.attend, operands, case), strict=True):
        np.testing.assert_allclose(ours, right, atol=2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 0.01), (jnp.float16, 0.002)])
def test_it_keeps_a_narrow_type_and_sums_in_float32(dtype, tolerance):
    operands, case, tiling = random_operands(5, 29, {"causal", "cap"}, dtype)
    exact = operands._replace(**{name: np.float32(getattr(operands, name)) for name in ("query", "key", "value")})
    actual = results(functools.partial(blockwise.attend, tiling=tiling), operands, case)
    for ours, right in zip(actual, results(plain.attend, exact, case), strict=True):
        assert ours.dtype == dtype
        assert np.linalg.norm(np.float32(ours) - right) < tolerance * np.linalg.norm(right)


@pytest.mark.parametrize(
    ("mask", "hidden"),
    [
        (AttentionMask(jnp.ones((1, 32), int), causal=True), slice(16, 32)),
        (AttentionMask(jnp.ones((1, 32), int), window=5), slice(20, 32)),
        (AttentionMask(jnp.ones((1, 32), int), causal=True, window=5), slice(0, 8)),
        (AttentionMask(jnp.repeat(jnp.array([[1, 2, 3, 0]]), 8, axis=1)), np.r_[0:8, 16:32]),
    ],
    ids=["causality", "window", "causal window", "segments"],
)
def test_it_never_visits_a_tile_that_the_mask_rules_out(mask, hidden):
    """A weight of 0 would not hide a value that is NaN."""
    ones = jnp.ones((1, 32, 1, 2))
    operands = Operands(ones, ones, ones.at[:, hidden].set(jnp.nan), mask)
    attend = functools.partial(blockwise.attend, tiling=Tiling(1, 4, 4))
    output, d_query, *_ = results(attend, operands, Case.of(operands, None, None))
    assert np.isfinite(output[0, 12:16]).all() and np.isfinite(d_query[0, 12:16]).all()
    assert np.isnan(output).any()


def test_its_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        def total(x, ids):
            operands = Operands(x, x, x, AttentionMask(ids, causal=True))
            return blockwise.attend(operands, Case.of(operands, 50.0, None)).sum()

        shapes = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32), jax.ShapeDtypeStruct((1, length), jnp.int32)
        return jax.jit(jax.grad(total)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 8.5 * temporary_bytes(4096) < 4 * 4096 * 4096 * 8


def test_a_window_counts_the_query_itself():
    ids = jnp.ones((1, 5), int)
    assert AttentionMask(ids, causal=True, window=2).allowed()[0, 0, 2].tolist() == [0, 1, 1, 0, 0]
    assert AttentionMask(ids, window=2).allowed()[0, 0, 2].tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(ConfigError, match="window=0"):
        AttentionMask(ids, window=0)

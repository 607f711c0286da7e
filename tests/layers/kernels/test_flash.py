"""The fused kernel against plain attention. Whatever runs the kernel needs a Hopper GPU and is skipped without one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from rebec.core import hardware
from rebec.layers import AttentionMask
from rebec.layers.kernels import choice, flash
from rebec.layers.kernels.flash.blocks import STRIP, TILE, block_bounds, tiles_by_cost
from rebec.layers.kernels.operands import Case, Operands

OBSTACLE = choice.obstacle_here("pallas", Case("bfloat16", 128, 1, 1, 128, True), hardware.current())
needs_hopper = pytest.mark.skipif(OBSTACLE is not None, reason=str(OBSTACLE))


def flash_attention(query, key, value, ids, *, causal, cap):
    operands = Operands(query, key, value, AttentionMask(ids, causal=causal))
    return flash.attend(operands, Case.of(operands, cap, None))


def packed_ids(batch, length, mean_segment=200):
    """Rows of 1, 2, 3, ... that end in padding."""
    rng = np.random.default_rng(0)
    ids = 1 + (rng.random((batch, length)) < 1 / mean_segment).cumsum(1)
    return np.where(np.arange(length) < rng.integers(length * 3 // 4, length + 1, (batch, 1)), ids, 0).astype(np.int32)


def scattered_ids(batch, length):
    """Runs, long and short, of a few awkward ids that keep coming back."""
    choices = np.array([0, -1, 1, 7, 2**31 - 1, -(2**31)], np.int32)
    return np.random.default_rng(1).choice(choices, length + 2)[
        packed_ids(batch, length, 150) + np.arange(batch)[:, None]
    ]


def operands(batch, length, heads, kv_heads, head_dims, logit_scale=2.0, dtype=jnp.bfloat16):
    """The query, key, value and the output's gradient."""
    rng = np.random.default_rng(2)

    def draw(count, scale):
        return (scale * rng.standard_normal((batch, length, count, head_dims), np.float32)).astype(dtype)

    return draw(heads, logit_scale / head_dims**0.5), draw(kv_heads, 1), draw(kv_heads, 1), draw(heads, 1)


def dense_mask(ids, causal):
    same = ids[:, :, None] == ids[:, None, :]
    return same & np.tri(ids.shape[1], dtype=bool) if causal else same


def plain_attention(query, key, value, ids, *, causal, cap):
    key, value = (jnp.repeat(x, query.shape[2] // key.shape[2], axis=2) for x in (key, value))
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, precision="highest")
    logits = cap * jnp.tanh(logits / cap) if cap else logits
    weights = jax.nn.softmax(jnp.where(dense_mask(ids, causal)[:, None], logits, -jnp.inf))
    return jnp.einsum("bnts,bsnh->btnh", weights, value, precision="highest")


def output_and_gradients(attend, query, key, value, d_output, ids):
    output, backward = jax.vjp(lambda *qkv: attend(*qkv, ids), query, key, value)
    return output, *backward(d_output)


def differentiated(attend=flash_attention, **options):
    return jax.jit(functools.partial(output_and_gradients, functools.partial(attend, **options)))


def assert_identical(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(x, np.float32), np.asarray(y, np.float32))


@pytest.mark.parametrize("make_ids", [packed_ids, scattered_ids])
@pytest.mark.parametrize(("causal", "strips_are_keys"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("block", [64, 128])
def test_bounds_agree_with_the_dense_mask(make_ids, causal, strips_are_keys, block):
    ids = make_ids(8, 1024)
    mask = dense_mask(ids, causal)
    blocks = (mask.mT if strips_are_keys else mask).reshape(8, -1, STRIP, 1024 // block, block)
    bounds = block_bounds(jnp.asarray(ids), block, causal=causal, strips_are_keys=strips_are_keys)
    first, stop, whole_first, whole_stop = (np.asarray(x)[..., None] for x in bounds)
    index = np.arange(1024 // block)
    visited, unmasked = (first <= index) & (index < stop), (whole_first <= index) & (index < whole_stop)
    some, whole = blocks.any((2, 4)), blocks.all((2, 4))
    assert np.all(visited >= some)
    assert np.all(unmasked <= whole)
    if make_ids is packed_ids:  # Here no work is wasted either.
        np.testing.assert_array_equal(visited, some)
        np.testing.assert_array_equal(unmasked, whole)


def test_the_costliest_tiles_come_first():
    bounds = block_bounds(jnp.ones((1, 4 * TILE), jnp.int32), 64, causal=True, strips_are_keys=False)
    assert tiles_by_cost(bounds).tolist() == [3, 2, 1, 0]


@pytest.mark.cuda
@pytest.mark.parametrize(("head_dims", "causal", "cap"), [(128, True, 50.0), (64, False, None)])
def test_lowers_for_cuda_under_vmap(head_dims, causal, cap):
    inputs = [np.stack([x, x]) for x in (*operands(2, 200, 4, 2, head_dims), packed_ids(2, 200))]
    traced = jax.jit(jax.vmap(differentiated(causal=causal, cap=cap))).trace(*inputs)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 3


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "make_ids", "causal", "cap", "logit_scale", "dtype"),
    [
        pytest.param((4, 2048, 8, 8, 128), packed_ids, True, 50.0, 2, jnp.bfloat16, id="default"),
        pytest.param((2, 1024, 4, 4, 128), packed_ids, True, 50.0, 30, jnp.bfloat16, id="cap bites"),
        pytest.param((2, 1024, 4, 4, 64), packed_ids, False, 5.0, 10, jnp.bfloat16, id="small cap, bidirectional"),
        pytest.param((2, 512, 2, 2, 128), packed_ids, True, 200.0, 60, jnp.bfloat16, id="large cap"),
        pytest.param((8, 1024, 12, 12, 64), packed_ids, True, None, 2, jnp.bfloat16, id="no cap"),
        pytest.param((8, 1024, 12, 4, 128), packed_ids, True, None, 2, jnp.bfloat16, id="grouped heads"),
        pytest.param((3, 777, 3, 1, 128), scattered_ids, False, None, 2, jnp.bfloat16, id="odd length, any ids"),
        pytest.param((8, 999, 6, 3, 64), scattered_ids, True, 50.0, 2, jnp.bfloat16, id="causal, any ids"),
        pytest.param((1, 5, 1, 1, 64), packed_ids, False, 50.0, 2, jnp.bfloat16, id="tiny"),
        pytest.param((2, 512, 4, 4, 128), packed_ids, True, 50.0, 10, jnp.float16, id="float16"),
    ],
)
def test_matches_plain_attention_in_float32(shape, make_ids, causal, cap, logit_scale, dtype):
    inputs, ids = operands(*shape, logit_scale, dtype), make_ids(*shape[:2])
    actual = differentiated(causal=causal, cap=cap)(*inputs, ids)
    expected = differentiated(plain_attention, causal=causal, cap=cap)(*(x.astype(np.float32) for x in inputs), ids)
    errors = [np.linalg.norm(np.float32(x) - y) / np.linalg.norm(y) for x, y in zip(actual, expected, strict=True)]
    print("relative errors of the output, dq, dk and dv:", np.round(errors, 4))
    assert np.max(errors) < 1e-2


@needs_hopper
@pytest.mark.parametrize("cap", [50.0, None])
def test_editing_one_document_leaves_the_next_bit_identical(cap):
    ids = np.repeat([[1, 2]], [300, 724], axis=1).astype(np.int32)
    inputs = operands(1, 1024, 4, 4, 128)
    edited = [np.where((ids == 1)[..., None, None], x[:, ::-1] * 3, x).astype(x.dtype) for x in inputs]
    run = differentiated(causal=False, cap=cap)
    assert_identical([x[:, 300:] for x in run(*edited, ids)], [x[:, 300:] for x in run(*inputs, ids)])


@needs_hopper
def test_reruns_are_bit_identical():
    inputs = jax.device_put((*operands(4, 2048, 16, 16, 128), packed_ids(4, 2048)))
    run = differentiated(causal=True, cap=50.0)
    first = run(*inputs)
    for _ in range(50):
        assert all(jnp.array_equal(x, y) for x, y in zip(run(*inputs), first, strict=True))


@needs_hopper
def test_vmap_changes_nothing():
    inputs, ids = operands(4, 384, 4, 2, 64), packed_ids(2, 384)
    run = differentiated(causal=True, cap=50.0)
    mapped = jax.vmap(run, (0, 0, 0, 0, None))(*(x.reshape(2, 2, *x.shape[1:]) for x in inputs), ids)
    assert_identical([x.reshape(4, *x.shape[2:]) for x in mapped], run(*inputs, np.tile(ids, (2, 1))))


@needs_hopper
def test_scan_checkpoint_and_shard_map_change_nothing():
    attend = functools.partial(flash_attention, causal=True, cap=50.0)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)

    def scanned(*stacks):
        return jax.lax.scan(jax.checkpoint(lambda _, layer: (None, sharded(*layer))), None, stacks)[1]

    inputs = (*operands(6, 256, 2, 2, 128), packed_ids(6, 256))
    stacked = differentiated(scanned)(*(x.reshape(3, 2, *x.shape[1:]) for x in inputs))
    assert_identical([x.reshape(6, *x.shape[2:]) for x in stacked], differentiated(attend)(*inputs))

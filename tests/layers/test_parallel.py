"""Each parallel layer against one device: shard shapes, collectives, outputs and all gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import rebec
from rebec import Config, ConfigError, layers
from rebec.layers import AttentionMask
from rebec.layers.kernels import attention
from rebec.layers.kernels.operands import Operands
from rebec.planning import collectives
from rebec.weights import inventory
from support import assert_close, mesh, nested

BATCH = ("replica", "data")
RANDOM = np.random.default_rng(0)


class Pair(rebec.BaseLayer):
    modes: tuple = ()

    def setup(self):
        self.create_child("up", Config(layers.ParallelLinear, input_dims=12, output_dims=24, parallel=self.modes[0]))
        self.create_child("down", Config(layers.ParallelLinear, input_dims=24, output_dims=12, parallel=self.modes[1]))

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


def against_one_device(layer, devices, x_spec):
    """Returns each weight's shape on a device, and the collectives forward and then with the input's gradient."""
    x = RANDOM.standard_normal((12, 3, 12), np.float32)
    with jax.set_mesh(devices):
        weights = inventory.take(layer.init, x, devices.abstract_mesh).weights
    params = {path: 0.3 * RANDOM.standard_normal(w.shape, np.float32) for path, w in weights.items()}

    def forward(params, x):
        return layer.apply({"params": nested(params)}, x)

    def everything(params, x):
        output, backward = jax.vjp(forward, params, x)
        param_grads, x_grad = backward(jnp.sin(output))
        return {"output": output, "x": x_grad, **param_grads}

    expected, rows = jax.jit(everything)(params, x), NamedSharding(devices, x_spec)
    placed = {path: jax.device_put(params[path], NamedSharding(devices, w.spec)) for path, w in weights.items()}
    with jax.set_mesh(devices):
        arguments = placed, jax.device_put(x, rows)
        assert_close(jax.jit(everything)(*arguments), expected, atol=3e-5)
        programs = forward, lambda *both: everything(*both)["x"]
        counts = [collectives.count(jax.jit(fn, out_shardings=rows).lower(*arguments).compile()) for fn in programs]
    return {path: array.addressable_shards[0].data.shape for path, array in placed.items()}, *counts


def test_data_parallel_layers_exchange_nothing():
    shapes, forward, both = against_one_device(Pair(modes=("data", "data")), mesh(2, 2, 1), P(BATCH))
    assert (shapes["up/w"], forward, both) == ((12, 24), {}, {})


def test_a_column_and_row_pair_costs_one_all_reduce_each_way():
    shapes, forward, both = against_one_device(Pair(modes=("col", "row")), mesh(2, 1, 4), P(BATCH))
    assert shapes == {"up/w": (12, 6), "up/b": (6,), "down/w": (6, 12), "down/b": (12,)}
    assert (forward, both) == ({"all-reduce": 1}, {"all-reduce": 2})


def test_3d_layers_gather_multiply_and_scatter():
    pair = Pair(modes=("3d", "3d_back"))
    shapes, forward, both = against_one_device(pair, mesh(2, 2, 2), P(("replica", "mdl"), None, "data"))
    assert shapes == {"up/w": (6, 6), "up/b": (6,), "down/w": (12, 3), "down/b": (3,)}
    assert forward == {"all-gather": 6, "reduce-scatter": 2}  # Input, weight and bias, for each layer.
    assert set(both) == {"all-gather", "reduce-scatter"} and both["reduce-scatter"] == 4


def test_3d_layers_on_a_mesh_that_is_no_cube():
    pair = Pair(modes=("3d", "3d_back"))
    shapes, forward, _ = against_one_device(pair, mesh(1, 2, 3), P(("replica", "mdl"), None, "data"))
    assert (shapes["up/w"], shapes["down/w"], forward["reduce-scatter"]) == ((6, 8), (8, 6), 2)


def test_3d_refuses_an_uneven_size():
    layer = layers.ParallelLinear(input_dims=12, output_dims=10, parallel="3d")
    with jax.set_mesh(mesh(2, 2, 2)), pytest.raises(ConfigError, match="dimension of 10 that is split 4 ways"):
        jax.eval_shape(layer.init, jax.random.key(0), np.ones((8, 12), np.float32))


@pytest.mark.parametrize(
    ("shape", "wt", "out", "held", "expected"),
    [
        ((1, 2, 4), ["mdl"], [BATCH, None, "mdl"], 3, {"all-reduce": 2}),
        ((2, 2, 2), [("data", "replica")], [("replica", "mdl"), None, "data"], 3, {"all-gather": 2, "all-reduce": 2}),
    ],
)
def test_a_norm_split_over_its_features(shape, wt, out, held, expected):
    norm = Config(layers.LayerNorm, dim=12)
    norm.weight_split_dims_mapping.wt, norm.activation_split_dims_mapping.out = wt, out
    shapes, forward, _ = against_one_device(rebec.instantiate(norm), mesh(*shape), P(*out))
    assert (shapes, forward) == ({"scale": (held,), "bias": (held,)}, expected)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_bias_can_be_returned_instead_of_added(has_bias):
    layer = layers.ParallelLinear(input_dims=2, output_dims=2, skip_bias_add=True, has_bias=has_bias)
    product, bias = layer.apply({"params": {"w": np.eye(2), "b": np.ones(2)}}, np.array([[3.0, 4.0]]))
    assert product.tolist() == [[3, 4]]
    assert bias.tolist() == [1, 1] if has_bias else bias is None


def test_an_unknown_mode_is_refused():
    with pytest.raises(ConfigError, match="'column' must be one of data, col"):
        layers.ParallelLinear(parallel="column")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "bias_rows", "in_pipeline", "expected"),
    [
        (8, 8, 4, False, {}),
        (8, 4, 4, False, {}),
        (8, 8, 1, False, {"all-reduce": 1}),  # The gradient of a bias that all rows share.
        (8, 1, 4, False, {"all-reduce": 2}),  # Those of a key and a value that all heads share.
        (8, 2, 4, False, None),  # The mesh does not divide the key heads,
        (6, 3, 4, False, None),  # or even the query heads.
        (8, 4, 4, True, {}),
    ],
)
def test_attention_splits_rows_and_heads_alike(heads, kv_heads, bias_rows, in_pipeline, expected):
    devices = mesh(2, 2, 2, names=("stage", "data", "mdl")) if in_pipeline else mesh(2, 4, names=("data", "mdl"))
    stages, on_stages = ((2,), ("stage",)) if in_pipeline else ((), ())

    def placed(shape, *spec):
        spec = rebec.core.sharding.fit_spec(P(*on_stages, *spec), (*stages, *shape), devices)
        return jax.device_put(RANDOM.standard_normal((*stages, *shape), np.float32), NamedSharding(devices, spec))

    arrays = [placed((4, 5, n, 3), "data", None, "mdl", None) for n in (heads, kv_heads, kv_heads)]
    arrays += [placed((rows, heads, 5, 5), "data", "mdl", None, None) for rows in (bias_rows, 4)]
    mask = AttentionMask(np.array([[1, 1, 2, 2, 2]] * 4), extra=RANDOM.random((1, 1, 5, 5)) < 0.9, causal=True)

    def attend(query, key, value, bias, dropout):
        operands = Operands(query, key, value, mask, bias, dropout)
        return attention.attend(operands, cap=2.0, batch_axes="data", head_axes="mdl")

    def everything(*arrays):
        axis = "stage" if in_pipeline and not jax.sharding.get_abstract_mesh().empty else None
        fn = jax.vmap(jax.checkpoint(lambda *x: attend(*x)), spmd_axis_name=axis) if in_pipeline else attend
        output, backward = jax.vjp(fn, *arrays)
        return dict(enumerate((output, *backward(jnp.sin(output)))))

    on_one_device = jax.jit(everything)(*jax.device_get(arrays))
    with jax.set_mesh(devices):
        shardings = dict(enumerate(array.sharding for array in (arrays[0], *arrays)))
        compiled = jax.jit(everything, out_shardings=shardings).lower(*arrays).compile()
        assert_close(compiled(*arrays), on_one_device, atol=2e-5)
    assert expected is None or collectives.count(compiled) == expected


@pytest.mark.parametrize(("sizes", "wt"), [((64, 256), ["data", "mdl"]), ((256, 64), ["mdl", "data"])])
def test_few_rows_stay_in_order_on_a_mesh_of_three_axes(sizes, wt):
    rows = P(("replica", "data"), "mdl")
    config = layers.Linear.config(input_dims=sizes[0], output_dims=sizes[1])
    config.weight_split_dims_mapping.wt = wt
    config.activation_split_dims_mapping.out = list(rows)
    linear = layers.instantiate(config)
    x, w, cotangent = (RANDOM.standard_normal(shape, np.float32) for shape in [(32, sizes[0]), sizes, (32, sizes[1])])

    @jax.jit
    def both_passes(x, w):
        y, backward = jax.vjp(
            lambda x, w: linear.apply({"params": {"w": w}}, jax.lax.with_sharding_constraint(x, rows)), x, w
        )
        return y, *backward(cotangent)

    with jax.set_mesh(mesh(2, 2, 2)):
        found = both_passes(jax.device_put(x, rows), jax.device_put(w, P(*wt)))
    for each, expected in zip(found, (x @ w, cotangent @ w.T, x.T @ cotangent), strict=True):
        np.testing.assert_allclose(each, expected, atol=1e-3)

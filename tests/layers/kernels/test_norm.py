"""The norms' backward pass for a GPU, against autodiff in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rebec import layers
from rebec.core import hardware


@pytest.mark.parametrize("norm", [layers.LayerNorm, layers.RmsNorm])
@pytest.mark.parametrize(("dtype", "mean", "tolerance"), [(jnp.bfloat16, 20, 1e-2), (jnp.float32, 1000, 1e-3)])
def test_the_gradients_on_a_gpu(monkeypatch, norm, dtype, mean, tolerance):
    random = np.random.default_rng(0)
    x, grad = random.standard_normal((2, 3, 5, 64)).astype(dtype)
    x[0] += mean
    x[1, 0] = 0  # As at a padded position.
    params = norm(dim=64).init(jax.random.key(0), x)
    params = jax.tree.map(lambda weight: random.uniform(0.5, 1.5, weight.shape).astype(np.float32), params)

    def gradients(dtype):
        layer = norm(dim=64, fprop_dtype=dtype)
        backward = jax.jit(lambda params, x, grad: jax.vjp(layer.apply, params, x)[1](grad))
        return jax.tree.leaves(backward(params, x.astype(dtype), grad.astype(dtype)))

    expected = gradients(jnp.float32)
    monkeypatch.setattr(hardware, "current", lambda: hardware.Hardware("gpu", ""))
    for found, wanted in zip(gradients(dtype), expected, strict=True):
        error = np.linalg.norm(np.float32(found) - wanted, axis=-1)
        np.testing.assert_array_less(error, tolerance * np.linalg.norm(wanted, axis=-1))

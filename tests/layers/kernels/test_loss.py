"""The fast forms of the loss's parts, against the plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from rebec import layers
from rebec.core import hardware
from rebec.layers.kernels import cross_entropy, matmul
from rebec.layers.kernels.plain import soft_cap

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("off_label", "cap", "size"), [(0, None, 500), (0.02, 60, 90), (0, 60, -200), (0, 200, 200)])
def test_cross_entropy_and_its_gradient(monkeypatch, platform, off_label, cap, size):
    monkeypatch.setattr(hardware, "current", lambda: hardware.Hardware(platform, ""))
    logits = np.float32(size * RANDOM.uniform(0.9, 1, (5, 7)))
    labels, weights = np.array([0, 6, 3, -1, 7]), RANDOM.random(5, np.float32)  # The last two are no classes.
    targets = np.where(np.arange(7) == labels[:, None], 1 - 6 * off_label, off_label)

    def with_gradient(loss):
        return jax.jit(lambda x: (loss(x), jax.grad(lambda x: weights @ loss(x))(x)))(logits)

    found = with_gradient(lambda x: cross_entropy.cross_entropy(x, labels, off_label, cap))
    expected = with_gradient(lambda x: -jnp.sum(targets * jax.nn.log_softmax(soft_cap(x, cap)), axis=-1))
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-5, atol=1e-5)


def test_the_gpus_one_pass_takes_split_classes_and_banned_ones(monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.Hardware("gpu", ""))
    logits, labels = 50 * RANDOM.standard_normal((2, 64), np.float32), np.array([40, 63])
    logits[0, :33] = -np.inf
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("data", "mdl"))
    split = jax.device_put(logits, jax.NamedSharding(mesh, jax.P("data", "mdl")))
    loss, grad = jax.jit(jax.value_and_grad(lambda x: cross_entropy.cross_entropy(x, labels, 0, None).sum()))(split)
    np.testing.assert_allclose(loss, -special.log_softmax(logits, -1)[[0, 1], labels].sum(), rtol=1e-6)
    np.testing.assert_allclose(grad, special.softmax(logits, -1) - np.eye(64)[labels], atol=1e-6)


def test_a_subclass_may_exceed_the_cap():
    class Sharpened(layers.FullSoftmax):
        def get_logits(self, inputs):
            return 1000 * super().get_logits(inputs)

    softmax, x = Sharpened(input_dims=4, num_classes=7, soft_cap_logits=2.0), RANDOM.standard_normal((1, 3, 4))
    output, _ = jax.jit(softmax.init_with_output)(jax.random.key(0), x, np.ones((1, 3, 1)), np.zeros((1, 3, 1), int))
    assert output.logits.max() > 100
    np.testing.assert_allclose(output.total_xent, -output.log_probs[..., 0].sum(), rtol=1e-5)


@pytest.mark.parametrize("classes", [256, 300])
def test_argmax_takes_the_first_of_the_largest(classes):
    logits = np.float32(RANDOM.integers(-200, -100, (2, 9, classes)))
    logits[0, 0, -1], logits[0, 1] = -1, -np.inf
    np.testing.assert_array_equal(jax.jit(cross_entropy.argmax)(logits), logits.argmax(axis=-1))


def test_the_derivatives_of_a_widening_matmul():
    x, w, g = (RANDOM.standard_normal(shape, np.float32) for shape in [(2, 3, 4), (4, 64), (2, 3, 64)])

    def derivatives(multiply):
        return jax.jit(lambda: (*jax.vjp(multiply, x, w)[1](g), *jax.jvp(multiply, (x, w), (x * x, w * w))))()

    for found, expected in zip(derivatives(matmul.matmul), derivatives(jnp.matmul), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_tied_table_is_neither_transposed_nor_streamed_for_a_short_batch():
    softmax = layers.SharedEmbeddingSoftmax(input_dims=576, num_classes=49152)
    ids = np.zeros((2, 256), int)

    def loss(softmax, ids):
        return softmax(softmax.emb_lookup(ids), jnp.ones((2, 256, 1)), ids[..., None]).avg_xent

    params = jax.eval_shape(lambda: softmax.init(jax.random.key(0), ids, method=loss))
    step = jax.jit(jax.grad(lambda params, ids: softmax.apply(params, ids, method=loss))).lower(params, ids).compile()
    assert "f32[512,49152]" in step.as_text()
    assert "f32[49152,576]" not in step.as_text()

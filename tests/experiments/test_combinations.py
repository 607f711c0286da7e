"""Knobs combine: any mix gives the same loss and gradients when repeated, pipelined and split as when unrolled."""

import jax
import numpy as np
import pytest

from rebec import experiments
from rebec.resolving.resolve import resolve
from support import SMALL, assert_close, experiment, restack

CHOICES = {
    "NORM_POLICY": ["pre", "primer_hybrid", "post", "post_skip"],
    "ACTIVATION_CLS": ["GELU", "SiLU", "SquaredReLU"],
    "SHARDING": ["1d", "2d", "3d"],
    "DROPOUT_PROB": [0.0, 0.1],
    "positions": ["RELATIVE_BIAS", "USE_ROTARY_POSITION_EMB"],
}
SWITCHES = ["USE_GATED_ACTIVATION", "SEPARATE_EMBEDDING", "TRAINABLE_POSITION_EMB", "ENABLE_DCONV", "COMBINE_QKV"]
PIPELINE_SWITCHES = ["USE_REPEATED_LAYER", "STREAM_IO", "PIPELINE_BROADCAST_INPUTS"]


def loss_and_gradients(base, shape, **knobs):
    job = resolve(experiment(base, **knobs)).job.on_mesh(shape)
    batch = job.open_input(job.train_input).get_next()
    program = job.program(batch)
    grads, _, metrics = jax.device_get(jax.jit(program.gradients)(program.initial_state(), program.model.put(batch)))
    return program.weights, float(metrics["loss"]), grads


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_random_mix(text_file, seed):
    random = np.random.default_rng(seed)
    knobs = {name: options[(seed + index) % len(options)] for index, (name, options) in enumerate(CHOICES.items())}
    knobs |= {knobs.pop("positions"): True, **{name: random.random() < 0.6 for name in SWITCHES}}
    knobs = SMALL | {"NUM_LAYERS": 2, "ICI_MESH_SHAPE": None, "TRAIN_DATA": text_file} | knobs
    weights, loss, grads = loss_and_gradients(experiments.TinyLm, (1, 1, 1), **knobs)

    knobs |= {name: random.random() < 0.5 for name in PIPELINE_SWITCHES}
    _, split_loss, split_grads = loss_and_gradients(experiments.TinyPipelineLm, (2, 1, 2, 2), **knobs)
    assert split_loss == pytest.approx(loss, rel=1e-5)
    assert_close(restack(split_grads, weights), grads, atol=1e-5)

"""A mix of knobs gives the same loss and gradients when repeated, pipelined and split as when unrolled."""

import jax
import pytest

from rebec import experiments
from rebec.resolving.resolve import resolve
from support import SMALL, assert_close, experiment, restack

# Each mix takes its own column, so that every value is tried. The default, pre-norm, is in the other tests of layouts.
MIXES = {
    "SHARDING": ("1d", "2d", "3d"),
    "NORM_POLICY": ("post_skip", "post", "primer_hybrid"),
    "ACTIVATION_CLS": ("GELU", "SiLU", "SquaredReLU"),
    "DROPOUT_PROB": (0.0, 0.1, 0.0),
    "RELATIVE_BIAS": (False, True, False),
    "USE_ROTARY_POSITION_EMB": (False, False, True),
    "TRAINABLE_POSITION_EMB": (True, False, False),
    "USE_GATED_ACTIVATION": (False, True, True),
    "SEPARATE_EMBEDDING": (True, False, True),
    "ENABLE_DCONV": (False, False, True),
    "COMBINE_QKV": (True, True, False),
}
PIPELINE_MIXES = {
    "USE_REPEATED_LAYER": (False, True, False),
    "STREAM_IO": (False, True, True),
    "PIPELINE_BROADCAST_INPUTS": (True, False, True),
}


def loss_and_gradients(base, shape, **knobs):
    job = resolve(experiment(base, **knobs)).job.on_mesh(shape)
    batch = job.open_input(job.train_input).get_next()
    program = job.program(batch)
    grads, _, metrics = jax.device_get(jax.jit(program.gradients)(program.initial_state(), program.model.put(batch)))
    return program.weights, float(metrics["loss"]), grads


@pytest.mark.slow
@pytest.mark.parametrize("mix", range(3), ids=MIXES["SHARDING"])
def test_a_mix_of_knobs(text_file, mix):
    knobs = SMALL | {"NUM_LAYERS": 2, "ICI_MESH_SHAPE": None, "TRAIN_DATA": text_file}
    knobs |= {name: values[mix] for name, values in MIXES.items()}
    weights, loss, grads = loss_and_gradients(experiments.TinyLm, (1, 1, 1), **knobs)

    knobs |= {name: values[mix] for name, values in PIPELINE_MIXES.items()}
    _, split_loss, split_grads = loss_and_gradients(experiments.TinyPipelineLm, (2, 1, 2, 2), **knobs)
    assert split_loss == pytest.approx(loss, rel=1e-5)
    assert_close(restack(split_grads, weights), grads, atol=1e-5)

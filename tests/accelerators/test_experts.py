"""Dropless experts compile for a GPU that this machine lacks."""

import re

import absent_devices
import pytest

from rebec import experiments
from support import experiment

pytestmark = pytest.mark.cuda


def test_experts_take_the_memory_of_the_chosen_ones_and_travel_in_bfloat16():
    knobs = {"NUM_LAYERS": 1, "VOCAB_SIZE": 512, "BATCH_SIZE": 16, "MAX_SEQ_LEN": 2048, "ICI_MESH_SHAPE": [1, 2, 2]}
    step = absent_devices.compile_step(experiment(experiments.Mixtral, **knobs, NUM_EXPERTS=32), "h100", 4)
    tokens = 16 * 2048 // 2  # On each device.
    assert step.temporary_bytes < 32 * 2 * tokens * 768 * 2  # `jax.lax.ragged_dot` would need this for its input alone.

    loops = re.findall(r" while\(.*ff_layer.*", step.hlo)
    assert len(loops) == 6 and all("known_trip_count" in loop for loop in loops)  # The GPU never waits for its host.
    gathered = " ".join(re.findall(r"= (.*) all-gather(?:-start)?\(", step.hlo))
    assert "bf16[32,768,1024]" in gathered and "f32[32,768,1024]" not in gathered

"""The layout never changes the run."""

import functools
import re
import subprocess
import sys
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from rebec import experiments
from rebec.core import memory
from rebec.core.mesh import Devices
from rebec.layers import base
from rebec.layers.kernels import blockwise
from rebec.planning import collectives
from rebec.resolving.resolve import resolve
from rebec.trainer.program import Program
from support import ROOT, SMALL, assert_close, experiment, restack

STEPS = 20
BASES = {"lm": experiments.TinyLm, "bert": experiments.TinyBert, "pipeline": experiments.TinyPipelineLm}
LAYER = "lm/transformer/x_layers_0"


def job_of(kind, shape, **knobs):
    knobs = SMALL | {"DROPOUT_PROB": 0.1, "LEARNING_RATE": 1e-3, "ACTIVATION_CLS": "GELU", "DECAY_END": 30} | knobs
    knobs["ICI_MESH_SHAPE"] = None
    if kind == "bert":
        del knobs["DIMS_PER_HEAD"], knobs["ICI_MESH_SHAPE"]
    job = resolve(experiment(BASES[kind], **knobs), devices=Devices(1)).job.on_mesh(shape)
    job.task_config.train.learner.optimizer.quantized_dtype = "float32"
    return job


@functools.cache
def trained(data, kind, shape, **knobs):
    job = job_of(kind, shape, TRAIN_DATA=data, **knobs)
    source = job.open_input(job.train_input)
    program = job.program(job.sample_batch())
    step = program.train_step.lower(program.abstract_state, program.abstract_batch).compile()
    state, history = program.initial_state(), []
    first = jax.tree.map(np.array, state.weights)
    for _ in range(STEPS):
        state, figures = step(state, program.model.put(source.get_next()))
        history.append([float(figures["loss"]), float(figures["grad_norm"])])
    return program, step, first, np.array(history), state.weights


def assert_same_run(run, reference):
    _, _, first, history, last = run
    program, _, expected_first, expected_history, expected_last = reference
    chex.assert_trees_all_equal(restack(first, program.weights), expected_first)
    np.testing.assert_allclose(history, expected_history, rtol=1e-5)
    assert_close(restack(jax.device_get(last), program.weights), expected_last, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "shape", "sharding", "ffn_shard", "kinds"),
    [
        pytest.param("bert", (8, 1, 1), "2d", (16, 32), {"all-reduce"}, marks=pytest.mark.slow),
        pytest.param("lm", (1, 8, 1), "2d", (2, 32), {"all-reduce", "all-gather"}, marks=pytest.mark.slow),
        ("lm", (1, 2, 4), "2d", (8, 8), {"all-reduce", "all-gather"}),
        pytest.param("bert", (1, 2, 4), "2d", (8, 8), {"all-reduce", "all-gather"}, marks=pytest.mark.slow),
        ("lm", (2, 1, 4), "1d", (16, 8), {"all-reduce"}),
        ("lm", (2, 2, 2), "3d", (8, 8), {"all-reduce", "all-gather", "reduce-scatter"}),
        pytest.param("bert", (2, 2, 2), "3d", (8, 8), {"all-gather", "reduce-scatter"}, marks=pytest.mark.slow),
    ],
)
def test_every_mesh_gives_the_same_run(text_file, kind, shape, sharding, ffn_shard, kinds):
    run = trained(text_file, kind, shape, SHARDING=sharding)
    assert_same_run(run, trained(text_file, kind, (1, 1, 1)))
    _, step, _, _, weights = run
    assert weights[f"{LAYER}/ff_layer/ffn_layer1/linear/w"].addressable_shards[0].data.shape == ffn_shard
    assert kinds <= set(collectives.count(step))
    assert ("reduce-scatter" in collectives.count(step)) == (sharding == "3d")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "knobs"),
    [
        ("lm", (1, 1, 1), {"USE_REPEATED_LAYER": True}),
        ("pipeline", (2, 1, 2, 1), {"NUM_MICROBATCHES": 4, "STREAM_IO": True, "USE_REPEATED_LAYER": True}),
        ("pipeline", (1, 1, 1, 1), {"CIRCULAR_REPEAT": 2}),
        ("pipeline", (2, 1, 2, 2), {"SHARDING": "3d", "CIRCULAR_REPEAT": 2}),
    ],
)
def test_every_form_of_the_stack_gives_the_same_run(text_file, kind, shape, knobs):
    run = trained(text_file, kind, shape, NUM_LAYERS=4, **knobs)
    assert_same_run(run, trained(text_file, "lm", (1, 1, 1), NUM_LAYERS=4))
    assert ("collective-permute" in collectives.count(run[1])) == (shape[0] > 1)


@pytest.mark.parametrize(
    ("kind", "shape", "knobs"),
    [
        ("lm", (1, 2, 4), {}),
        pytest.param("lm", (1, 1, 1), {"USE_REPEATED_LAYER": True}, marks=pytest.mark.slow),
        pytest.param("lm", (2, 1, 4), {"SHARDING": "1d"}, marks=pytest.mark.slow),
        pytest.param("bert", (2, 2, 2), {"SHARDING": "3d"}, marks=pytest.mark.slow),
        pytest.param("pipeline", (2, 1, 2, 2), {"NUM_LAYERS": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_blockwise_kernel_gives_the_plain_ones_run_on_every_mesh(text_file, kind, shape, knobs, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_TILE", (6, 200))  # So that a row of 16 has several tiles, and some padding.
    run = trained(text_file, kind, shape, ATTENTION_KERNEL="blockwise", **knobs)
    depth = {"NUM_LAYERS": 4} if kind == "pipeline" else {}
    assert_same_run(run, trained(text_file, "bert" if kind == "bert" else "lm", (1, 1, 1), **depth))
    assert "jit(_backward)" in run[1].as_text()


@pytest.mark.slow
def test_the_names_of_a_loop_change_neither_initial_weights_nor_dropout():
    def named(**names):
        job = job_of("lm", (1, 1, 1), NUM_LAYERS=2, USE_REPEATED_LAYER=True)
        job.task_config.model.lm_tpl.stacked_transformer_tpl.set(**names)
        program = job.program(job.sample_batch())
        with mock.patch.object(base, "name_hash", wraps=base.name_hash) as hashed:  # What dropout's keys come from.
            jax.eval_shape(program._train_step, program.abstract_state, program.abstract_batch)
        return program, {call.args for call in hashed.call_args_list}

    (program, keys), (usual, usual_keys) = named(repeat_layer_name="loop", sublayer_name="block"), named()
    weights, expected = program.initial_state().weights, usual.initial_state().weights
    assert "lm/transformer/loop/block/x_layers_0/self_attention/post/w" in weights and keys and keys == usual_keys
    chex.assert_trees_all_equal({path.replace("loop/block", "repeat/sub"): x for path, x in weights.items()}, expected)
    for stored in (weights, expected):
        chex.assert_trees_all_equal(restack(jax.device_get(stored), program.weights), weights)


def test_a_size_that_the_mesh_does_not_divide_still_trains(text_file):
    run = trained(text_file, "lm", (1, 2, 4), VOCAB_SIZE=259)
    assert_same_run(run, trained(text_file, "lm", (1, 1, 1), VOCAB_SIZE=259))
    (note,) = run[0].inventory.notes
    assert "259 does not split 4 ways" in note and "logits_ffn/linear/w" in note and "divides is 260" in note
    assert run[4]["lm/softmax/logits_ffn/linear/w"].addressable_shards[0].data.shape == (8, 259)


def test_in_1d_each_block_costs_one_all_reduce_each_way():
    def activations_reduced(layers):
        job = job_of("lm", (1, 1, 4), SHARDING="1d", NUM_LAYERS=layers, DROPOUT_PROB=0, MAX_SEQ_LEN=5)
        program = job.program(job.sample_batch())
        text = jax.jit(program.gradients).lower(program.abstract_state, program.abstract_batch).compile().as_text()
        results = re.findall(r"= (.*?) all-reduce\(", text)
        return sum(len(re.findall(r"f32\[(?:8,5|40),16\]", result)) for result in results)

    assert activations_reduced(2) - activations_reduced(1) == 4


def test_dropout_is_really_on(text_file):
    with_dropout, without = (trained(text_file, "lm", (1, 1, 1), **knobs)[3] for knobs in ({}, {"DROPOUT_PROB": 0}))
    assert np.abs(with_dropout - without)[:, 0].max() > 1e-2


def test_weights_and_optimizer_state_shrink_as_the_mesh_grows():
    def sizes(shape):
        job = job_of("lm", shape, MODEL_DIMS=512, HIDDEN_DIMS=2048, DIMS_PER_HEAD=64)
        state = Program(job.task, job.abstract_mesh, job.sample_batch()).abstract_state
        return np.array([memory.bytes_per_device(state.weights), memory.bytes_per_device(state.optimizer)])

    assert (sizes((1, 1, 1)) / sizes((1, 2, 4)) > 7).all()  # Not 8: vectors and factored moments are split less.


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "devices"), [("3,3,3", 27), ("1,2,3", 6)])
def test_3d_sharding_on_other_meshes(text_file, mesh, devices):
    knobs = {
        "MODEL_DIMS": 36,
        "HIDDEN_DIMS": 72,
        "DIMS_PER_HEAD": 6,
        "BATCH_SIZE": 18,
        "MAX_SEQ_LEN": 8,
        "NUM_LAYERS": 1,
    }
    flags = [f"--fdl.{name}={x}" for name, x in (knobs | {"SHARDING": "3d", "TRAIN_DATA": text_file}).items()]
    line = [sys.executable, ROOT / "main.py", "check", "--exp=TinyLm", f"--mesh={mesh}", f"--cpu_devices={devices}"]
    output = subprocess.run([*line, *flags], check=True, capture_output=True, text=True).stdout
    assert "reduce-scatter" in output and "Every mesh gives the same run." in output

"""The parts of the open decoders, as knobs that a researcher mixes."""

import functools

import jax
import numpy as np
import pytest
from scipy import special
from transformers_side import knob_flags, packed_batch

from rebec import ConfigError, experiments
from rebec.core.mesh import Devices
from rebec.experiments.open_models import matching
from rebec.inference.model import Model
from rebec.layers.kernels import blockwise
from rebec.planning import tracing
from rebec.resolving.resolve import resolve
from rebec.weights.state import StoredWeights
from support import assert_close, command, experiment, restack


class PipelinedLlama(experiments.Llama, experiments.TransformerLmSpmdPipelineAdafactor):
    pass


TINY = {"NUM_LAYERS": 4, "MODEL_DIMS": 16, "HIDDEN_DIMS": 24, "NUM_HEADS": 4, "VOCAB_SIZE": 264, "MAX_SEQ_LEN": 24}
TINY |= {"BATCH_SIZE": 8, "INIT_STDDEV": 0.3, "FPROP_DTYPE": "float32"}
# No pattern lines up with the stages, and the first layer differs from the last.
MIX = {"SLIDING_WINDOW": (3, None, 7), "ROTARY_LAYERS": (True, True, True, False), "WINDOW_ROTARY_BASE": 20.0}
MIX |= {"QK_NORM": "all_heads", "Z_LOSS": 0.1}


def job_of(shape=(1, 1, 1), **knobs):
    base = PipelinedLlama if len(shape) == 4 else experiments.Llama
    return resolve(experiment(base, **TINY | knobs), devices=Devices(1)).job.on_mesh(shape)


def packed_rows():
    return jax.tree.map(lambda x: np.tile(x, (4, 1)), packed_batch())


@functools.cache
def loss_and_gradients(shape=(1, 1, 1), **knobs):
    program = job_of(shape, **knobs).program(packed_rows())
    grads, _, metrics = jax.jit(program.gradients)(program.initial_state(), program.model.put(packed_rows()))
    return program, float(metrics["loss"]), jax.device_get(grads)


@functools.cache
def logits_and_score():
    """Those of the unrolled model."""
    program, batch = loss_and_gradients(**MIX)[0], packed_rows()
    bound = program.model

    def evaluate(weights):
        logits = bound.model.apply(bound.variables(weights), batch, method="compute_predictions").logits
        return logits, bound.scoring_pass(weights, batch)["total_loss"][0]

    return jax.device_get(jax.jit(evaluate)(program.initial_state().weights))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ((1, 2, 2), {"USE_REPEATED_LAYER": True, "ATTENTION_KERNEL": "blockwise"}),
        ((2, 1, 1, 2), {"USE_REPEATED_LAYER": True, "ATTENTION_KERNEL": "blockwise"}),
        ((1, 1, 1, 1), {"CIRCULAR_REPEAT": 2}),
    ],
    ids=["repeated", "pipelined", "circular"],
)
def test_every_form_of_the_stack_gives_each_layer_its_own_entry_of_a_pattern(shape, knobs, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_TILE", (5, 200))  # So that a window hides whole tiles.
    unrolled, expected_loss, expected_grads = loss_and_gradients(**MIX)
    program, loss, grads = loss_and_gradients(shape, **MIX, **knobs)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(restack(grads, unrolled.weights), expected_grads, atol=1e-5)

    weights = StoredWeights(program.initial_state().weights, 0, "random")
    from_the_cache = Model(program.model, lambda: weights, None, None, seed=0).logits(packed_rows().ids[0])
    np.testing.assert_allclose(from_the_cache, logits_and_score()[0][0], atol=2e-5)


@pytest.mark.slow
def test_the_z_loss_enters_training_and_no_score():
    logits, score = logits_and_score()
    z_loss = np.average(special.logsumexp(logits, axis=-1) ** 2, weights=packed_rows().weights)
    assert loss_and_gradients(**MIX)[1] == pytest.approx(score + MIX["Z_LOSS"] * z_loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 1, 1)], ids=["repeated", "pipelined"])
def test_a_pattern_of_windows_takes_memory_in_proportion_to_the_length(shape):
    length = 8192
    job = job_of(shape, **MIX, USE_REPEATED_LAYER=True, MAX_SEQ_LEN=length, BATCH_SIZE=2)
    program = job.program(job.sample_batch())
    step = jax.jit(program.gradients).lower(program.abstract_state, program.abstract_batch).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * length**2  # One head's logits, for one row.


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1, 1)], ids=["repeated", "pipelined"])
def test_a_plan_counts_each_layer_with_its_own_window(shape):
    job = job_of(shape, **MIX, USE_REPEATED_LAYER=True)
    attentions = tracing.measure(job, job.sample_batch()).attentions
    assert {attention.case.window: copies for attention, copies in attentions.items()} == {3: 2, None: 1, 7: 1}


def test_the_flops_of_a_token_leave_out_the_keys_beyond_a_window():
    def flops(window):
        job = job_of(SLIDING_WINDOW=window, USE_REPEATED_LAYER=True)
        return job.bound_model(job.sample_batch()).inventory.flops_per_token

    hidden_keys = (24 - 6) ** 2 / 2 / 24  # A triangle of pairs, shared among the row's tokens.
    one_layer = 3 * 4 * TINY["MODEL_DIMS"] * hidden_keys
    assert flops(None) - flops([6, None, None]) == pytest.approx(2 * one_layer)


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({"SLIDING_WINDOW": 0}, "SLIDING_WINDOW"),
        ({"SLIDING_WINDOW": [8, -1]}, "SLIDING_WINDOW"),
        ({"SLIDING_WINDOW": []}, "SLIDING_WINDOW=[] has no entry"),
        ({"ROTARY_LAYERS": []}, "ROTARY_LAYERS=[] has no entry"),
        ({"QK_NORM": "heads"}, "all_heads"),
        ({"Z_LOSS": -1}, "Z_LOSS"),
        ({"ROTARY_FRACTION": 0.25}, "would rotate 1"),
        ({"ROTARY_SCALING": {"rope_type": "dynamic", "factor": 2}}, "one of linear, llama3, yarn, longrope"),
        ({"ROTARY_SCALING": {"rope_type": "yarn", "factor": 2}}, "original_max_position_embeddings"),
    ],
)
def test_a_wrong_value_is_refused_by_name(knobs, words):
    outcome = command("show", "--exp=Llama", "--mesh=1,1,1", *knob_flags(**TINY | {"NUM_LAYERS": 1} | knobs))
    assert outcome.status == 2 and words in outcome.err


@pytest.mark.parametrize(
    ("name", "knobs", "words"),
    [
        ("Mistral", {"SLIDING_WINDOW": [4, 8]}, "SLIDING_WINDOW, at"),
        ("Llama", {"QK_NORM": "all_heads"}, "QK_NORM, at"),
        ("Qwen2", {"QK_NORM": True}, "QK_NORM, at"),
        ("Qwen3", {"ROTARY_LAYERS": [True, False]}, "ROTARY_LAYERS, at"),
        ("Olmo2", {"CLIP_QKV": 8}, "CLIP_QKV, at"),
        ("Gemma3", {"ATTEN_LOGIT_CAP": 50}, "ATTEN_LOGIT_CAP, at"),
        ("Gemma2", {"WINDOW_ROTARY_BASE": 50}, "WINDOW_ROTARY_BASE, at"),
        (
            "Phi3",
            {"ROTARY_FRACTION": 0.5, "ROTARY_SCALING": {"rope_type": "linear", "factor": 2}},
            "ROTARY_SCALING, at",
        ),
        ("Gemma2", {"SCALE_EMBEDDING": False}, "SCALE_EMBEDDING, at"),
        ("Gpt2", {"SLIDING_WINDOW": 8}, "SLIDING_WINDOW, at"),
    ],
)
def test_a_mix_that_no_family_has_is_not_exported(name, knobs, words):
    model = experiment(getattr(experiments, name), **knobs)
    with pytest.raises(ConfigError, match=words):
        matching.match(model.task().model, 16, experiment=type(model))

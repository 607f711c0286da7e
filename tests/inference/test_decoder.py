"""Decoding with the cache gives the logits of the plain model, which reads the whole text at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rebec
from rebec import Config, experiments, layers
from rebec.core import mesh as meshes
from rebec.inference.decoder import Decoder
from rebec.layers import cache
from rebec.layers.stacks import innermost_stack
from support import captured_log, experiment, nested

IDS = np.random.default_rng(0).integers(0, 40, 72).tolist()
PREFIX = 9
SIZES = {"NUM_LAYERS": 2, "VOCAB_SIZE": 40, "MODEL_DIMS": 16, "HIDDEN_DIMS": 16, "NUM_HEADS": 4}
SPMD = SIZES | {"DIMS_PER_HEAD": 4, "FPROP_DTYPE": jnp.float32, "ATTEN_LOGIT_CAP": 1.0, "ICI_MESH_SHAPE": [1, 1, 1]}
TABLE = {"TRAINABLE_POSITION_EMB": True, "TRAINABLE_PE_MAX_SEQ_LEN": len(IDS)}
slow = pytest.mark.slow


def task_of(base, knobs, attention=(), stack=()):
    task = experiment(base, **knobs).task()
    innermost = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).set(**dict(stack))
    innermost.transformer_layer_params_tpl.tr_atten_tpl.set(**dict(attention))
    return task


def spmd(attention=(), stack=(), **knobs):
    return task_of(experiments.TransformerLmSpmdAdafactor, SPMD | knobs, attention, stack)


def pmap(**knobs):
    return task_of(experiments.TransformerLmPmapAdam, SIZES | knobs)


def pipelined(**knobs):
    knobs = SPMD | {"NUM_LAYERS": 4, "NUM_STAGES": 2, "ICI_MESH_SHAPE": [1, 1, 1, 1]} | knobs
    return task_of(experiments.TransformerLmSpmdPipelineAdafactor, knobs)


def batch_of(ids, rows=2):
    ids, ones = np.tile(ids, (rows, 1)), np.ones((rows, len(ids)), np.float32)
    positions = np.int32(ones.cumsum(axis=1) - 1)
    packing = {
        "segment_ids": np.int32(ones),
        "segment_pos": positions,
        "inputs_indicator": np.int32(positions < PREFIX),
    }
    return rebec.NestedMap(packing, ids=ids, labels=ids, weights=ones, paddings=1 - ones)


def decoder_of(task):
    """A decoder on the task's mesh, and its random weights."""
    mesh = meshes.create(task.model.mesh_shape or [1, 1, 1], task.model.mesh_axis_names or meshes.AXIS_NAMES)
    model, random = rebec.instantiate(task).bind(mesh, batch_of(IDS, rows=8)), np.random.default_rng(1)
    weights = {path: 0.3 * random.standard_normal(w.shape, np.float32) for path, w in model.weights.items()}
    placed = jax.device_put(weights, {path: x.sharding for path, x in model.abstract_weights.items()})
    return Decoder(model, placed), nested(weights)


def plain_logits(task, params):
    model, batch = rebec.instantiate(task).model, batch_of(IDS)
    with layers.evaluating():
        return jax.jit(lambda p: model.apply({"params": p}, batch, method="compute_predictions").logits[0])(params)


def decoded_logits(decoder, first):
    """After a prompt of `first` tokens, and after each further one."""
    read = decoder.reader(first, len(IDS))
    return np.stack([read(IDS[:end]) for end in range(first, len(IDS) + 1)])


def assert_decodes_alike(task, first=66, reference=None):
    """By default the prompt takes two chunks and two single tokens."""
    decoder, params = decoder_of(task)
    expected = plain_logits(reference or task, params)[first - 1 :]
    np.testing.assert_allclose(decoded_logits(decoder, first), expected, atol=1e-4)


GROUPED = {"num_kv_heads": 2, "ln_tpl": Config(layers.RmsNorm), "attention_extra_logit": 0.0}
RARE = {"internal_enable_per_dim_scale": False, "scale_query_by_dim_per_head": True, "scale_logits_by_head_dims": True}
RARE |= {"zero_fully_masked": True, "output_proj_use_nhd_shape": True, "use_bias": True}
RARE |= {"proj_tpl": Config(layers.AttentionProjection, attention_combine_dims=True)}
OPTIONS = {
    "rotary, convolved, grouped, repeated": lambda: spmd(
        GROUPED, USE_ROTARY_POSITION_EMB=True, ENABLE_DCONV=True, COMBINE_QKV=False, USE_REPEATED_LAYER=True
    ),
    "relative bias, full table, recomputed": lambda: spmd(
        {}, {"remat": True}, RELATIVE_BIAS=True, NUM_LAYERS=1, NORM_POLICY="primer_hybrid", **TABLE
    ),
    "pmap with XL positions, unpacked": lambda: pmap(
        REL_POS_EMB_DIM=8, USE_BIAS=True, PACKED_INPUT=False, NUM_LAYERS=1, DROPOUT_PROB=0.5
    ),
}
MORE_OPTIONS = {
    "other scales and stored shapes": lambda: spmd(RARE, RELATIVE_BIAS=True, NUM_LAYERS=1),
    "pmap, repeated": lambda: pmap(USE_REPEATED_LAYER=True),
    "post norm, separate embedding": lambda: spmd(NORM_POLICY="post", SEPARATE_EMBEDDING=True, ATTEN_LOGIT_CAP=None),
    "norm after the skip, one key head": lambda: spmd({"num_kv_heads": 1}, NORM_POLICY="post_skip", COMBINE_QKV=False),
    "pipeline of repeated layers": lambda: pipelined(USE_REPEATED_LAYER=True, ICI_MESH_SHAPE=[2, 1, 2, 2]),
    "circular pipeline": lambda: pipelined(CIRCULAR_REPEAT=2, ENABLE_DCONV=True),
    "2d mesh": lambda: spmd(GROUPED, COMBINE_QKV=False, ICI_MESH_SHAPE=[1, 2, 4]),
    "3d mesh": lambda: spmd(SHARDING="3d", ICI_MESH_SHAPE=[2, 2, 2]),
}


@pytest.mark.parametrize("name", [*OPTIONS, *(pytest.param(name, marks=slow) for name in MORE_OPTIONS)])
def test_the_cache_changes_no_logit(name):
    with captured_log() as log:
        assert_decodes_alike((OPTIONS | MORE_OPTIONS)[name]())
    assert "again for each token" not in log.getvalue()


@slow
def test_no_expert_drops_a_token():
    def with_capacity(factor):
        task = spmd(stack={"num_experts": 4, "moe_layers": [0], "num_groups": 2}, NUM_LAYERS=1)
        innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).moe_layer_tpl.set(
            unadjusted_expert_capacity_factor=factor
        )
        return task

    assert_decodes_alike(with_capacity(0.5), reference=with_capacity(4.0))


def test_a_cache_that_fills_up_grows(monkeypatch):
    monkeypatch.setattr("rebec.inference.decoder._SHORTEST_ROW", 64)
    monkeypatch.setattr("rebec.inference.decoder._MOST_ROOM", 8)
    assert_decodes_alike(spmd(NUM_LAYERS=1, ENABLE_DCONV=True), first=3)


def test_two_programs_serve_all_prompts_and_write_the_cache_in_place(compilations):
    decoder, _ = decoder_of(spmd(USE_REPEATED_LAYER=True))
    passes, cached_pass = [], decoder.cached_pass

    def watched(length, variables, stored, *rest):
        before = [array.unsafe_buffer_pointer() for array in stored]
        logits, after = cached_pass(length, variables, stored, *rest)
        passes.append(len(after) == 4 and before == [array.unsafe_buffer_pointer() for array in after])
        return logits, after

    decoder.cached_pass, watched.eval_shape = watched, cached_pass.eval_shape
    for length in (1, 5, 33, 70):
        decoder.reader(length, length + 20)(IDS[:length])
    assert passes == [True] * (1 + 5 + 2 + 8)
    assert sum("cached_pass" in name for name in compilations) == 2


class Shift(layers.BaseNormalization):
    def __call__(self, inputs):
        return inputs + jnp.pad(inputs, [(0, 0), (1, 0), (0, 0)])[:, :-1]


class Double(layers.BaseNormalization):
    supports_cache = True

    def __call__(self, inputs):
        return 2 * inputs


@pytest.mark.parametrize("cls", [Shift, pytest.param(Double, marks=slow)])
def test_a_users_layer_gets_the_whole_text_unless_it_supports_the_cache(cls):
    task = spmd(NUM_LAYERS=1)
    task.model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl.ln_tpl = Config(cls)
    with captured_log() as log:
        assert_decodes_alike(task, first=3)
    assert (f"{cls.__name__} may mix positions" in log.getvalue()) == (cls is Shift)


def test_support_for_the_cache_is_inherited_only_without_new_code():
    class Narrow(layers.RmsNorm):
        epsilon: float = 1e-3

    class Mixing:
        def __call__(self, inputs):
            return inputs.cumsum(axis=1)

    class Mixed(Mixing, layers.RmsNorm):
        pass

    class Projecting(layers.FullSoftmax):
        def get_logits(self, inputs):
            return super().get_logits(inputs.cumsum(axis=1))

    assert [cache.is_supported_by(cls) for cls in (Narrow, Mixed, Projecting)] == [True, False, False]


def test_every_layer_of_a_language_model_supports_the_cache():
    shipped = [cls for cls in vars(layers).values() if isinstance(cls, type) and issubclass(cls, layers.BaseLayer)]
    lacking = {cls.__name__ for cls in shipped if not cache.is_supported_by(cls) and "Base" not in cls.__name__}
    assert lacking == {"BertModel", "ClassificationMLPModel", "MaskedLmDataAugmenter"}


@slow
def test_a_prefix_model_sees_its_whole_prompt_at_once():
    task = spmd()
    task.model.model_type = layers.LanguageModelType.PREFIX
    assert_decodes_alike(task, first=PREFIX)

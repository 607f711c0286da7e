"""Generating and scoring with the cache give the numbers of the plain model, which reads the whole text at once."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rebec
from rebec import Config, experiments, layers
from rebec.core import mesh as meshes
from rebec.data import tokenizers
from rebec.inference import decoder, generation, slots
from rebec.inference.model import Model
from rebec.layers import cache
from rebec.layers.stacks import innermost_stack
from rebec.weights.state import StoredWeights
from support import captured_log, experiment, nested

IDS = np.random.default_rng(0).integers(2, 40, 72).tolist()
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


@pytest.fixture(autouse=True)
def small_passes(monkeypatch):
    """Toy texts then take several passes, and wrap around a window's ring."""
    monkeypatch.setattr(decoder, "_CPU_SIZES", decoder.Sizes(pass_tokens=16, steps=4, slots=(1, 4)))


def model_of(task, is_live=False):
    """A model on the task's mesh, which never ends a text, and its random weights."""
    mesh = meshes.create(task.model.mesh_shape or [1, 1, 1], task.model.mesh_axis_names or meshes.AXIS_NAMES)
    bound, random = rebec.instantiate(task).bind(mesh, batch_of(IDS, rows=8)), np.random.default_rng(1)
    weights = {path: 0.3 * random.standard_normal(w.shape, np.float32) for path, w in bound.weights.items()}
    placed = jax.device_put(weights, {path: x.sharding for path, x in bound.abstract_weights.items()})
    tokenizer = copy.copy(tokenizers.load("bytes"))
    tokenizer.end_ids = []
    return Model(bound, lambda: StoredWeights(placed, 0, "random"), tokenizer, None, 0, is_live), nested(weights)


def plain_logprobs(task, params):
    """A function from (prompt, continuation) to the plain model's log-probability of each token of the second."""
    model = rebec.instantiate(task).model
    forward = jax.jit(lambda batch: model.apply({"params": params}, batch, method="compute_predictions").logits[0])

    def logprobs(prompt, continuation):
        ids = [*prompt, *continuation]
        batch = batch_of(np.pad(ids[:-1], (0, len(IDS) + 1 - len(ids))))
        is_text = np.tile(np.arange(len(IDS)) < len(ids) - 1, (2, 1))
        batch.update(segment_ids=np.int32(is_text), paddings=np.float32(~is_text))
        with layers.evaluating():
            table = np.asarray(jax.nn.log_softmax(forward(batch)))
        return table[np.arange(len(prompt) - 1, len(ids) - 1), continuation]

    return logprobs


def assert_decodes_alike(task, lengths=(61, 1, 9, 20, 33), reference=None, is_live=False):
    """There are more prompts than slots, so the last takes over a used one."""
    model, params = model_of(task, is_live)
    expected = plain_logprobs(reference or task, params)
    prompts = [IDS[index : index + length] for index, length in enumerate(lengths)]
    for prompt, answer in zip(prompts, model.generate(prompts, max_tokens=11, temperature=1), strict=True):
        assert len(answer.ids) == 11
        np.testing.assert_allclose(answer.logprobs, expected(prompt, answer.ids), atol=1e-4)
    return model, expected


def assert_scores_alike(model, expected, lengths=(1, 9, 30)):
    """Each context has several continuations, of which some take several passes, and the last has one."""
    pairs = [(IDS[:length], IDS[size : 2 * size]) for size in (1, 35, 2, 17, 1) for length in lengths]
    pairs.append((IDS[3 : 3 + lengths[-1]], IDS[:20]))
    np.testing.assert_allclose(model.score(pairs), [expected(*pair).sum() for pair in pairs], rtol=2e-5, atol=1e-4)


def llama(**knobs):
    knobs = SIZES | {"DIMS_PER_HEAD": 4, "NUM_KV_HEADS": 2, "FPROP_DTYPE": jnp.float32, "MAX_SEQ_LEN": 8} | knobs
    return task_of(experiments.Llama, {"ICI_MESH_SHAPE": [1, 1, 1]} | knobs)


GROUPED = {"num_kv_heads": 2, "ln_tpl": Config(layers.RmsNorm), "attention_extra_logit": 0.0}
RARE = {"internal_enable_per_dim_scale": False, "scale_query_by_dim_per_head": True, "scale_logits_by_head_dims": True}
RARE |= {"zero_fully_masked": True, "output_proj_use_nhd_shape": True, "use_bias": True}
RARE |= {"proj_tpl": Config(layers.AttentionProjection, attention_combine_dims=True)}
LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 24}
LONG_ROPE |= {"short_factor": [1.0, 1.5], "long_factor": [3.0, 9.0]}
OPTIONS = {
    "windows in repeated layers": lambda: llama(SLIDING_WINDOW=[5, None], USE_REPEATED_LAYER=True, QK_NORM=True),
}
MORE_OPTIONS = {
    "dropless experts": lambda: llama(NUM_EXPERTS=4, EXPERTS_PER_TOKEN=2, ICI_MESH_SHAPE=[2, 2, 2]),
    "more shards than key heads": lambda: llama(SLIDING_WINDOW=7, ICI_MESH_SHAPE=[1, 2, 4]),
    "2 x 2 x 2": lambda: llama(ICI_MESH_SHAPE=[2, 2, 2]),
    "rotary, convolved, grouped, repeated": lambda: spmd(
        GROUPED, USE_ROTARY_POSITION_EMB=True, ENABLE_DCONV=True, COMBINE_QKV=False, USE_REPEATED_LAYER=True
    ),
    "relative bias, full table, recomputed": lambda: spmd(
        {}, {"remat": True}, RELATIVE_BIAS=True, NUM_LAYERS=1, NORM_POLICY="primer_hybrid", **TABLE
    ),
    "pmap with XL positions, unpacked": lambda: pmap(
        REL_POS_EMB_DIM=8, USE_BIAS=True, PACKED_INPUT=False, NUM_LAYERS=1, DROPOUT_PROB=0.5
    ),
    "other scales and stored shapes": lambda: spmd(RARE, RELATIVE_BIAS=True, NUM_LAYERS=1),
    "post norm, separate embedding": lambda: spmd(NORM_POLICY="post", SEPARATE_EMBEDDING=True, ATTEN_LOGIT_CAP=None),
    "norm after the skip, one key head": lambda: spmd({"num_kv_heads": 1}, NORM_POLICY="post_skip", COMBINE_QKV=False),
    "pipeline of repeated layers": lambda: pipelined(USE_REPEATED_LAYER=True, ICI_MESH_SHAPE=[2, 1, 2, 2]),
    "circular pipeline": lambda: pipelined(CIRCULAR_REPEAT=2, ENABLE_DCONV=True),
    "3d mesh": lambda: spmd(SHARDING="3d", ICI_MESH_SHAPE=[2, 2, 2]),
}


@pytest.mark.parametrize("name", [*OPTIONS, *(pytest.param(name, marks=slow) for name in MORE_OPTIONS)])
def test_the_cache_changes_no_logit(name):
    with captured_log() as log:
        assert_scores_alike(*assert_decodes_alike((OPTIONS | MORE_OPTIONS)[name]()))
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


@slow
def test_a_text_that_outgrows_its_short_rotary_speeds_is_read_again():
    task = llama(ROTARY_SCALING=LONG_ROPE, NUM_LAYERS=2)
    model, params = model_of(task)
    expected = plain_logprobs(task, params)
    prompts = [IDS[:length] for length in (20, 24, 25, 30)]
    for prompt, answer in zip(prompts, model.generate(prompts, max_tokens=9, temperature=1), strict=True):
        one_by_one = [expected([*prompt, *answer.ids[:index]], [token])[0] for index, token in enumerate(answer.ids)]
        np.testing.assert_allclose(answer.logprobs, one_by_one, atol=1e-4)
    assert_scores_alike(model, expected)


@slow
def test_a_cache_that_fills_up_grows(monkeypatch):
    monkeypatch.setattr(slots, "_SHORTEST", 16)
    monkeypatch.setattr(generation, "_ROOM", 2)
    monkeypatch.setattr(generation, "_ROOM_FOR_EACH", 2)
    assert_decodes_alike(llama(SLIDING_WINDOW=[5, None], ENABLE_DCONV=True), lengths=(12, 9, 3, 10, 28), is_live=True)


def test_a_few_programs_serve_all_prompts_and_no_batch_changes_a_draw(compilations):
    model, _ = model_of(spmd(NUM_LAYERS=1))
    prompts = [IDS[:length] for length in (70, 1, 5, 33, 2, 2)]

    def texts(prompts, **options):
        return [answer.ids for answer in model.generate(prompts, **{"max_tokens": 9, "temperature": 1} | options)]

    together = texts(prompts)
    compilations.clear()
    assert texts([IDS[40:], *prompts[1:3]])[1:] == together[1:3] != texts(prompts, seed=1)[1:3]
    assert texts(prompts, max_tokens=3) == [ids[:3] for ids in together]
    assert texts(prompts, samples=2)[::2] == together != texts(prompts, samples=2)[1::2]
    assert texts(prompts, top_k=1, top_p=0.5) == texts(prompts, temperature=0)
    assert not compilations
    assert texts(prompts, batch_size=1) == together and together[4] != together[5]


@slow
def test_what_all_prompts_start_with_is_read_once(monkeypatch):
    task = llama(SLIDING_WINDOW=[5, None], ICI_MESH_SHAPE=[1, 2, 2])
    model, params = model_of(task)
    prompts = [IDS[:30] + IDS[40 : 40 + extra] for extra in (1, 4, 9, 9, 12)]
    read, arguments = [], slots._arguments
    monkeypatch.setattr(slots, "_arguments", lambda pieces, *rest: read.extend(pieces) or arguments(pieces, *rest))
    answers = model.generate(prompts, max_tokens=6, temperature=1)
    assert sum(piece.end - piece.start for piece in read) == 30 + (0 + 3 + 8 + 8) + 41  # The fifth waits for a slot.
    expected = plain_logprobs(task, params)
    for prompt, answer in zip(prompts, answers, strict=True):
        np.testing.assert_allclose(answer.logprobs, expected(prompt, answer.ids), atol=1e-4)


def test_the_cache_is_sharded_like_the_keys_and_holds_only_a_window():
    model, _ = model_of(llama(SLIDING_WINDOW=[5, None], USE_REPEATED_LAYER=True, ICI_MESH_SHAPE=[2, 2, 2]))
    arrays = decoder.Decoder(model.bound, seed=0).abstract_cache(decoder.Shape(slots=8, length=4096)).values()
    on_a_device = [array.sharding.shard_shape(array.shape) for array in arrays]
    assert on_a_device == [(2, 1, 5 + 15, 4)] * 2 + [(2, 1, 4096, 4)] * 2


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
        assert_scores_alike(*assert_decodes_alike(task, lengths=(3, 9)))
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
    assert_scores_alike(*assert_decodes_alike(task, lengths=[PREFIX]), lengths=[PREFIX])

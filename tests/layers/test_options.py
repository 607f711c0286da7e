"""Options that no recorded case reaches, against their formulas in NumPy or against an equivalent model."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import rebec
from rebec import Config, layers
from rebec.layers import AttentionMask, context
from rebec.layers.stacks import innermost_stack
from support import Case, assert_close, flat, nested, task_config

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 5, 8), np.float32)
LABELS, WEIGHTS = RANDOM.integers(0, 7, (2, 5, 1)), RANDOM.random((2, 5, 1), np.float32)


def random_params(layer, *args, **kwargs):
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), *args, **kwargs))
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), shapes.get("params", {}))


def run(layer, *args):
    params = random_params(layer, *args)
    return jax.jit(layer.apply)({"params": params}, *args), flat(params)


def test_rms_norm():
    output, params = run(layers.RmsNorm(dim=8), X)
    np.testing.assert_allclose(output, X / np.sqrt((X**2).mean(-1, keepdims=True) + 1e-6) * params["scale"], atol=1e-5)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_smoothing_and_z_loss(chunk_size):
    fields = {"label_smoothing_prob": 0.1, "z_loss_weight": 0.5, "soft_cap_logits": 2.0, "chunk_size": chunk_size}
    softmax = layers.FullSoftmax(input_dims=8, num_classes=7, **fields)
    params = random_params(softmax, X, WEIGHTS, LABELS)

    @jax.jit
    def losses(params):
        with context.enter() as notes:
            return softmax.apply({"params": params}, X, WEIGHTS, LABELS).avg_xent, notes.aux_losses[0]

    logits = 2 * np.tanh((X @ params["logits_ffn"]["linear"]["w"] + params["logits_ffn"]["bias"]["b"]) / 2)
    targets = np.where(np.arange(7) == LABELS, 0.9, 0.1 / 6)
    xent, z = -(WEIGHTS * targets * special.log_softmax(logits, -1)).sum(), special.logsumexp(logits, -1, keepdims=True)
    np.testing.assert_allclose(
        losses(params), np.array([xent, 0.5 * (WEIGHTS * z**2).sum()]) / WEIGHTS.sum(), rtol=1e-5
    )


def test_a_softmax_that_draws_scores_the_logits_that_it_returns():
    class Noisy(layers.FullSoftmax):
        def get_logits(self, inputs):
            return super().get_logits(inputs) + jax.random.normal(self.next_prng_key(), (2, 5, 7))

    output, _ = Noisy(input_dims=8, num_classes=7, chunk_size=2).init_with_output(jax.random.key(0), X, WEIGHTS, LABELS)
    np.testing.assert_allclose(output.total_xent, np.sum(output.per_example_xent * WEIGHTS[..., 0]), rtol=1e-6)


def test_gshard_softmax():
    softmax = layers.GShardSharedEmbeddingSoftmax(
        input_dims=8, num_classes=7, label_smoothing_prob=0.1, logits_abs_max=0.5
    )
    output, params = run(softmax, X, WEIGHTS, LABELS)
    log_probs = special.log_softmax(np.clip(X / 8**0.5 @ params["embedding/w"].T, -0.5, 0.5), -1)
    targets = 0.9 * (np.arange(7) == LABELS) + 0.1 / 7
    assert output.avg_xent == pytest.approx(-(WEIGHTS * targets * log_probs).sum() / 10, rel=1e-5)


def test_the_loss_in_chunks_has_the_gradients_of_the_whole():
    softmax = layers.FullSoftmax(input_dims=8, num_classes=7, soft_cap_logits=2.0, chunk_size=2)  # 2 does not divide 5.
    params = random_params(softmax, X, WEIGHTS, LABELS)

    def gradients(loss_of):
        def loss(params, x, weights):
            return 3 * loss_of(softmax.apply({"params": params}, x, weights, LABELS), weights)

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, argnums=(0, 1, 2)))(params, X, WEIGHTS))

    picked = np.arange(7) == LABELS
    whole = gradients(lambda out, weights: -jnp.sum(out.log_probs * picked * weights))
    summed = gradients(lambda out, _: out.total_xent)
    by_position = gradients(lambda out, weights: jnp.sum(out.per_example_xent * weights[..., 0]))
    for chunked in (summed, by_position):
        assert_close(dict(enumerate(chunked)), dict(enumerate(whole)), atol=2e-5)


@pytest.mark.parametrize(
    ("cls", "chunk_size"), [(layers.FullSoftmax, 2), (layers.FullSoftmax, 5), (layers.GShardSharedEmbeddingSoftmax, 2)]
)
def test_token_logprobs_and_their_gradients_are_those_of_log_softmax(cls, chunk_size):
    softmax = cls(input_dims=8, num_classes=7, soft_cap_logits=2.0, label_smoothing_prob=0.1, chunk_size=chunk_size)
    params = random_params(softmax, X, LABELS[..., 0], method="token_logprobs")

    def chunked(params, x, ids=LABELS[..., 0]):
        return softmax.apply({"params": params}, x, ids, method="token_logprobs")

    def plain(params, x):
        logits = softmax.apply({"params": params}, x, method="get_logits")
        return jnp.take_along_axis(jax.nn.log_softmax(logits), LABELS, axis=-1)[..., 0]

    def with_gradients(logprobs):
        values, backward = jax.vjp(logprobs, params, X)
        return dict(enumerate(jax.tree.leaves((values, backward(WEIGHTS[..., 0])))))

    found, expected, of_no_class = jax.jit(
        lambda: (with_gradients(chunked), with_gradients(plain), chunked(params, X, np.full((2, 5), 7)))
    )()
    assert_close(found, expected, atol=2e-6)
    assert np.isneginf(of_no_class).all()


def test_a_models_token_logprobs_never_hold_all_logits():
    def model_with(chunk_size):
        lm = Config(layers.TransformerLm, model_dims=8, vocab_size=97)
        lm.stacked_transformer_tpl.set(num_layers=1, num_heads=2, hidden_dims=8)
        lm.softmax_tpl.set(chunk_size=chunk_size, label_smoothing_prob=0.1)
        return layers.LanguageModel(lm_tpl=lm)

    ids = RANDOM.integers(0, 97, (2, 12))
    batch = {"ids": ids, "labels": ids[:, ::-1], "weights": np.ones((2, 12)), "paddings": np.zeros((2, 12))}
    model = model_with(chunk_size=3)
    params = random_params(model, batch)

    def logprobs(params, model=model):
        return model.apply({"params": params}, batch, method="token_logprobs")

    def largest_logits(model):
        text = jax.jit(jax.grad(lambda params: jnp.exp(logprobs(params, model)).sum())).lower(params).as_text()
        shapes = re.findall(r"tensor<([\dx]+)x97x\w+>", text)
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert largest_logits(model) <= 8 < largest_logits(model_with(chunk_size=12)) == 2 * 12  # The weights have 8 rows.

    def logits(params):
        return model.apply({"params": params}, rebec.NestedMap(batch), method="compute_predictions").logits

    found, all_logits = jax.jit(lambda params: (logprobs(params), logits(params)))(params)
    expected = np.take_along_axis(special.log_softmax(all_logits, -1), batch["labels"][..., None], -1)[..., 0]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(("style", "expected"), [("index", 1), ("matmul", 0)])
def test_an_id_past_the_table(style, expected):
    output, params = run(layers.Embedding(num_classes=3, input_dims=4, lookup_style=style), np.array([[5]]))
    np.testing.assert_array_equal(output[0, 0], expected * params["emb_var"][-1])


def test_cross_attention_with_grouped_heads_and_an_extra_logit():
    fields = {"num_heads": 4, "num_kv_heads": 2, "internal_enable_per_dim_scale": False, "attention_extra_logit": 0.0}
    attention = layers.DotProductAttention(input_dim=8, hidden_dim=8, use_bias=False, **fields)
    memory, mask = (
        RANDOM.standard_normal((2, 3, 8), np.float32),
        np.array([0, -2.4e38, 0], np.float32)[None, None, None],
    )
    (output, probs), params = run(attention, X, memory, memory, mask)
    query = np.einsum("btd,dnh->btnh", X, params["query/w"]) / 2**0.5
    key, value = (
        np.einsum("bsd,dnh->bsnh", memory, params[f"{name}/w"]).repeat(2, axis=2) for name in ("key", "value")
    )
    scores = np.exp(np.einsum("btnh,bsnh->bnts", query, key) + mask)
    expected = scores / (scores.sum(-1, keepdims=True) + 1)
    np.testing.assert_allclose(probs, expected, atol=1e-6)
    np.testing.assert_allclose(output, np.einsum("bnts,bsnh,dnh->btd", expected, value, params["post/w"]), atol=1e-5)


def test_xl_attention_with_biases():
    fields = {"num_heads": 2, "rel_pos_emb_dim": 4, "internal_enable_query_scale": False}
    (_, probs), params = run(layers.DotProductAttentionXL(input_dim=8, hidden_dim=8, **fields), X, X, X)
    query, key = (np.einsum("btd,dnh->btnh", X, params[f"{name}/w"]) + params[f"{name}/b"] for name in ("query", "key"))
    angles = (np.arange(5)[:, None] - np.arange(5))[..., None] * np.array([1, 1e-4])
    relative = np.einsum("tsp,pnh->tsnh", np.concatenate([np.sin(angles), np.cos(angles)], -1), params["pos_proj/w"])
    logits = np.einsum("btnh,bsnh->bnts", query + params["u"], key)
    logits += np.einsum("btnh,tsnh->bnts", query + params["v"], relative)
    np.testing.assert_allclose(probs, special.softmax(logits, -1), atol=1e-5)


def test_relative_bias_buckets_start_where_pax_has_them():
    positions = np.arange(200)[None]
    bias = layers.RelativeBias().apply({"params": {"wrb": np.arange(32.0)[None]}}, positions, positions)
    starts = np.unique(bias[0, 0, :, 0], return_index=True)[1]
    assert list(starts) == [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]


def test_a_layer_with_cross_attention_ignores_padded_memory():
    fields = {"num_layers": 1, "model_dims": 8, "hidden_dims": 8, "num_heads": 2, "use_cross_attention": True}
    stack, paddings = layers.StackedTransformer(**fields), np.array([[0, 0, 1]] * 2)

    def output(memory):
        return run(stack, X, np.zeros((2, 5)), None, memory, paddings)[0]

    memory = RANDOM.standard_normal((2, 3, 8), np.float32)
    np.testing.assert_array_equal(output(memory), output(memory + paddings[..., None] * np.float32(9)))
    assert not np.allclose(output(memory), output(memory * 2))


def test_a_structured_mask_serves_as_paxs_additive_array():
    mask = AttentionMask(np.array([[1, 1, 2]]), causal=True)
    assert mask.shape == (1, 1, 3, 3)
    for array in (jnp.zeros((1, 1, 3, 3)) + mask, jnp.minimum(mask, 0.0), mask[:, :]):
        np.testing.assert_array_equal(array[0, 0] == 0, [[1, 0, 0], [1, 1, 0], [0, 0, 1]])


def logits_of(config, params, batch):
    model = rebec.instantiate(config).model
    return jax.jit(lambda batch: model.apply({"params": params}, batch, method="compute_predictions").logits)(batch)


@pytest.mark.parametrize("name", ["lm_default", "lm_dconv", "lm_relative_bias", "bert_spmd", "pipeline_circular"])
def test_editing_one_document_leaves_the_next_alone(name):
    case = Case(f"models/{name}")
    batch, edited = case.batch(), case.batch()
    field = "masked_ids" if "bert" in name else "ids"
    edited[field] = np.where(batch.segment_ids == 1, (batch[field] + 1) % 48, batch[field])
    before, after = (logits_of(task_config(case.description), nested(case.under("params")), x) for x in (batch, edited))
    np.testing.assert_array_equal(before[batch.segment_ids > 1], after[batch.segment_ids > 1])
    assert not np.allclose(before[batch.segment_ids == 1], after[batch.segment_ids == 1])


def test_a_prefix_sees_ahead_within_itself_only():
    case = Case("models/lm_default")
    config, batch = task_config(case.description), case.batch()
    config.model.model_type = layers.LanguageModelType.PREFIX
    batch.inputs_indicator = np.broadcast_to(np.arange(12) < 4, (4, 12)).astype(np.int32)

    def first_logits(edited_position):
        ids = np.where(np.arange(12) == edited_position, 47 - batch.ids, batch.ids)
        return logits_of(config, nested(case.under("params")), rebec.NestedMap(batch, ids=ids))[0, 0]

    np.testing.assert_array_equal(first_logits(None), first_logits(4))
    assert not np.allclose(first_logits(None), first_logits(3))


def test_checkpoint_policies_change_what_is_recomputed_and_no_gradient():
    case, products = Case("models/lm_repeated"), []
    for policy in ("SAVE_NOTHING", "SAVE_QKV_OUT_PROJ", "SAVE_DOT_EXCEPT_LOGITS", "SAVE_EVERYTHING"):
        knobs = case.description["knobs"] | {"CHECKPOINT_POLICY": policy}
        model = rebec.instantiate(task_config(case.description | {"knobs": knobs})).model
        gradient = jax.jit(jax.grad(lambda p, m=model: m.apply({"params": p}, case.batch())[0]["total_loss"][0]))
        lowered = gradient.lower(nested(case.under("params")))
        assert_close(flat(lowered.compile()(nested(case.under("params")))), case.under("grads"), atol=1e-4)
        products.append(lowered.as_text().count("stablehlo.dot_general"))
    assert products == sorted(set(products), reverse=True)


@pytest.mark.parametrize("stream_io", [False, True])
def test_a_pipeline_routes_experts_by_paxs_microbatches(stream_io):
    case = Case("models/pipeline_default")
    knobs = {"NUM_LAYERS": 2, "NUM_MICROBATCHES": 4, "STREAM_IO": stream_io, "PIPELINE_BROADCAST_INPUTS": stream_io}
    pipeline = task_config(case.description | {"knobs": case.description["knobs"] | knobs}).model.lm_tpl
    stage = innermost_stack(pipeline.stacked_transformer_tpl).set(num_experts=4, moe_layers=[0])
    stage.moe_layer_tpl.unadjusted_expert_capacity_factor = 1.0
    x, paddings = RANDOM.standard_normal((8, 4, 16), np.float32), np.zeros((8, 4), np.float32)

    def outputs_and_loss(layer):
        @jax.jit
        def apply(params, x):
            with context.enter() as notes:
                return layer.apply({"params": params}, x, paddings[: len(x)]), sum(notes.aux_losses)

        return apply

    whole = rebec.instantiate(pipeline.stacked_transformer_tpl)
    params = random_params(whole, x, paddings)
    outputs, loss = outputs_and_loss(whole)(params, x)
    run_stage, expected_loss = outputs_and_loss(rebec.instantiate(stage)), 0
    for rows in [[0, 2], [1, 3], [4, 6], [5, 7]] if stream_io else [[0, 4], [1, 5], [2, 6], [3, 7]]:
        y = x[rows]
        for index in range(2):
            y, stage_loss = run_stage(jax.tree.map(lambda w, i=index: w[i], params["pipeline"]["body"]), y)
            expected_loss += stage_loss / 4
        np.testing.assert_allclose(outputs[np.array(rows)], y, atol=1e-4)
    assert loss == pytest.approx(float(expected_loss), rel=1e-5)


def test_dropout_keeps_its_share_draws_afresh_and_rests_in_evaluation():
    class Twice(rebec.BaseLayer):
        def setup(self):
            self.create_child("dropout", Config(layers.Dropout, keep_prob=0.8))

        def __call__(self, x):
            return self.dropout(x), self.dropout(x)

    ones = np.ones((50, 400), np.float32)
    with context.enter(key=jax.random.key(0)):
        first, second = Twice().apply({}, ones)
    assert set(np.unique(first)) == {0, 1.25} and np.mean(first > 0) == pytest.approx(0.8, abs=0.01)
    assert np.mean(first == second) == pytest.approx(0.68, abs=0.02)
    assert np.mean(first[0] == first[1]) < 0.8
    with layers.evaluating():
        np.testing.assert_array_equal(Twice().apply({}, ones)[0], ones)


def test_bert_selects_fifteen_percent_and_never_padding():
    ids, paddings = np.full((200, 500), 5), np.arange(500) >= 400 + np.zeros((200, 1))
    augmenter = layers.MaskedLmDataAugmenter(vocab_size=10_000, mask_token_id=3)
    changed, selected = map(np.asarray, augmenter.apply({}, ids, paddings, rngs={"random": jax.random.key(0)}))
    assert not selected[paddings].any() and (changed[selected == 0] == 5).all()
    shares = [np.mean(x[~paddings]) for x in (selected, changed == 3, ~np.isin(changed, (3, 5)))]
    np.testing.assert_allclose(shares, [0.15, 0.12, 0.015], atol=0.004)

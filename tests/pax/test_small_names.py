"""Pax's smaller names, and the corners in which it is easy to differ from Pax, against formulas in NumPy."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import rebec
from rebec import Config, ConfigError, experiments, layers
from rebec.core.mesh import Devices
from rebec.layers.stacks import innermost_stack
from rebec.pax.layers import CustomMetricsLM, GroupedQueryAttention, LLaMARotaryEmbedding, MultiQueryDotProductAttention
from rebec.resolving.resolve import resolve
from support import flat

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 5, 8), np.float32)
PADDINGS = np.float32([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]])
HIDDEN = np.float32(-0.7 * float(np.finfo(np.float32).max))


def praxis(module):
    rebec.pax.install()
    return importlib.import_module(f"praxis.{module}")


def run(layer, *args, **kwargs):
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), *args, **kwargs))
    random = np.random.default_rng(1)
    variables = jax.tree.map(lambda x: 0.4 * random.standard_normal(x.shape, np.float32), shapes)
    return jax.jit(lambda: layer.apply(variables, *args, **kwargs))(), flat(variables.get("params", {}))


def rotated(x, longest=10_000):
    """Takes [B, T, N, H], and turns each pair (i, i + H/2) as a complex number."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] / longest ** (np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def test_the_mask_helpers():
    attentions = praxis("layers.attentions")
    ids, others, paddings = np.array([[1, 1, 2]]), np.array([[2, 1]]), np.float32([[0, 0, 1]])

    @jax.jit
    def masks():
        by_paddings, causal = attentions.convert_paddings_to_mask(paddings), attentions.causal_mask(X[:, :3])
        return [
            (by_paddings, [[0, 0, 1]]),
            (causal, [[0, 1, 1], [0, 0, 1], [0, 0, 0]]),
            (attentions.segment_mask(ids), [[0, 0, 1], [0, 0, 1], [1, 1, 0]]),
            (attentions.segment_mask(ids, others), [[1, 0], [1, 0], [0, 1]]),
            (attentions.causal_segment_mask(ids), [[0, 1, 1], [0, 0, 1], [1, 1, 0]]),
            (
                attentions.causal_segment_mask(ids, jnp.float32, np.array([[0, 0, 1]])),
                [[0, 0, 1], [0, 0, 1], [1, 1, 0]],
            ),
            (attentions.merge_masks(causal, by_paddings), [[0, 1, 1], [0, 0, 1], [1, 1, 1]]),
            (attentions.merge_masks(by_paddings, by_paddings), [[0, 0, 1]]),
        ]

    for mask, is_hidden in masks():
        np.testing.assert_array_equal(mask, HIDDEN * np.float32(is_hidden)[None, None], strict=True)
    narrow = attentions.causal_mask(X.astype(np.float16))
    assert narrow.dtype == np.float16 and narrow.min() == np.float16(-0.7 * 65504)
    assert praxis("py_utils").get_large_negative_number(jnp.float32) == HIDDEN


def test_the_other_helpers_and_constants():
    base_layer = praxis("base_layer")
    base_layer.assert_has_shape(X, [2, -1, 8])
    for shape in ([2, 5], [2, 5, 7]):
        with pytest.raises(ValueError, match="shape"):
            base_layer.assert_has_shape(X, shape)
    merged = praxis("layers.models")._merge_per_token_and_per_example_weights(X[0], np.arange(5))
    np.testing.assert_array_equal(merged, np.diag(np.arange(5)) @ X[0])
    marks = base_layer.WeightHParamsCollection
    assert (marks.REQUIRES_MEAN_SYNC, marks.REQUIRES_SUM_SYNC) == ("_requires_mean_sync", "_requires_sum_sync")
    assert base_layer.DECODE_CACHE == "decoder_cache"
    layer = layers.FeedForward(has_bias=False)
    assert layer.hparams.has_bias is False
    with pytest.raises(ConfigError, match="cannot be set"):
        layer.hparams.has_bias = True
    settings = praxis("decoder_hparams").GreedyDecoderHParams(eos_id=1)
    settings.clone().seqlen = 9
    assert vars(settings) == dict(eos_id=1, seqlen=0, max_decode_steps=None, min_prefix_len=5, fprop_for_prefix=False)


@pytest.mark.parametrize(
    ("cls", "fields", "key_shape", "scale", "turn"),
    [
        (MultiQueryDotProductAttention, {}, (8, 6), 2**-0.5, lambda x: x),
        (
            MultiQueryDotProductAttention,
            {"num_kv_heads": 2, "use_rotary_position_emb": True},
            (8, 2, 6),
            2**-0.5,
            rotated,
        ),
        (GroupedQueryAttention, {"atten_temp": 3.0}, (8, 6), 6**-0.5 / 3, lambda x: x),
        (
            GroupedQueryAttention,
            {"num_kv_heads": 2, "rope_min_max_timescales": (1, 50)},
            (8, 2, 6),
            6**-0.5,
            lambda x: rotated(x, 50),
        ),
    ],
)
def test_attention_with_shared_key_heads(cls, fields, key_shape, scale, turn):
    (output, _), params = run(cls(input_dim=8, hidden_dim=8, num_heads=4, dim_per_head=6, **fields), X, X, X)
    shapes = {"query/w": (8, 4, 6), "query/b": (4, 6), "post/w": (8, 4, 6), "post/b": (8,)}
    shapes |= {"key/w": key_shape, "value/w": key_shape, "key/b": key_shape[1:], "value/b": key_shape[1:]}
    assert {path: x.shape for path, x in params.items()} == shapes

    def heads(name):
        x = (X @ params[f"{name}/w"].reshape(8, -1) + params[f"{name}/b"].ravel()).reshape(2, 5, -1, 6)
        return x[:, :, np.arange(4) * x.shape[2] // 4]

    probs = special.softmax(np.einsum("btnh,bsnh->bnts", turn(heads("query")) * scale, turn(heads("key"))), -1)
    expected = np.einsum("bnts,bsnh,dnh->btd", probs, heads("value"), params["post/w"]) + params["post/b"]
    np.testing.assert_allclose(output, expected, atol=2e-5)


def program_with(attention, before_layout):
    class Edited(experiments.TinyLm):
        NUM_LAYERS = 1
        ICI_MESH_SHAPE = [1, 2, 2]

        def task(self):
            task = super().task()
            stack = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl)
            stack.transformer_layer_params_tpl.tr_atten_tpl = attention
            task.model.decoder_tpl = praxis("decoder_hparams").GreedyDecoderHParams(seqlen=8)
            if before_layout:
                experiments.set_sharding_annotations_v1(task, True, self.ICI_MESH_SHAPE)
            return task

    return resolve(Edited(), devices=Devices(4)).job.check(Devices(4))


def specs(program):
    weights = {path.rpartition("self_attention/")[2]: weight for path, weight in program.weights.items()}
    return [tuple(weights[f"{name}/w"].spec)[-len(weights[f"{name}/w"].hparams.shape) :] for name in ("query", "key")]


@pytest.mark.slow
def test_how_shared_key_heads_are_sharded():
    multi_query = program_with(Config(MultiQueryDotProductAttention), before_layout=True)
    assert specs(multi_query) == [("data", "mdl", None), ("data", None)]
    grouped = Config(GroupedQueryAttention, num_kv_heads=2)
    grouped.weight_split_dims_mapping.set(dnh=[None, "mdl", None], dkh=["data", None, None])
    assert specs(program_with(grouped, before_layout=False)) == [(None, "mdl", None), ("data", None, None)]


@pytest.mark.slow
@pytest.mark.parametrize("field", ["combine_qkv", "dconv_qkv", "internal_enable_per_dim_scale"])
def test_multi_query_attention_refuses_what_it_lacks(field):
    with pytest.raises(ConfigError, match=field):
        program_with(Config(MultiQueryDotProductAttention, **{field: True}), before_layout=False)


def test_llamas_rotation_turns_neighbours():
    x = X.reshape(2, 5, 2, 4)
    turned = (x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * np.arange(5)[:, None, None] / np.array([1, 100]))
    output, _ = run(LLaMARotaryEmbedding(embedding_dims=4), x)
    np.testing.assert_allclose(output, np.stack([turned.real, turned.imag], -1).reshape(x.shape), atol=1e-5)


def test_the_accuracies_of_lambada_and_boolq():
    logits = np.float32(
        [[[9, 2, 1], [9, 1, 2]], [[0, 2, 1], [0, 1, 2]], [[0, 1, 2], [0, 1, 2]], [[0, 2, 1], [0, 2, 1]]]
    )
    batch = rebec.NestedMap(
        labels=np.array([[0, 2], [1, 2], [1, 1], [1, 1]]), eval_sample_weights=np.float32([1, 1, 1, 0])
    )
    batch.weights = np.float32([[0, 1], [0, 1], [0, 1], [0, 1]])
    losses = dict.fromkeys(("avg_xent", "total_loss", "total_weight", "aux_loss", "per_sequence_xent"), 1.0)
    predictions = rebec.NestedMap(logits=logits, per_example_argmax=logits.argmax(-1), **losses)

    def metrics(**fields):
        model = CustomMetricsLM(apply_eval_sample_weights=True, **fields)
        return jax.jit(lambda *args: model.compute_loss(*args)[0])(predictions, batch)

    np.testing.assert_allclose(metrics(eval_task="lambada")["acc_strict"], (1 / 3, 3))
    np.testing.assert_allclose(metrics(eval_task="boolq", boolq_yn_tokens=np.array([1, 2]))["boolq_acc"], (2 / 3, 3))
    assert not {"acc_strict", "boolq_acc"} & metrics().keys()


def test_indices_of_experts_beyond_the_stack_are_ignored_unless_all_are():
    def layers_with_experts(listed):
        stack = layers.StackedTransformer(
            num_layers=2, model_dims=8, hidden_dims=8, num_heads=2, num_experts=2, moe_layers=listed
        )
        params = jax.eval_shape(stack.init, jax.random.key(0), X, PADDINGS)["params"]
        return [name for name, layer in params.items() if "gate" in layer["ff_layer"]]

    assert layers_with_experts([1, 3, 5]) == ["x_layers_1"]
    with pytest.raises(ConfigError, match="counts within one stack"):
        layers_with_experts([3, 5])


def test_cross_attention_copies_the_rotation_and_the_relative_bias():
    attention = Config(layers.DotProductAttention, use_rotary_position_emb=True, use_bias=False)
    attention.set(relative_bias_tpl=Config(layers.RelativeBias), internal_enable_query_scale=False)
    fields = {"input_dims": 8, "hidden_dims": 8, "num_heads": 2, "ln_tpl": Config(layers.IdentityNorm)}
    layer = layers.Transformer(tr_atten_tpl=attention, use_cross_attention=True, **fields)
    sees_itself, memory = np.where(np.eye(5), 0, HIDDEN)[None, None], X[::-1, :3]
    (_, probs), params = run(layer, X, PADDINGS, sees_itself, memory)
    x = X + np.einsum("btd,dnh,enh->bte", X, params["self_attention/value/w"], params["self_attention/post/w"])
    query = rotated(np.einsum("btd,dnh->btnh", x, params["cross_attention/query/w"]))
    key = rotated(np.einsum("bsd,dnh->bsnh", memory, params["cross_attention/key/w"]))
    bias = params["cross_attention/relative_bias/wrb"][:, np.maximum(np.arange(5)[:, None] - np.arange(3), 0)]
    expected = special.softmax(np.einsum("btnh,bsnh->bnts", query, key) + bias, -1)
    np.testing.assert_allclose(probs["cross_atten"], expected, atol=2e-5)


@pytest.mark.parametrize(("style", "reaches"), [("index", 1), ("matmul", 0)])
def test_trainable_positions_without_a_length(style, reaches):
    layer = layers.TrainablePositionalEmbedding(embedding_dims=4, max_seq_length=9, lookup_style=style)
    output, params = run(layer, position=np.array([[1, 7]]))
    np.testing.assert_array_equal(output[0], [params["emb_var"][1], reaches * params["emb_var"][7]])


@pytest.mark.parametrize(("fields", "width"), [({}, 2), ({"floors_query_width": False}, 8 / 3)])
def test_the_querys_scale_when_the_heads_do_not_divide_the_width(fields, width):
    fields = fields | {"num_heads": 3, "dim_per_head": 4, "use_bias": False, "internal_enable_per_dim_scale": False}
    (_, probs), params = run(layers.DotProductAttention(input_dim=8, hidden_dim=8, **fields), X, X, X)
    logits = np.einsum("btd,dnh,bse,enh->bnts", X, params["query/w"], X, params["key/w"]) / width**0.5
    np.testing.assert_allclose(probs, special.softmax(logits, -1), atol=1e-5)


def test_the_residual_weight_holds_beside_drop_path():
    fields = {"input_dims": 8, "hidden_dims": 6, "has_bias": False, "ln_tpl": Config(layers.IdentityNorm)}
    with layers.evaluating():
        output, params = run(
            layers.TransformerFeedForward(residual_weight=0.5, residual_droppath_prob=0.2, **fields), X
        )
    branch = np.maximum(X @ params["ffn_layer1/linear/w"], 0) @ params["ffn_layer2/linear/w"]
    np.testing.assert_allclose(output, X + 0.5 * branch, atol=1e-5)


@pytest.mark.parametrize("kernel", ["plain", "blockwise"])
def test_a_padded_query_of_a_causal_stack_weighs_all_keys_evenly(kernel):
    layer = Config(layers.Transformer, ln_tpl=Config(layers.IdentityNorm))
    layer.tr_atten_tpl.set(use_bias=False, kernel=kernel)
    fields = {"num_layers": 1, "model_dims": 8, "hidden_dims": 8, "num_heads": 2, "mask_self_attention": True}
    output, params = run(layers.StackedTransformer(transformer_layer_params_tpl=layer, **fields), X, PADDINGS)
    value, post = (params[f"x_layers_0/self_attention/{name}/w"] for name in ("value", "post"))
    np.testing.assert_allclose(
        output[1, 3:], X[1, 3:] + np.einsum("d,dnh,enh->e", X[1].mean(0), value, post), atol=1e-5
    )

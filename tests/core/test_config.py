import copy
import pickle

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rebec
from rebec import Config, ConfigError, NestedMap, layers
from rebec.layers import WeightHParams, WeightInit, instance_field, template_field
from support import flat


class Owner(rebec.BaseLayer):
    kept: "Config[layers.Linear] | None" = None
    listed: list[Config] = ()
    built: layers.Bias = instance_field(layers.Bias)
    child_tpl: Config = template_field(layers.Linear)

    def setup(self):
        self.create_child("child", self.child_tpl, input_dims=2, output_dims=3)

    def __call__(self, x):
        return self.built(self.child(x))

    def child_settings(self):
        return self.child.fprop_dtype, self.child.params_init, self.child.mesh_shape


def test_sub_configs_exist_at_once_and_belong_to_one_config():
    first, second = Config(layers.TransformerLm), Config(layers.TransformerLm)
    first.softmax_tpl.feed_forward_tpl.has_bias = False
    assert second.softmax_tpl.feed_forward_tpl.has_bias
    assert first.name is None
    assert fdl.get_callable(first.softmax_tpl) is first.softmax_tpl.cls is layers.SharedEmbeddingSoftmax


def test_an_unknown_field_is_refused_with_the_nearest():
    config = Config(layers.Linear)
    assert not hasattr(config, "lm_tpl")
    with pytest.raises(AttributeError, match="Did you mean input_dims"):
        config.input_dim = 3


def test_templates_stay_configs_and_other_configs_are_built():
    config = Config(Owner, kept=Config(layers.Linear), listed=[Config(layers.Linear)])
    config.built.dims = 3
    owner = rebec.instantiate(config)
    assert isinstance(owner.kept, Config) and isinstance(owner.listed[0], Config)
    shapes = jax.tree.map(np.shape, flat(owner.init(jax.random.key(0), np.ones((1, 2)))["params"]))
    assert shapes == {"built/b": (3,), "child/w": (2, 3)}
    assert config.child_tpl.input_dims == 0


@pytest.mark.parametrize(("own_init", "expected"), [(None, WeightInit.Gaussian(2)), (WeightInit.Xavier(1.0),) * 2])
def test_a_child_inherits_what_it_does_not_set(own_init, expected):
    config = Config(Owner, fprop_dtype=jnp.bfloat16, params_init=WeightInit.Gaussian(2))
    config.set(ici_mesh_shape=[1, 2], dcn_mesh_shape=[3, 1])
    config.child_tpl.params_init = own_init or config.child_tpl.params_init
    settings, _ = rebec.instantiate(config).init_with_output(jax.random.key(0), method="child_settings")
    assert settings == (jnp.bfloat16, expected, [3, 2])


def test_copies_are_deep_and_a_new_class_keeps_the_fields():
    source = Config(layers.DotProductAttention, num_heads=4)
    target = Config(layers.DotProductAttentionXL, rel_pos_emb_dim=6, use_bias=False)
    target.copy_fields_from(source)
    assert (target.num_heads, target.use_bias, target.rel_pos_emb_dim) == (4, True, 6)
    for other in (target, source.clone(), copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        other.proj_tpl.attention_combine_dims = True
        assert not source.proj_tpl.attention_combine_dims
    with pytest.raises(ValueError, match="rel_pos_emb_dim"):
        source.copy_fields_from(target)
    source.cls = layers.DotProductAttentionXL
    assert (source.num_heads, source.rel_pos_emb_dim) == (4, 0)


def test_a_new_class_brings_its_own_split_entries():
    config = Config(layers.PositionalEmbedding)
    config.weight_split_dims_mapping.wt = ["data", None]
    config.cls = layers.TrainablePositionalEmbedding
    assert config.activation_split_dims_mapping.emb_out_split_dims_mapping is None
    assert config.weight_split_dims_mapping.wt == ["data", None]


def test_theta_is_cast_unless_a_weight_is_marked():
    class Scales(rebec.BaseLayer):
        def setup(self):
            self.create_variable("cast", WeightHParams([2]))
            mark = layers.WeightHParamsCollection.DISALLOW_BFLOAT16_CONVERSION
            self.create_variable("kept", WeightHParams([2], collections=[mark]))

        def __call__(self):
            return self.theta.cast.dtype, self.theta["kept"].dtype

    dtypes, variables = Scales(fprop_dtype=jnp.bfloat16).init_with_output(jax.random.key(0))
    assert dtypes == (jnp.bfloat16, jnp.float32)
    assert variables["params"]["cast"].dtype == jnp.float32


def test_a_weight_of_the_wrong_shape_is_named():
    with pytest.raises(ConfigError, match=r"w must have shape \[2, 3\], not \[3, 3\]"):
        layers.Linear(input_dims=2, output_dims=3).apply({"params": {"w": np.ones((3, 3))}}, np.ones((1, 2)))


def test_nested_map():
    tree = NestedMap.FromNestedDict({"b": {"y": 2, "x": 1}, "a": 0})
    tree.Set("c.z", 3)
    assert tree.Transform(lambda x: 2 * x).FlattenItems() == [("a", 0), ("b.x", 2), ("b.y", 4), ("c.z", 6)]
    assert (tree.b.x, tree.Get("b.y"), tree.Get("b.q", 7), hasattr(tree, "q")) == (1, 2, 7, False)
    assert type(tree.DeepCopy().ToNestedDict()["b"]) is dict

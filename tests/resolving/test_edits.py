"""An edit of a field reaches the built model, or is refused."""

import types

import fiddle as fdl
import pytest
from fiddle import selectors

from rebec import Config, ConfigError, layers
from rebec.core import tags
from rebec.core.mesh import Devices
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.runs import settings
from rebec.trainer import optimizers
from support import SMALL, apply_edits, experiment

STACK = "model.lm_tpl.stacked_transformer_tpl"
LAYER = f"{STACK}.transformer_layer_params_tpl"
DROPOUT = {"DROPOUT_PROB": 0.1}


def edited(edits, **knobs):
    class Edited(type(experiment(**SMALL | knobs))):
        def task(self):
            return apply_edits(super().task(), edits)

    return Edited()


def program_of(model, overrides=None):
    return resolve(model, overrides, devices=Devices(1)).job.check(Devices(1))


@pytest.mark.parametrize(
    ("path", "value", "knobs", "message"),
    [
        (f"{LAYER}.tr_fflayer_tpl.norm_policy", "post", {}, f"makes it pre. Set {LAYER}.norm_policy instead"),
        (f"{LAYER}.tr_fflayer_tpl.hidden_dims", 64, {}, r"\(support.py, line \d+\) has no effect: .* makes it 32"),
        (f"{LAYER}.tr_fflayer_tpl.input_dims", 64, {}, "makes it 16. Set model.lm_tpl.model_dims instead"),
        ("model.lm_tpl.model_type", "BIDIRECTIONAL", {}, "makes it CAUSAL. Set model.model_type instead"),
        (f"{LAYER}.tr_atten_tpl.atten_dropout_prob", 0.0, DROPOUT, "makes it 0.1"),
        (f"{STACK}.atten_dropout_prob", 0.0, DROPOUT, "dropout_prob=0.1 stands in for it"),
        (f"{STACK}.block.residual_droppath_prob", 0.5, {"USE_REPEATED_LAYER": True}, "here has one layer"),
        (f"{STACK}.num_experts", 4, {}, "List the layers with experts in moe_layers"),
        (f"{LAYER}.tr_atten_tpl.dconv_kernel_size", 5, {}, "nothing reads it"),
        (f"{LAYER}.tr_atten_tpl.rotary_position_emb_tpl.max_timescale", 5.0, {}, "never built"),
        (f"{LAYER}.tr_fflayer_tpl.fflayer_tpl.activation_tpl", Config(layers.GELU), {}, "has no effect"),
        ("train.learner.optimizer.sharded_adam", False, {"OPTIMIZER": "adam"}, "would drop weight_decay=0.001"),
    ],
)
def test_an_edit_without_effect_is_refused(path, value, knobs, message):
    with pytest.raises(ConfigError, match=message):
        program_of(edited({path: value}, **knobs))


@pytest.mark.parametrize(
    ("field", "value", "source"),
    [
        ("tr_fflayer_tpl.hidden_dims", 7, f"{STACK}.hidden_dims"),
        ("tr_atten_tpl.atten_dropout_prob", 0.5, f"{STACK}.atten_dropout_prob"),
    ],
)
def test_the_advice_for_an_overwritten_edit_works(field, value, source):
    with pytest.raises(ConfigError, match=f"Set {source} instead"):
        program_of(edited({f"{LAYER}.{field}": value}))
    assert program_of(edited({source: value})).weights


@pytest.mark.parametrize(
    ("is_training", "field", "value"),
    [(True, "eval_loop_num_batches", 5), (True, "reads_sample", True), (False, "num_epochs", 2.0)],
)
def test_a_field_that_only_the_other_kind_of_input_reads_is_refused_unless_both_have_it(is_training, field, value):
    class Inputs(type(experiment(EVAL_BATCHES=3, KINDS=[is_training]))):
        def datasets(self):
            return [x.set(**{field: value}) if x.is_training in self.KINDS else x for x in super().datasets()]

    with pytest.raises(ConfigError, match=f"{field}={value} of the input \\w+ has no effect"):
        resolve(Inputs(), devices=Devices(1))
    job = resolve(experiment(Inputs, KINDS=[True, False]), devices=Devices(1)).job
    assert getattr(job.train_input, field) == value


def test_fiddles_own_tools_see_inherited_tags_and_those_of_a_new_class():
    attention = Config(layers.DotProductAttention)
    assert fdl.get_tags(attention, "weight_split_dims_mapping") == {tags.Layout}
    stack = Config(layers.BaseLayer)
    stack.cls = layers.StackedTransformer
    selectors.select(stack, tag=tags.Inert).replace(True)
    assert stack.packed_input is True and stack.remat is False


def test_a_field_of_a_config_in_a_knob_is_checked_like_an_edit():
    adam = optimizers.Adam.config(sharded_adam=False, weight_decay=0.0, clip_threshold=0.5)
    with pytest.raises(ConfigError, match=r"clip_threshold=0.5 \(test_edits.py, line \d+\) has no effect"):
        program_of(experiment(**SMALL, OPTIMIZER=adam))
    adam.sharded_adam = True
    assert program_of(experiment(**SMALL, OPTIMIZER=adam)).learner.optimizer.clip_threshold == 0.5


@pytest.mark.parametrize(("field", "right"), [("num_infeed_hosts", 1), ("infeed_host_index", 0)])
def test_an_inputs_share_is_the_jobs_or_is_refused(field, right):
    class Shares(type(experiment(SHARE=right))):
        def datasets(self):
            return [config.set(**{field: self.SHARE}) for config in super().datasets()]

    assert resolve(Shares(), devices=Devices(1)).job.train_input.num_infeed_hosts == 1
    with pytest.raises(ConfigError, match=f"{field}=2 of the input train has no effect"):
        resolve(experiment(Shares, SHARE=2), devices=Devices(1))


def test_a_flag_without_effect_is_refused_unless_a_run_began_with_it():
    flags = {f"{LAYER}.tr_fflayer_tpl.norm_policy": "post", f"{STACK}.num_experts": "4"}
    job = resolve(experiment(**SMALL), Overrides(flags), devices=Devices(1)).job
    with pytest.raises(ConfigError, match="has no effect"):
        job.check(Devices(1))
    run = types.SimpleNamespace(
        has_settings=True,
        starts=[{"overrides": flags, "paths": {}, "fiddlers": []}],
        settings=job.settings(),
        paths_of=lambda _: [],
    )
    assert program_of(experiment(**SMALL), Overrides(flags, run=run)).weights


def test_a_knobs_flag_is_refused_if_its_field_does_not_reach_the_model():
    only_experts = edited({f"{STACK}.num_experts": 2, f"{STACK}.moe_layers": [0]})
    with pytest.raises(ConfigError, match=r"use_gated_activation=True \(from USE_GATED_ACTIVATION\) has no effect"):
        program_of(only_experts, Overrides({"USE_GATED_ACTIVATION": "True"}))
    flags = {"ACTIVATION_CLS": "GELU", "HIDDEN_DIMS": "8", "LEARNING_RATE": "0.5", "DECAY_END": "77", "NUM_LAYERS": "1"}
    assert program_of(only_experts, Overrides(flags)).learner.optimizer.learning_rate == 0.5


def test_edits_that_arrive_or_that_pax_ignores_are_accepted():
    edits = {
        "model.dtype": "bfloat16",  # Handed down to the layers that have weights.
        f"{LAYER}.tr_fflayer_tpl.hidden_dims": 32,  # What the stack makes it anyway.
        f"{LAYER}.tr_fflayer_tpl.fflayer_tpl.weight_init": layers.WeightInit.Constant(1.0),  # Read by the parent.
        f"{LAYER}.tr_atten_tpl.atten_logit_cap": 7,
        "model.lm_tpl.softmax_tpl.feed_forward_tpl.activation_tpl": Config(layers.SiLU),
        "model.decoder_tpl.eos_id": 1,
        "train.learner.repeat_prefix_sep": "_",
        "train.learner.optimizer.weight_decay": 0.5,
    }
    assert {weight.hparams.dtype.dtype.name for weight in program_of(edited(edits)).weights.values()} == {"bfloat16"}
    moe_large = edited({f"{STACK}.num_experts": 2, f"{STACK}.moe_layers": list(range(12))})
    assert any(path.endswith("ff_layer/gate") for path in program_of(moe_large).weights)


def test_the_tag_beside_a_field_says_whether_a_run_may_change_it():
    table = resolve(experiment(**SMALL), devices=Devices(1)).job.settings()
    assert tags.Layout in settings.tags_in(table, f"{LAYER}.tr_atten_tpl.weight_split_dims_mapping.proj")
    material = [f"{LAYER}.tr_atten_tpl.use_bias", "train.random_seed", "train_input.seq_len"]
    incidental = [f"{LAYER}.tr_atten_tpl.kernel", f"{STACK}.remat", "train.save_max_to_keep", "summary_verbosity"]
    changed = table | dict.fromkeys([*material, *incidental, "train_input.paths"], "other")
    assert sorted(change.path for change in settings.material_changes(table, changed)) == material

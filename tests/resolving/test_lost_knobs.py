"""A knob or a flag reaches the job, or is refused."""

import types

import pytest

from rebec import ConfigError, experiments
from rebec.core.mesh import Devices
from rebec.experiments.knobs import knob_names
from rebec.pax.catalogue import SyntheticDataset, TransformerLmSpmdAdam
from rebec.resolving import lost_knobs, near_misses, stand_in_data
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lookup
from rebec.runs import migrations
from rebec.trainer import optimizers, schedules
from support import command, experiment


def job_of(model, run=None, **flags):
    return resolve(model, Overrides(flags, run=run), devices=Devices(1)).job


def run_of(settings=None, knobs=None, **flags):
    """What resolving reads of a run that was started with these flags."""
    starts = [{"overrides": flags, "paths": {}, "knobs": knobs or {}, "fiddlers": []}]
    return types.SimpleNamespace(has_settings=True, starts=starts, settings=settings or {}, paths_of=lambda _: [])


class OwnOptimizer(experiments.TinyLm):
    def task(self):
        task = super().task()
        schedule = schedules.Constant.config()
        task.train.learner.optimizer = optimizers.Adam.config(learning_rate=1e-3, lr_schedule=schedule)
        return task


NEAR_MISSES = {
    **dict.fromkeys(("LEARNING_RTE", "learning_rate", "LEARNINGRATE", "LEARN_RATE"), "LEARNING_RATE"),
    **dict.fromkeys(("NUM_LAYRES", "N_LAYERS", "NUM_LAYER"), "NUM_LAYERS"),
    **dict.fromkeys(("TRAINING_DATA", "TRAIN_DATASET"), "TRAIN_DATA"),
    **dict.fromkeys(("SEQ_LEN", "MAX_SEQ_LENGTH"), "MAX_SEQ_LEN"),
    **dict.fromkeys(("NUM_STEPS", "MAX_ITERS"), "NUM_TRAIN_STEPS"),
    **dict.fromkeys(("LR", "MAX_LR"), "LEARNING_RATE"),
    "EPOCHS": "NUM_EPOCHS",
    "WARMUP": "WARMUP_STEPS",
    "DROPOUT": "DROPOUT_PROB",
    "RANDOM_SEED": "SEED",
    "WEIGHT_DECAY_RATE": "WEIGHT_DECAY",
    "TRAIN_FILES": "TRAIN_DATA",
    "SEDE": "SEED",
}
IN_PAXS_FILES = """BOS_ID EOS_ID EVAL_MIXTURE INIT_STD LAYERNORM_EPSILON LR_COS_MAX MAX_STEPS MICROBATCH_SIAZE
    MODEL_DTYPE NUM_KV_HEADS PERCORE_EVAL_BATCH_SIZE RMS_NORM_EPSILON R_COS_MIN_RATIO SOFTMAX_INIT_STD TARGET_LOG_PPLX
    TRAINING_NUM_BATCHES_TO_SKIP TRAINING_SEED TRAIN_INPUT_RANDOM_SEED TRAIN_MIXTURE USE_MQA"""


def test_near_misses_are_told_from_knobs_of_ones_own():
    knobs = [*knob_names(TransformerLmSpmdAdam), "MICROBATCH_SIZE"]
    assert {name: near_misses.meant_by(name, knobs) for name in NEAR_MISSES} == NEAR_MISSES
    assert [name for name in IN_PAXS_FILES.split() if near_misses.meant_by(name, knobs)] == []


@pytest.mark.parametrize("name", ["LEARNING_RTE", "learning_rate", "TRAINING_DATA", "NUM_STEPS"])
def test_a_near_miss_in_a_class_is_refused_unless_a_run_began_with_it(name):
    for run in (None, run_of()):
        with pytest.raises(ConfigError, match=f"sets {name}, but nothing reads it. Did you mean {NEAR_MISSES[name]}"):
            job_of(model := experiment(**{name: 1.0}), run)
    run = run_of(knobs=lost_knobs.record(model, Overrides()))
    assert job_of(model, run).task_config.train.learner.optimizer.learning_rate == 3e-3


@pytest.mark.parametrize("name", ["QK_NORM", "SLIDING_WINDOW", "Z_LOSS", "NUM_EXPERTS"])
def test_a_familys_knob_is_refused_in_another_class_unless_that_has_its_own_task(name, caplog):
    with pytest.raises(ConfigError, match=f"sets {name}, but nothing reads it. Derive from a family's class"):
        job_of(experiment(**{name: 4}))
    job_of(experiment(OwnOptimizer, **{name: 4}))
    assert f"sets {name}, but nothing reads it." in caplog.text


class FreshStack(experiments.TinyLm):
    def task(self):
        task = super().task()
        task.model.lm_tpl.position_emb_tpl = None
        task.model.lm_tpl.stacked_transformer_tpl.dropout_prob = 0.5
        return task


@pytest.mark.parametrize(
    ("base", "knobs"),
    [
        (OwnOptimizer, {"CLIP_GRADIENT_NORM_TO_VALUE": 1.0}),
        (OwnOptimizer, {"DECAY_END": 900}),
        (OwnOptimizer, {"WARMUP_STEPS": 7}),
        (FreshStack, {"DROPOUT_PROB": 0.0}),
        (FreshStack, {"TRAINABLE_POSITION_EMB": True}),
        (experiments.TinyLm, {"TRAINABLE_PE_MAX_SEQ_LEN": 64}),
        (experiments.TinyLm, {"BATCH_SIZE": 8, "PERCORE_BATCH_SIZE": 1}),
        (experiments.TinyMlp, {"SHARDING": "1d"}),
        (experiments.TinyPipelineLm, {"PACKED_INPUT": False}),
    ],
)
def test_a_lost_knob_of_a_class_is_refused_unless_a_run_began_with_that_value(base, knobs):
    model, name = experiment(base, **knobs), next(iter(knobs))
    for run in (None, run_of(knobs={name: "'another'"})):
        with pytest.raises(ConfigError, match=f"{name} has no effect"):  # An unrelated flag or subclass hides nothing.
            job_of(experiment(type(model), SEED=1), run, NUM_TRAIN_STEPS="1000")
    job_of(model, run_of(knobs=lost_knobs.record(model, Overrides())))


def test_a_lost_knob_is_accepted_if_the_job_is_what_was_asked_for():
    constant = job_of(experiment(DECAY_END=900), LR_SCHEDULE="constant")
    assert constant.task_config.train.learner.optimizer.lr_schedule.cls is schedules.LinearRampupConstant
    assert job_of(experiment(OwnOptimizer, WARMUP_STEPS=0)).settings() == job_of(OwnOptimizer()).settings()
    no_table = experiment(FreshStack, TRAINABLE_POSITION_EMB=False, TRAINABLE_PE_MAX_SEQ_LEN=64)
    assert job_of(no_table).settings() == job_of(FreshStack()).settings()


def test_a_run_that_followed_an_earlier_lr_schedule_and_not_its_optimizers_carries_on():
    earlier = experiment(LR_SCHEDULE="linear", FIT_SCHEDULE=False)  # The first release fitted no schedule.
    own = schedules.LinearRampupConstant.config(warmup_steps=50)
    model = experiment(type(earlier), OPTIMIZER=optimizers.Adam.config(lr_schedule=own))
    for began_as, expected in ((earlier, "LinearRampupPolynomialDecay"), (model, "LinearRampupConstant")):
        run = run_of(job_of(began_as).settings())
        assert job_of(model, run).settings()["train.learner.optimizer.lr_schedule"] == expected


def test_without_a_record_of_its_knobs_a_run_has_had_those_in_its_copy_of_the_source(tmp_path):
    source = "from rebec import experiments\nclass Lab(experiments.TinyLm):\n    LEARNING_RTE = 1\n"
    (tmp_path / "source").mkdir()
    (tmp_path / "source/typos.py").write_text(source)
    (tmp_path / "typos.py").write_text(source + "class Later(Lab):\n    NUM_LAYRES = 1\n")
    run = run_of()
    run.kept, run.starts[0]["knobs"] = tmp_path, None
    assert job_of(lookup.find("typos.py:Lab", tmp_path)(), run).settings() == job_of(experiment()).settings()
    with pytest.raises(ConfigError, match="Did you mean NUM_LAYERS"):
        job_of(lookup.find("typos.py:Later", tmp_path)(), run)


def test_a_constant_that_the_class_body_uses_is_no_near_miss():
    class Deep(experiments.TinyLm):
        N_LAYERS = 2
        NUM_LAYERS = 2 * N_LAYERS

    assert job_of(Deep()).task_config.model.lm_tpl.stacked_transformer_tpl.num_layers == 4


@pytest.mark.parametrize(
    ("model", "knob", "text"),
    [
        (OwnOptimizer(), "LEARNING_RATE", "1e-5"),
        (OwnOptimizer(), "LEARNING_RATE", "3e-3"),  # The class's own value, which is lost too.
        (OwnOptimizer(), "WARMUP_STEPS", "7"),
        (experiment(LR_SCHEDULE="constant"), "DECAY_END", "900"),
        (experiments.TinyLm(), "CHECKPOINT_POLICY", "SAVE_CONTEXT"),
    ],
)
def test_a_flag_without_effect_is_refused_unless_a_run_began_with_it(model, knob, text):
    for run in (None, run_of()):
        with pytest.raises(ConfigError, match=f"{knob} has no effect"):
            job_of(model, run, **{knob: text})
    assert job_of(model, run_of(**{knob: text}), **{knob: text}).settings() == job_of(model).settings()


def test_a_later_classs_knob_is_refused_like_a_flag():
    with pytest.raises(ConfigError, match=r"set train\.learner\.optimizer\.learning_rate in task\(\) instead"):
        job_of(experiment(OwnOptimizer, LEARNING_RATE=1e-5))


def test_a_flag_that_says_what_is_so_already_is_accepted():
    flags = {"NUM_HEADS": "4", "OPTIMIZER": "adafactor", "SHARDING": "2d", "USE_FP8": "False"}
    assert job_of(experiments.TinyLm(), **flags).settings() == job_of(experiments.TinyLm()).settings()


def test_train_data_wins_over_constant_batches_unless_a_run_began_with_those():
    model = type("Synthetic", (experiments.TinyLm, SyntheticDataset), {})()
    assert job_of(model, TRAIN_DATA="a.txt").train_input.paths == "a.txt"
    run = run_of({"train_input": "LingvoInputAdaptor"}, TRAIN_DATA="a.txt")
    assert job_of(model, run, TRAIN_DATA="a.txt").train_input.cls.__name__ == "LingvoInputAdaptor"


def test_the_stand_in_text_is_only_for_those_who_name_no_data_and_no_open_model():
    outcome = command("--exp=TinyLm", "--tfds_data_dir=tfds", "--mesh=1,1,1")
    assert outcome.status == 2 and "--fdl.TRAIN_DATA=" in outcome.err
    stand_in_data.check(experiments.TinyLm(), job := job_of(experiments.TinyLm()), Overrides())
    job.task_config.train.init_from = "hf:folder"
    with pytest.raises(ConfigError, match="no data to fine-tune"):
        stand_in_data.check(experiments.TinyLm(), job, Overrides())
    stand_in_data.check(experiments.TinyLm(), job, Overrides(run=run_of()))


def test_a_zero_reaches_c4s_adam_except_in_a_run_of_the_first_release():
    model = experiment(TransformerLmSpmdAdam, DIMS_PER_HEAD=64, ADAM_BETA1=0, CLIP_GRADIENT_NORM_TO_VALUE=0)
    pinned = migrations.migrate_run({"version": 1, "starts": []})["defaults"]
    for defaults, expected in (({}, (0, 0)), (pinned, (0.9, 5))):
        adam = resolve(model, Overrides(defaults=defaults), devices=Devices(1)).job.task_config.train.learner.optimizer
        assert (adam.beta1, adam.clip_gradient_norm_to_value) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--prompt=a --prompt=b", "takes one --prompt"), ("--top_k=3", "Add --temperature=1"), ("--seed=3", "no effect")],
)
def test_decode_refuses_a_flag_that_it_would_ignore(flags, message):
    outcome = command("decode", "--exp=TinyLm", *flags.split())
    assert outcome.status == 2 and message in outcome.err

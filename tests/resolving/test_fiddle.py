"""Fiddle's own tools and flags work on Rebec's configs, and a saved config runs alone."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import fiddle as fdl
import jax
import numpy as np
import optax
import pytest
import yaml
from fiddle import absl_flags, selectors
from fiddle.codegen import codegen
from fiddle.experimental import auto_config, serialization, yaml_serialization

import rebec
from rebec import Config, ConfigError, layers
from rebec.cli.invocation import parse
from rebec.core import tags
from rebec.core.classes import is_shipped
from rebec.core.config import adopted
from rebec.core.config_trees import are_same
from rebec.experiments import TinyLm, TinyMlp, registry
from rebec.reports import finals
from rebec.resolving import saved_config
from rebec.resolving.overrides import Overrides, absolute_paths
from rebec.resolving.resolve import resolve
from rebec.resolving.target import open_target
from rebec.resolving.user_code import trust
from rebec.runs.directory import RunDirectory
from support import ROOT, SMALL, assert_close, command, experiment, rows, small_flags

STACK = "model.lm_tpl.stacked_transformer_tpl"
SOURCE = """
from typing import Annotated
import fiddle as fdl
import rebec
from fiddle.experimental import auto_config
from rebec import layers
from rebec.experiments import ParameterizedExperiment, TinyLm, TinyMlp

class Gain(fdl.Tag):
    "How much a norm amplifies."

class LoudNorm(layers.RmsNorm):
    gain: Annotated[float, Gain] = 1.0

    def __call__(self, x, paddings=None):
        return self.gain * super().__call__(x)

class Loud(TinyLm):
    NORM = fdl.Config(LoudNorm)
    UNUSED = fdl.Config(LoudNorm)

    def task(self):
        task = super().task()
        task.model.lm_tpl.final_ln_tpl = self.NORM
        return task

def instance(depth=3):
    return TinyLm(NUM_LAYERS=depth)

@auto_config.auto_config
def automatic(depth=3):
    return TinyLm(NUM_LAYERS=depth)

def only_task(depth=3):
    return instance(depth).task()

def whole(depth=3):
    training, *evaluation = instance().datasets()
    return fdl.Config(ParameterizedExperiment, only_task(depth), training, evaluation)

def mlp(data):
    return TinyMlp(TRAIN_DATA=data, NUM_TRAIN_STEPS=1)

def double(task):
    task.model.lm_tpl.stacked_transformer_tpl.num_layers *= 2

def double_all(config):
    double(config.task)
    config.training_dataset.batch_size *= 2
"""


@pytest.fixture(autouse=True)
def _a_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("configs.py").write_text(SOURCE)
    yield
    sys.modules.pop("configs", None)


def settings_of(*flags):
    with open_target(parse(["show", "--mesh=1,1,1", *flags]).request) as target:
        return target.resolved.job.settings()


def test_fiddles_formats_give_back_the_same_config():
    task = TinyLm().task()
    assert serialization.load_json(serialization.dump_json(task)) == task
    assert "- xavier" in yaml_serialization.dump_yaml(task.model.set(params_init=layers.WeightInit.Xavier(2.0)))
    for generate in (codegen.new_codegen, codegen.auto_config_codegen):
        Path(f"{generate.__name__}.py").write_text(generate(task))
        fixture = runpy.run_path(f"{generate.__name__}.py")["config_fixture"]
        assert are_same(adopted(getattr(fixture, "as_buildable", fixture)()), task)
    loaded = serialization.load_json(serialization.dump_json(task))
    assert len(list(selectors.select(loaded, tag=tags.Layout))) == len(list(selectors.select(task, tag=tags.Layout)))


def test_fdl_build_gives_the_layer_that_instantiate_gives():
    config = Config(layers.TransformerFeedForward, input_dims=4, hidden_dims=8, ln_tpl=fdl.Config(layers.RmsNorm))
    x = np.ones((1, 2, 4), np.float32)
    built, instantiated = (
        jax.eval_shape(make(config).init, jax.random.key(0), x) for make in (fdl.build, rebec.instantiate)
    )
    assert built == instantiated and list(built["params"]["layer_norm"]) == ["scale"]


def test_fdl_build_names_instantiate_where_it_cannot_build_a_template():
    with pytest.raises(ConfigError, match=r"rebec\.instantiate"):
        fdl.build(TinyMlp(OPTIMIZER="adamw").task())


def test_history_names_the_users_line():
    config = Config(layers.RmsNorm).set(dim=3)
    assert config.__argument_history__["dim"][-1].location.filename == __file__


def test_auto_config_gives_a_template():
    @auto_config.auto_config
    def softmax():
        return layers.SharedEmbeddingSoftmax(soft_cap_logits=5.0, params_init=layers.WeightInit.Gaussian(0.1))

    class Mine(TinyLm):
        def task(self):
            task = super().task()
            task.model.lm_tpl.softmax_tpl = softmax.as_buildable()
            return task

    template = rebec.resolve(Mine(**SMALL)).task.model.lm_tpl.softmax_tpl
    assert (template.soft_cap_logits, template.params_init) == (5.0, layers.WeightInit("gaussian", 0.1))


def halving(step, every):
    return 0.5 ** (step // every)


@pytest.mark.parametrize("schedule", [fdl.Partial(halving, every=2), fdl.Partial(optax.exponential_decay, 1.0, 2, 0.5)])
def test_a_partial_is_a_schedule(schedule):
    optimizer = rebec.instantiate(rebec.resolve(TinyMlp(LR_SCHEDULE=schedule)).task).train.learner.optimizer
    assert optimizer.get_learning_rate(4) == pytest.approx(TinyMlp.LEARNING_RATE / 4)


def test_positional_arguments_are_built():
    chain = rebec.instantiate(Config(optax.chain, Config(optax.clip, 1.0), fdl.Config(optax.scale, -2.0)))
    assert chain.update(np.float32(3), chain.init(np.float32(0)))[0] == -2


def test_a_chain_is_an_optimizer_and_equals_the_plain_optax_loop():
    chain = Config(optax.chain, Config(optax.clip_by_global_norm, 0.1), Config(optax.sgd, 0.5, momentum=0.9))
    model = TinyMlp(OPTIMIZER=chain, LR_SCHEDULE="constant", WARMUP_STEPS=0, WEIGHT_DECAY=0)
    job = resolve(model, Overrides({"OPTIMIZER.momentum": "0.5"}, "1,1,1")).job
    program = job.built_on(job.abstract_mesh, job.sample_batch())
    params = {path: np.full(weight.shape, 0.1, np.float32) for path, weight in program.weights.items()}
    ours = program.learner.transformation(program.weights)
    plain = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.5))

    def second_update(rule):
        return rule.update(params, rule.update(params, rule.init(params), params)[1], params)[0]

    assert_close(jax.jit(lambda: second_update(ours))(), jax.jit(lambda: second_update(plain))(), atol=1e-7)


@pytest.mark.parametrize(
    "flag",
    [
        "--fdl_config=configs.instance(depth=5)",
        "--fdl_config=configs.py:automatic(5)",
        "--fdl=config:configs.only_task(5)",
        "--fdl=config:configs.whole(5)",
        "--fdl=config:TinyLm(NUM_LAYERS=5)",
    ],
)
def test_a_function_or_a_call_names_an_experiment(flag):
    table = settings_of(flag, "--fdl=set:task.train.random_seed=7")
    assert (table[f"{STACK}.num_layers"], table["train_input.input_random_seed"]) == (5, 7)


def test_the_newer_flag_applies_its_parts_in_order():
    base, double, three = "--fdl=config:TinyLm", "--fdl=fiddler:configs.double", f"--fdl=set:{STACK}.num_layers=3"
    assert settings_of(base, three, double)[f"{STACK}.num_layers"] == 6
    assert settings_of(base, double, three)[f"{STACK}.num_layers"] == 3
    table = settings_of("--fdl_config=configs.whole", "--fiddler=configs.double_all")
    assert (table[f"{STACK}.num_layers"], table["train_input.batch_size"]) == (6, 2 * TinyLm.BATCH_SIZE)


@pytest.mark.parametrize(
    ("flags", "path", "value"),
    [
        (["--fdl_tag.configs.Gain=2"], "model.lm_tpl.final_ln_tpl.gain", 2.0),
        (["--fdl.NORM.gain=3"], "model.lm_tpl.final_ln_tpl.gain", 3.0),
        (["--fdl.OPTIMIZER=lion", "--fdl.OPTIMIZER.b1=0.8"], "train.learner.optimizer.rule.b1", 0.8),
        (["--fdl.LR_SCHEDULE.min_ratio=0.5"], "train.learner.optimizer.lr_schedule.min_ratio", 0.5),
        (["--fdl.train_input.batch_size=24"], "train_input.batch_size", 24),
        (["--fdl.eval_inputs.batch_size=24"], "eval_inputs[0].batch_size", 24),
        ([], "model.lm_tpl.final_ln_tpl.gain", 1.0),
    ],
)
def test_a_flag_reaches_tags_inputs_and_the_configs_in_knobs(flags, path, value):
    assert settings_of("--exp=configs.Loud", *flags)[path] == value
    assert "gain" not in sys.modules["configs"].Loud.NORM.__arguments__


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--fdl_tag.configs.Gian=2", "Did you mean configs.Gain?"),
        ("--fdl.UNUSED.gain=2", "UNUSED has no effect"),
        ("--fdl.NORM.gian=2", "Did you mean NORM.gain?"),
        ("--fdl.NORM.dim=2", "a layer above makes it 128"),
        ("--fdl.OPTIMIZER.b7=2", "OPTIMIZER has no field b7"),
        ("--fdl.train_input.batch_size=0", "must be a whole number from 1"),
        ("--fdl.train_input.paths=a.txt", "leaves the evaluation behind"),
        ("--fdl.eval_inputs[3].batch_size=2", "has no field"),
        ("--fdl=sett:a=1", "--fdl needs config:"),
        ("--fdl=config:TinyLm", "named twice"),
    ],
)
def test_a_flag_that_would_not_take_effect_is_refused(flag, message):
    outcome = command("show", "--exp=configs.Loud", "--mesh=1,1,1", flag)
    assert outcome.status == 2 and message in outcome.err, outcome.err


def test_a_saved_config_gives_the_same_run_which_resumes_without_the_file(text_file):
    flags = [*small_flags(text_file, NUM_TRAIN_STEPS=2), "--exp=configs.py:Loud", "--fdl.NORM.gain=2"]
    assert command("show", *flags, "--to=saved.json").status == 0
    assert command(*flags, "--job_log_dir=original").status == 0
    sys.modules.pop("configs")
    assert command("--fdl_config_file=saved.json").status == 0
    assert [row["loss"] for row in rows("runs/Loud")] == [row["loss"] for row in rows("original")]
    for file in ("saved.json", "configs.py"):
        os.remove(file)
    sys.modules.pop("configs")
    assert command("show", "--job_log_dir=runs/Loud", "--json").json["config"]["model.lm_tpl.final_ln_tpl.gain"] == 2


def test_a_saved_schedule_follows_a_new_length_and_why_names_the_file():
    saved_config.save(resolve(TinyMlp(NUM_TRAIN_STEPS=100, SEED=7), Overrides(mesh="1,1,1")).job, Path("saved.json"))
    end = "train.learner.optimizer.lr_schedule.decay_end"
    assert settings_of("--exp=saved.json", "--fdl.NUM_TRAIN_STEPS=1000")[end] == 1000
    assert settings_of("--exp=saved.json", "--fdl.NUM_TRAIN_STEPS=1000", "--fdl.LR_SCHEDULE.decay_end=50")[end] == 50
    last = command("show", "--exp=saved.json", "--why=task.train.random_seed", "--json").json[-1]
    assert last == {"value": 7, "source": "the saved config"}


def test_a_run_finds_the_files_of_a_saved_config_from_another_folder(text_file, monkeypatch):
    shutil.copy(text_file, "a.txt")
    model = TinyMlp(TRAIN_DATA="a.txt", NUM_TRAIN_STEPS=1, BATCH_SIZE=4)
    saved_config.save(resolve(model, Overrides(mesh="1,1,1")).job, Path("saved.json"))
    assert command("--exp=saved.json", "--job_log_dir=run").status == 0
    monkeypatch.chdir("run")
    assert command("eval", "--job_log_dir=.", "--json").json["step"] == 1
    assert finals.known_values(RunDirectory("."))["BATCH_SIZE"] == 4


def test_a_flags_relative_path_is_kept_as_an_absolute_one():
    flags = {"train_input.paths": "a.txt", "eval_inputs.paths": "b.txt"}
    kept = absolute_paths(*resolve(TinyMlp(), Overrides(flags, "1,1,1")))
    assert {name: kept[name] for name in flags} == {name: repr(os.path.abspath(file)) for name, file in flags.items()}


def test_a_later_flag_wins_on_a_resume_and_a_new_fiddler_keeps_the_earlier_paths():
    earlier = Overrides({"eval_inputs.batch_size": "2", "eval_inputs[0].batch_size": "3"}, fiddlers=("set:a=1", "m.f"))
    merged = Overrides({"eval_inputs.batch_size": "8"}, fiddlers=("m.g",)).over(earlier)
    assert list(merged.settings.values()) == ["3", "8"] and merged.fiddlers == ("set:a=1", "m.g")


def test_a_sweep_refuses_trials_that_would_be_the_same_run(text_file):
    flags = ["--exp=TinyMlp", f"--fdl.TRAIN_DATA={text_file}", "--vary=SEED=1,2", "--fdl.train.random_seed=3"]
    assert "would be the same run" in command("sweep", *flags, "--dry_run").err


def test_a_run_from_a_function_keeps_its_code(text_file):
    assert command(f"--fdl_config=configs.mlp({str(text_file)!r})").status == 0
    os.remove("configs.py")
    sys.modules.pop("configs")
    assert command("eval", "--job_log_dir=runs/mlp", "--json").json["step"] == 1


def test_python_and_yaml_hold_the_same_config_and_replace_only_saved_files():
    job = resolve(TinyLm(), Overrides(mesh="1,1,1")).job
    for name in ("saved.py", "saved.yaml", "saved.yaml"):
        saved_config.save(job, Path(name))
    assert command("show", "--exp=saved.py:config", "--json").json["config"] == job.settings()
    assert settings_of("--exp=saved.py:config", "--fiddler=configs.double")[f"{STACK}.num_layers"] == 4
    assert yaml.load(Path("saved.yaml").read_text(), yaml.BaseLoader)["training_dataset"]["batch_size"] == "16"
    with pytest.raises(ConfigError, match="did not write it"):
        saved_config.save(job, Path("configs.py"))


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"LR_SCHEDULE": fdl.Partial(lambda step: 1.0)}, "cannot be saved"),
        ({"TRAIN_DATA": "https://me:hunter2secret@host/a.txt"}, "training_dataset.paths holds a credential"),
    ],
)
def test_what_a_file_cannot_or_must_not_hold_is_refused(knobs, message):
    with pytest.raises(ConfigError, match=message):
        saved_config.save(resolve(experiment(**knobs), Overrides(mesh="1,1,1")).job, Path("saved.json"))
    assert not Path("saved.json").exists()


def test_anothers_config_imports_code_only_with_consent(monkeypatch):
    for name in ("configs.Loud", "TinyLm"):
        assert command("show", f"--exp={name}", "--mesh=1,1,1", f"--to={name}.json").status == 0
    assert trust.account() not in Path("TinyLm.json").read_text()
    forged = Path("TinyLm.json").read_text().replace('"rebec.layers.models"', '"rebec.cluster.local"')
    Path("forged.json").write_text(forged.replace('"LanguageModel"', '"subprocess.Popen"'))
    assert "--trust_remote_code" in command("show", "--fdl_config_file=forged.json").err
    sys.modules.pop("configs")
    monkeypatch.setenv(trust.ACCOUNT_VARIABLE, "another")
    assert (
        "names configs." in command("show", "--fdl_config_file=configs.Loud.json").err and "configs" not in sys.modules
    )
    assert settings_of("--fdl_config_file=configs.Loud.json", "--trust_remote_code")
    assert settings_of("--fdl=config_file:TinyLm.json")
    text = absl_flags.FiddleFlagSerializer().serialize(TinyLm(NUM_LAYERS=5).task())
    assert settings_of(f"--fdl={text}")[f"{STACK}.num_layers"] == 5


@pytest.mark.slow
def test_every_shipped_experiment_is_the_same_when_a_new_process_loads_it():
    tables = {}
    for cls in filter(is_shipped, registry.get_all().values()):
        job = resolve(cls(), Overrides(mesh="1,1,1,1" if hasattr(cls, "NUM_STAGES") else "1,1,1")).job
        saved_config.save(job, Path(f"{cls.__name__}.json"))
        tables[cls.__name__] = job.settings()
    program = (
        "import glob, json; from rebec.cli.invocation import parse; from rebec.resolving.target import open_target\n"
        "for file in glob.glob('*.json'):\n"
        "    with open_target(parse(['show', f'--fdl_config_file={file}']).request) as ((_, job), _, _):\n"
        "        print(json.dumps([job.name, job.settings()]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert dict(map(json.loads, printed.splitlines())) == tables

"""A run keeps what it needs of the user's code; and `check` finds code that depends on the mesh."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import rebec
from support import ROOT, SMALL, command, process, small, small_flags

KNOBS = "".join(f"    {name} = {value}\n" for name, value in SMALL.items())

MESH_DEPENDENT = """
import jax
from rebec import experiments, layers

class PerShard(layers.BaseActivation):
    def __call__(self, x):
        return jax.nn.relu(x) * (1 + 0.5 * (self.mesh_shape[2] - 1))

class WrongGradient(layers.BaseActivation):
    def __call__(self, x):
        return jax.nn.relu(x + 0.01 * (jax.sharding.get_abstract_mesh().size - 1) * (x - jax.lax.stop_gradient(x)))

class Lm(experiments.TinyLm):
    pass
"""


@pytest.mark.slow
def test_a_package_and_its_relative_data_are_rebuilt_from_the_run_alone(text_file):
    Path("my work/lab").mkdir(parents=True)
    os.chdir("my work")
    shutil.copy(text_file, "a.txt")
    Path("lab/__init__.py").touch()
    Path("lab/sizes.py").write_text("SLOPE = 0.25\n")
    Path("lab/lm.py").write_bytes(
        (
            "\ufeffimport numpy\nfrom rebec import experiments, layers\nfrom . import sizes\nprint('importing')\n"
            "class Leaky(layers.LeakyReLU):\n    negative_slope: float = sizes.SLOPE\n"
            f"class MyLm(experiments.TinyLm):\n{KNOBS}    TRAIN_DATA = '*.txt'\n    ACTIVATION_CLS = Leaky\n"
            "    def task(self):\n"
            "        task = super().task().set(early_stopping_fn=lambda *_: False)\n"
            "        lm, shared = task.model.lm_tpl, layers.RmsNorm.config(intermediate_dtype=numpy.float32)\n"
            "        lm.final_ln_tpl = lm.stacked_transformer_tpl.transformer_layer_params_tpl.ln_tpl = shared\n"
            "        return task\n"
        )
        .replace("\n", "\r\n")
        .encode()
    )
    trained = process(
        "--exp=lab.lm.MyLm", "--job_log_dir=../run", "--fdl.ICI_MESH_SHAPE=[1,4,2]", "--cpu_devices=8", "--json"
    )
    assert trained.json["step"] == 6
    shutil.rmtree("lab")
    os.chdir("..")
    scored = process("eval", "--job_log_dir=run", "--json")  # On one device.
    assert scored.json["loss"] == pytest.approx(trained.json["eval_loss"], rel=1e-5)

    assert "already finished" in command("--job_log_dir=run").err  # So the rebuilt config is the stored one.

    shutil.copytree("run", "other")
    Path("other/experiment/source/lab/sizes.py").write_text("SLOPE = 0.5\n")
    layers = [rebec.load(run)[0].model.lm_tpl.stacked_transformer_tpl for run in ("run", "other")]
    slopes = [x.transformer_layer_params_tpl.tr_fflayer_tpl.activation_tpl.negative_slope for x in layers]
    assert slopes == [0.25, 0.5]


@pytest.mark.slow
def test_a_notebooks_class_with_methods_still_trains_and_names_what_was_not_kept(text_file):
    class InNotebook(type(small(text_file))):
        def task(self):
            return super().task().set(early_stopping_fn=lambda *_: False)

    assert rebec.train(InNotebook, "run").step == 6
    outcome = process("eval", "--job_log_dir=run")
    assert outcome.status == 2 and "could not keep the methods of InNotebook" in outcome.err
    assert command("export", "--job_log_dir=run", "--to=out").status == 0


def test_a_run_keeps_a_notebooks_knobs_but_does_not_pin_an_edited_files_data(text_file):
    rebec.train(small(text_file, MAX_SEQ_LEN=np.int64(16), HELPER=3), "run")
    assert command("show", "--job_log_dir=run", "--json").json["knobs"]["MAX_SEQ_LEN"] == 16

    Path("a.txt").write_text("aaaa")
    Path("longer.txt").write_text("bbbbbbbb")
    source = f"from rebec.experiments import TinyLm\nclass Lm(TinyLm):\n{KNOBS}    TRAIN_DATA = '{text_file}'\n"
    Path("lm.py").write_text(f"{source}    EVAL_DATA = 'a.txt'")
    assert command("--exp=lm.py:Lm").status == 0
    Path("lm.py").write_text(f"{source}    EVAL_DATA = 'longer.txt'")
    assert [command("eval", flag, "--json").json["tokens"] for flag in ("--exp=lm.py:Lm", "--job_log_dir=runs/Lm")] == [
        9,
        5,
    ]


PROJECT = """
import json, sys
from pathlib import Path
sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parent.parent)]
import optax, rebec
from project_lib import BASE
from project_rates import BETA

class Lm(BASE):
{knobs}    TRAIN_DATA = str(Path(__file__).with_name("a.txt"))
    SEED = json.loads(Path(__file__).with_name("seed.json").read_text())
    LEARNING_RATE = BETA / 100
    OPTIMIZER = rebec.Config(lambda learning_rate: optax.adam(learning_rate, b1=0.9))
"""


@pytest.mark.slow
def test_a_copy_of_the_code_finds_what_lies_beside_the_original_and_no_edit_is_lost(text_file):
    (folder := Path("ml-packages/configs")).mkdir(parents=True)
    shutil.copy(text_file, folder / "a.txt")
    (folder.parent / "project_lib.py").write_text("from rebec.experiments import TinyLm as BASE")
    files = {"seed.json": "7", "project_rates.py": "BETA = 0.9", "lm.py": PROJECT.format(knobs=KNOBS)}
    for name, content in files.items():
        (folder / name).write_text(content)
    exp = [f"--exp={folder}/lm.py:Lm", "--job_log_dir=run"]
    assert process("launch", "--cluster=local", *exp, "--json").json["step"] == 6

    (folder / "project_rates.py").write_text("BETA = 0.75")
    assert process("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=7").status == 0  # With the run's own 0.9.
    (folder / "lm.py").write_text(files["lm.py"].replace("b1=0.9", "b1=0.1"))
    outcome = process(*exp, "--fdl.NUM_TRAIN_STEPS=8", "--allow_config_change")
    assert outcome.err.count("<lambda> (code ") == 2 and "lm.py has changed" in outcome.err
    earlier = {file.name: file.read_text() for file in Path("run/experiment/before_start_3/source").iterdir()}
    assert earlier == {name: files[name] for name in ("lm.py", "project_rates.py")}


def test_check_passes_a_sound_model_and_lists_its_collectives(text_file):
    outcome = command(
        "check", *small_flags(text_file, DROPOUT_PROB=0.1, FPROP_DTYPE="bfloat16"), "--mesh=1,2,4", "--json"
    )
    alone, split = outcome.json["meshes"]
    assert outcome.json["ok"] and "float32 compute and momentum" in outcome.err
    assert (alone["mesh"], alone["collectives"], split["mesh"]) == ([1, 1, 1], {}, [1, 2, 4])
    assert 0 < split["max_difference"] < 1e-5 and split["collectives"]["all-gather"] > 0


@pytest.mark.parametrize(
    ("layer", "where"), [("PerShard", "in step 1 the loss differs"), ("WrongGradient", "in step 1 the gradient of lm/")]
)
def test_check_fails_on_a_layer_that_depends_on_the_mesh(text_file, layer, where):
    Path("bad.py").write_text(MESH_DEPENDENT)
    outcome = command("check", *small_flags(text_file, ACTIVATION_CLS=layer), "--exp=bad.py:Lm", "--mesh=1,1,2")
    assert outcome.status == 1 and f"On 1,1,2, {where}" in outcome.out


def test_plain_flax_modules_are_shown_and_trained_and_their_annotations_are_checked():
    example = ROOT / "examples" / "cross_attention.py"
    flags = [f"--exp={example}:CrossAttention", "--mesh=2,4", "--json"]
    held = {weight["path"]: weight["device_shape"] for weight in command("show", *flags).json["weights"]}
    assert (held["attention/query/kernel"], held["attention/out/kernel"]) == ([32, 2, 4], [2, 4, 32])
    assert (held["memory/Embed_0/embedding"], held["memory/LayerNorm_0/scale"]) == ([26, 8], [8])
    assert command(*flags).json["loss"] < 2

    Path("short.py").write_text(example.read_text().replace('kernel, None, "model", None)', 'kernel, None, "model")'))
    refused = command("show", "--exp=short.py:CrossAttention")
    assert refused.status == 2 and "attention/key/kernel has shape [32, 8, 4]" in refused.err


@pytest.mark.parametrize("axes", ['None, "modle"', '"model", "model"', 'None, None, "model"'])
def test_a_wrong_annotation_on_a_plain_flax_module_is_named(axes):
    source = (ROOT / "examples" / "cross_attention.py").read_text()
    Path("wrong.py").write_text(source.replace('normal(1.0), None, "model")', f"normal(1.0), {axes})"))
    refused = command("show", "--exp=wrong.py:CrossAttention", "--mesh=2,4")
    assert refused.status == 2 and "Embed_0/embedding has shape [26, 32]" in refused.err

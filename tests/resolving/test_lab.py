"""A lab's project: short names, golden configs, and who set what."""

import os
import pydoc
import shutil
from pathlib import Path

import optax
import pytest

import rebec
from rebec import ConfigError
from rebec.experiments import TinyLm, TinyMlp, TinyPipelineLm
from rebec.resolving import golden, summary
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lab as labs
from support import ROOT, command, experiment

STACK = "model.lm_tpl.stacked_transformer_tpl"
ATTENTION = f"{STACK}.transformer_layer_params_tpl.tr_atten_tpl"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)  # This restores the path afterwards.
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/lab", tmp_path / "project"))
    yield Path.cwd()
    labs.start([], None)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def statuses(*flags):
    outcome = command("golden", "golden", "--json", *flags)
    return outcome.status, {row["name"]: row["status"] for row in outcome._replace(status=0).json}


def test_a_projects_experiments_are_listed_by_tag_and_found_from_a_subfolder(lab):
    os.chdir("golden")
    assert [row["name"] for row in command("list", "--tag=ablation", "--json").json] == ["WithDropout"]
    assert "Did you mean ablation?" in command("list", "--tag=ablations").err
    changes = command("diff", "--exp=Smoke", "--against=Baseline", "--json").json
    assert {"path": f"{STACK}.num_layers", "old": 2, "new": 1} in changes


def test_classes_that_are_registered_in_a_loop_are_found_and_a_clash_is_refused(lab):
    Path("more.py").write_text(
        "import rebec\nfor n in (3, 4):\n"
        "    rebec.register(type(f'Deep{n}', (rebec.experiments.TinyLm,), {'NUM_LAYERS': n}), tags='deep')\n"
        "@rebec.register\nclass TinyLm(rebec.experiments.TinyLm): pass\n"
    )
    names = [row["name"] for row in command("list", "--module=more.py", "--json").json]
    assert {"Deep3", "Deep4", "more.TinyLm", "Baseline"} <= set(names) and "TinyLm" not in names
    for name in ("--exp=Deep4", "--exp=more.Deep4"):
        assert command("show", name, "--module=more", "--why=NUM_LAYERS", "--json").json[-1]["value"] == 4
    assert "could be any of" in command("show", "--exp=TinyLm", "--module=more").err
    Path("twice.py").write_text(Path("more.py").read_text().replace("Deep{n}", "Deep"))
    assert "registers two experiments named Deep" in command("list", "--module=twice").err
    assert "No experiment is named Deep4" in command("show", "--exp=Deep4").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\xef\xbb\xbf[tool.Rebec]\r\nmodules = "lab.experiments"\r\n', None),
        (b'[tool.rebec]\nmodule = ["lab.experiments"]', "has no key module. Did you mean modules?"),
        (b'[tool.rebec]\nmodules = ["lab.experiment"]', "names lab.experiment, but no such module"),
        (b"[tool.rebec]\nmodules = [lab]", "must be TOML"),
        ('[tool.rebec]\nmodules = ["lab"]'.encode("utf-16"), "saved as UTF-8"),
    ],
)
def test_a_pyproject_is_read_as_users_save_it_or_refused_with_the_cause(lab, content, message):
    Path("pyproject.toml").write_bytes(content)
    outcome = command("list")
    assert (outcome.status == 2 and message in outcome.err) if message else "Baseline" in outcome.out


def test_golden_names_the_experiments_that_an_edit_changed_and_touches_only_its_own_files(lab):
    assert statuses() == (0, dict.fromkeys(["Baseline", "Ladder", "Smoke", "WithDropout"], "same"))
    edit("lab/base.py", "DROPOUT_PROB = 0.1", "DROPOUT_PROB = 0.25")
    edit("lab/experiments.py", "class Smoke", "class Quick")
    Path("golden/notes.txt").write_text("mine")
    Path("golden/Ladder.txt").write_bytes(Path("golden/Ladder.txt").read_bytes().replace(b"\n", b"\r\n"))
    expected = {"Baseline": "same", "Ladder": "same", "Quick": "new", "WithDropout": "changed", "Smoke": "removed"}
    assert statuses() == (1, expected)
    assert f"+{STACK}.dropout_prob = 0.25" in command("golden", "golden").out
    assert statuses("--update") == (0, expected) and statuses()[0] == 0
    assert Path("golden/notes.txt").exists() and not Path("golden/Smoke.txt").exists()

    edit("lab/base.py", "NUM_LAYERS = 1", "NUM_LAYERS = -1")
    assert statuses("--update")[1]["Quick"] == "refused" and Path("golden/Quick.txt").exists()
    Path("golden/Quick.txt").write_text("mine")
    assert "did not write it" in command("golden", "golden", "--update").err


def test_a_golden_config_holds_no_folder_and_needs_no_devices_or_weights(tmp_path):
    knobs = {"TRAIN_DATA": tmp_path / "a.txt", "INIT_FROM": "runs/absent", "PERCORE_BATCH_SIZE": 2}
    text = golden.text_of(type(experiment(ICI_MESH_SHAPE=[1, 64, 2], **knobs)))
    lines = ['train_input.paths = "./a.txt"', 'train.init_from = "runs/absent"', "train_input.batch_size = 256"]
    assert set(lines) <= set(text.splitlines()) and str(tmp_path) not in text


def why(path, *flags):
    steps = command("show", f"--why={path}", "--json", *flags).json
    return [step["value"] for step in steps], [step["source"] for step in steps]


def test_why_follows_a_field_from_its_default_through_knobs_fiddlers_and_flags(lab):
    path = f"{ATTENTION}.atten_logit_cap"
    flags = ["--exp=Smoke", "--fiddler=lab.fiddlers.cap_logits", f"--fdl.{path}=5"]
    values, (default, knob, fiddler, flag) = why(path, *flags)
    assert values == [0, 50, 30, 5] and default == "the default of DotProductAttention"
    assert knob.startswith("ATTEN_LOGIT_CAP (TransformerLmSpmdAdafactor, ")
    assert (fiddler, flag) == ("lab/fiddlers.py:10", f"--fdl.{path}")


def test_why_shows_what_a_parent_fills_in_and_which_class_set_a_knob(lab):
    values, sources = why(f"{ATTENTION}.input_dim", "--exp=Smoke")
    assert values == [0, 64] and sources[-1].startswith("filled in by Transformer, at ")
    values, sources = why("NUM_TRAIN_STEPS", "--exp=Smoke")
    assert values[-2:] == [200, 5] and sources[-1].startswith("Debug, lab/base.py:")
    assert "Did you mean train.random_seed?" in command("show", "--exp=Smoke", "--why=train.random_sed").err


def test_keywords_set_knobs_and_resolve_gives_what_would_run():
    job = rebec.resolve(TinyLm(NUM_LAYERS=1, BATCH_SIZE=8, ICI_MESH_SHAPE=[1, 2, 1]))
    assert (job.task.model.lm_tpl.stacked_transformer_tpl.num_layers, job.train_input.batch_size) == (1, 8)
    assert job.mesh == {"replica": 1, "data": 2, "mdl": 1} and TinyLm.NUM_LAYERS == 2
    with pytest.raises(ConfigError, match=r"has no knob num_layers\. Did you mean NUM_LAYERS"):
        TinyLm(num_layers=1)
    with pytest.raises(ConfigError, match="DECAY_END has no effect"):
        rebec.resolve(TinyLm(LR_SCHEDULE="constant", DECAY_END=77))


def test_a_run_keeps_a_keyword_that_holds_a_config(text_file):
    optimizer = rebec.Config(optax.sgd, momentum=0.5)
    rebec.train(TinyMlp(OPTIMIZER=optimizer, TRAIN_DATA=str(text_file), NUM_TRAIN_STEPS=1), "run")
    assert command("show", "--job_log_dir=run", "--json").json["config"]["train.learner.optimizer.rule.momentum"] == 0.5


def test_help_and_show_give_each_knobs_meaning(lab):
    meanings = command("show", "--exp=Smoke", "--json").json["meanings"]
    assert meanings["WIDTH"] == "The width of the residual stream." and "learning rate" in meanings["LEARNING_RATE"]
    text = pydoc.plain(pydoc.render_doc(TinyLm))
    assert "NUM_LAYERS = 2" in text and meanings["LEARNING_RATE"] in text


def test_show_names_the_knobs_that_lost_to_a_shipped_default():
    mine = type("Mine", (rebec.experiments.TransformerLmSpmdAdafactor,), {"MODEL_DIMS": 32})
    notes = summary.describe(resolve(type("Piped", (TinyPipelineLm, mine), {})()))["notes"]
    assert any(note.startswith("Mine sets MODEL_DIMS, but the defaults of Tiny") for note in notes)


@pytest.mark.slow
def test_a_launched_job_takes_a_short_name_and_a_saved_config(lab, text_file):
    knobs = [f"--fdl.TRAIN_DATA={text_file}", "--fdl.WIDTH=32", "--fdl.NUM_TRAIN_STEPS=1", "--fdl.OPTIMIZER.b1=0.8"]
    flags = ["--exp=Smoke", "--fiddler=lab.fiddlers.cap_logits", *knobs]
    assert command("show", *flags, "--mesh=1,1,1", "--to=saved.json").status == 0
    named = command("launch", "--cluster=local", *flags, "--json").json
    saved = command("launch", "--cluster=local", "--fdl_config_file=saved.json", "--job_log_dir=saved", "--json").json
    assert named["loss"] == saved["loss"] and named["job_log_dir"].endswith("runs/Smoke")

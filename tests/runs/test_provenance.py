"""Weights that fit a model's shapes may still have been trained for another."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from data_files import word_tokenizer
from stored_runs import STORED

import rebec
from rebec import ConfigError, experiments, layers
from rebec.core import tags, tensor_files
from rebec.core.stored_arrays import StoredArray
from rebec.data import tokenizers
from rebec.resolving import pretrained
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.runs import provenance
from rebec.runs.directory import RunDirectory
from support import SMALL, apply_edits, command, experiment, small, small_flags

ONE_STEP = {"NUM_TRAIN_STEPS": 1, "EVAL_INTERVAL_STEPS": 0}
LAYER = "model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    """A folder with a `run`, its `words.json`, and its export as a lone file."""
    folder = tmp_path_factory.mktemp("trained")
    words = word_tokenizer(folder / "words.json", ["be,", "times", "is"])
    rebec.train(small(text_file, TOKENIZER=words, **ONE_STEP), folder / "run")
    assert command("export", f"--job_log_dir={folder / 'run'}", f"--to={folder / 'out'}").status == 0
    shutil.copy(folder / "out/model.safetensors", folder / "lone.safetensors")
    return folder


@pytest.fixture(params=["run", "run/checkpoints/checkpoint_00000001", "out", "lone.safetensors"])
def source(trained, request):
    return str(trained / request.param)


def start(model, allow_change=False, **edits):
    """Makes the checks that come before training, and returns the job."""
    resolved = resolve(model, Overrides(edits))
    pretrained.check_start(*resolved, RunDirectory("new"), allow_change)
    return resolved.job


def test_the_tokenizer_and_the_settings_come_with_the_weights(trained, source, text_file):
    job = start(small(text_file, INIT_FROM=source))
    tokenizer = job.open_input(job.train_input).tokenizer_of_ids()
    assert tokenizer.fingerprint == tokenizers.load(trained / "words.json").fingerprint
    changed = small(text_file, INIT_FROM=source, ACTIVATION_CLS="GELU", USE_REPEATED_LAYER=True, TOKENIZER="bytes")
    with pytest.raises(ConfigError, match="pass allow_config_change=True") as refusal:
        start(changed)
    _, activation, tokenizer, _ = str(refusal.value).splitlines()
    assert activation.endswith('activation_tpl: "ReLU" -> "GELU"') and tokenizer.endswith("-> bytes")
    assert start(changed, allow_change=True).train_input.tokenizer == "bytes"


@pytest.mark.parametrize("knobs", [{}, {"USE_REPEATED_LAYER": True, "DROPOUT_PROB": 0.3, "FPROP_DTYPE": "bfloat16"}])
@pytest.mark.parametrize("base", [experiments.TinyLm, experiments.TinyPipelineLm])
def test_stacking_and_the_way_of_training_are_no_change(trained, base, knobs):
    job = resolve(
        experiment(base, **SMALL | knobs | {"NUM_LAYERS": 4, "ICI_MESH_SHAPE": None}), Overrides(mesh=None)
    ).job
    assert provenance.changes(RunDirectory(trained / "run").settings, job.settings()) == []


def test_a_run_of_the_last_release_is_no_change_either():
    sizes = {"MODEL_DIMS": 8, "HIDDEN_DIMS": 16, "NUM_HEADS": 2, "NUM_LAYERS": 1, "MESH_SHAPE": [1, 1, 1]}
    start(experiment(experiments.TinyBert, INIT_FROM=STORED / "1.0.0/runs/Masked", **sizes))


def test_a_tokenizer_is_known_by_its_ids_and_not_by_its_file(trained, text_file):
    Path("resaved.json").write_text(json.dumps(json.loads((trained / "words.json").read_text()), indent=3))
    start(small(text_file, INIT_FROM=trained / "run", TOKENIZER="resaved.json"))
    swapped = word_tokenizer(Path("swapped.json"), ["be,", "is", "times"])
    with pytest.raises(ConfigError, match=r"tokenizer: .* -> swapped.json"):
        start(small(text_file, INIT_FROM=trained / "run", TOKENIZER=swapped))


@pytest.mark.parametrize("words", [["eval"], ["decode", "--max_tokens=0"], ["export", "--to=out"]])
def test_reading_a_run_under_other_settings_needs_consent(trained, words):
    flags = [*words, f"--job_log_dir={trained / 'run'}"]
    for setting, line in {"ATTEN_LOGIT_CAP=5": "atten_logit_cap: 50.0 -> 5.0", "TOKENIZER=bytes": "-> bytes"}.items():
        outcome = command(*flags, f"--fdl.{setting}")
        assert outcome.status == 2 and line in outcome.err and not Path("out").exists()
    if words != ["eval"]:  # Which would compile.
        assert command(*flags, "--fdl.ATTEN_LOGIT_CAP=5", "--allow_config_change").status == 0


@pytest.mark.slow
def test_a_fine_tune_keeps_its_tokenizer_and_init_from_is_never_ignored(trained, text_file):
    shutil.copytree(trained / "run", "base")
    flags = small_flags(text_file, **ONE_STEP)
    assert command(*flags, "--fdl.INIT_FROM=base").status == 0
    assert rebec.load_tokenizer("runs/TinyLm").fingerprint == rebec.load_tokenizer("base").fingerprint
    other = f"--fdl.INIT_FROM={trained / 'out'}"
    for words in (["train"], ["train", "--allow_config_change"], ["eval", "--job_log_dir=runs/TinyLm"]):
        outcome = command(*words, *flags, other)
        assert outcome.status == 2 and "has weights of its own" in outcome.err
    assert "may mean either's weights" in command("eval", *flags, "--fdl.INIT_FROM=base").err
    assert command("export", *flags, other, "--to=out", "--json").json["step"] == 0
    assert command("export", "--job_log_dir=runs/TinyLm", "--to=out").status == 2  # That is not the run's export.

    shutil.rmtree("base")
    for source in ("base", None):
        assert "already finished" in command(*flags, f"--fdl.INIT_FROM={source}").err


@pytest.mark.slow
def test_a_checkpoint_keeps_what_it_was_trained_with_when_its_run_changes(trained, text_file):
    shutil.copytree(trained / "run", "run")
    swapped = word_tokenizer(Path("swapped.json"), ["be,", "is", "times"])
    changes = {"ACTIVATION_CLS": "GELU", "TOKENIZER": swapped, "NUM_TRAIN_STEPS": 2}
    rebec.train(small(text_file, **ONE_STEP | changes), "run", allow_config_change=True)
    decode = ["decode", "--job_log_dir=run", "--max_tokens=0"]
    assert command(*decode).status == 0
    outcome = command(*decode, "--restore_checkpoint_step=1")
    assert outcome.status == 2 and '"ReLU" -> "GELU"' in outcome.err and "tokenizer: " in outcome.err
    job = start(small(text_file, INIT_FROM="run/checkpoints/checkpoint_00000001"))
    words = tokenizers.load(trained / "words.json")
    assert tokenizers.load(job.train_input.tokenizer).fingerprint == words.fingerprint


@pytest.mark.slow
def test_raw_ids_are_not_taken_for_bytes(text_file):
    np.save("ids.npy", np.arange(2000) % 288)
    rebec.train(small("ids.npy", **ONE_STEP), "run")
    Path("ids.npy").unlink()
    decode = ["decode", "--job_log_dir=run", "--max_tokens=0"]
    assert (outcome := command(*decode)).status == 2 and "--fdl.TOKENIZER=" in outcome.err
    assert command(*decode, "--fdl.TOKENIZER=bytes").status == 0
    with pytest.raises(ConfigError, match="Name theirs in TOKENIZER"):
        start(small(text_file, INIT_FROM="run"))
    start(small(text_file, INIT_FROM="run", TOKENIZER="bytes"))


def test_nor_are_those_of_a_large_model_from_elsewhere(text_file):
    tensor_files.write(Path("foreign.safetensors"), {"w": StoredArray.of(np.zeros(1))}, {})
    start(small(text_file, INIT_FROM="foreign.safetensors"))
    with pytest.raises(ConfigError, match="Name theirs in TOKENIZER"):
        start(small(text_file, INIT_FROM="foreign.safetensors", VOCAB_SIZE=32000))


def exported(model, edits):
    """A file with what an export of this model carries, and no weights."""
    task = apply_edits(model.task(), edits)
    found = provenance.Provenance("", rebec.runs.settings.flatten(task), tokenizers.BYTES)
    tensor_files.write(Path("model.safetensors"), {}, provenance.as_metadata(found))
    return found.settings


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_classifier_has_its_encoders_settings(is_repeated):
    layer = LAYER.replace("_tpl.transformer", "_tpl.block.transformer") if is_repeated else LAYER
    edits = {
        f"{layer}.tr_atten_tpl.use_rotary_position_emb": True,
        f"{layer}.tr_atten_tpl.rotary_position_emb_tpl.max_timescale": 77,
        f"{layer}.ln_tpl": rebec.Config(layers.RmsNorm, epsilon=0.01),
        f"{layer}.norm_policy": "post_skip",
        "model.lm_tpl.position_emb_tpl": None,
    }
    stored = exported(experiment(experiments.TinyBert, NUM_LAYERS=3, USE_REPEATED_LAYER=is_repeated), edits)
    knobs = {"INIT_FROM": "model.safetensors", "MESH_SHAPE": [1, 1, 1]}
    built = start(experiment(experiments.BertClassifier, **knobs)).settings()
    paths = [*edits, f"{layer}.ln_tpl.epsilon", "model.lm_tpl.stacked_transformer_tpl"]
    assert [built[path] for path in paths] == [stored[path] for path in paths]
    with pytest.raises(ConfigError, match='"ReLU" -> "GELU"'):
        start(experiment(experiments.BertClassifier, **knobs, ACTIVATION_CLS="GELU"))


def test_a_classifier_has_its_classes_unless_its_head_is_left_out():
    exported(experiment(experiments.BertClassifier, LABELS=(labels := [f"class {n}" for n in range(200, 0, -1)])), {})

    def classes(**knobs):
        model = experiment(experiments.BertClassifier, INIT_FROM="model.safetensors", MESH_SHAPE=[1, 1, 1], **knobs)
        return start(model).task_config.model.class_names

    assert classes() == labels
    assert classes(LABELS=["bad", "good"], INIT_SKIP="^classifier") == ["bad", "good"]
    with pytest.raises(ConfigError, match="class_names"):
        classes(LABELS=["bad", "good"])


def test_a_users_layer_needs_no_tag_on_a_size_that_it_names_as_ours_do():
    class OwnHead(layers.BaseLayer):
        num_classes: int = 2
        rank: Annotated[int, tags.Shape] = 2
        temperature: int = 2

    theirs = {"model": "OwnHead", "model.num_classes": 2, "model.rank": 2, "model.temperature": 2}
    ours = {"model": "OwnHead", "model.num_classes": 3, "model.rank": 3, "model.temperature": 3}
    assert provenance.changes(theirs, ours) == [("model.temperature", 2, 3)]

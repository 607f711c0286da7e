"""Weights that fit a model's shapes may still have been trained for another."""

import pytest
from data_files import word_tokenizer

import rebec
from rebec.experiments import TinyPipelineLm
from rebec.experiments.resolve import resolve
from rebec.trainer import provenance
from support import SMALL, captured_log, command, experiment, small


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("trained")
    words = word_tokenizer(folder / "words.json", ["be,", "times"])
    rebec.train(small(text_file, TOKENIZER=words, NUM_TRAIN_STEPS=1, EVAL_INTERVAL_STEPS=0), folder / "run")
    return str(folder / "run"), words


def warnings(model, source):
    job = resolve(model).job
    with captured_log() as log:
        provenance.warn_of_changes(job, source)
    return log.getvalue()


@pytest.mark.parametrize("knobs", [{}, {"USE_REPEATED_LAYER": True, "DROPOUT_PROB": 0.3, "FPROP_DTYPE": "bfloat16"}])
def test_stacking_and_the_way_of_training_are_no_change(trained, text_file, knobs):
    run, words = trained
    knobs = SMALL | knobs | {"NUM_LAYERS": 4, "TOKENIZER": words, "ICI_MESH_SHAPE": None}
    assert warnings(experiment(**knobs), run) == warnings(experiment(TinyPipelineLm, **knobs), run) == ""


@pytest.mark.parametrize("within", ["", "/checkpoints/checkpoint_00000001"])
def test_another_activation_or_tokenizer_is_named(trained, text_file, within):
    lines = warnings(small(text_file, ACTIVATION_CLS="GELU", USE_REPEATED_LAYER=True), trained[0] + within).splitlines()
    assert len(lines) == 2 and "activation_tpl=ReLU, and this model has GELU" in lines[0]
    assert "was trained with another tokenizer" in lines[1]


def test_so_is_a_setting_that_differs_when_a_run_is_read(trained):
    flags = ["decode", f"--job_log_dir={trained[0]}", "--max_tokens=0"]
    assert "was trained with" not in command(*flags).err
    assert "atten_logit_cap=50.0, and this model has 5.0" in command(*flags, "--fdl.ATTEN_LOGIT_CAP=5").err

"""What takes minutes: the whole catalogue, and learning for real."""

import subprocess
import sys

import chex
import pytest

import rebec
from support import ROOT, command, rows

pytestmark = pytest.mark.slow

TRANSFORMER = {"NUM_LAYERS": 2, "VOCAB_SIZE": 264, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32}
CATALOGUE = {
    "ClassificationModelAdam": {"NUM_LAYER": 2, "INPUT_DIM": 264, "HIDDEN_DIM": 16, "OUTPUT_DIM": 264},
    "TransformerBertPmapAdam": {**TRANSFORMER, "NUM_HEADS": 2, "DROPOUT_PROB": 0.1},
    "TransformerBertSpmdAdafactor": {**TRANSFORMER, "NUM_HEADS": 2, "USE_REPEATED_LAYER": True},
    "TransformerLmPmapAdam": {**TRANSFORMER, "NUM_HEADS": 2, "REL_POS_EMB_DIM": 4},
    "TransformerLmSpmdAdafactor": {**TRANSFORMER, "DIMS_PER_HEAD": 8, "USE_REPEATED_LAYER": True},
    "TransformerLmSpmdPipelineAdafactor": {**TRANSFORMER, "DIMS_PER_HEAD": 8, "SEPARATE_EMBEDDING": True},
}


@pytest.mark.parametrize(("name", "devices"), list(zip(CATALOGUE, [8, 1, 1, 1, 1, 8], strict=True)))
def test_each_class_trains_resumes_to_the_same_bits_and_evaluates(text_file, name, devices):
    knobs = CATALOGUE[name] | {"TRAIN_DATA": text_file, "MAX_SEQ_LEN": 16, "WARMUP_STEPS": 1, "NUM_TRAIN_STEPS": 4}
    mesh = "auto" if devices == 8 else "1,1,1,1" if "Pipeline" in name else "1,1,1"
    flags = [f"--exp={name}", f"--mesh={mesh}", *(f"--fdl.{knob}={value}" for knob, value in knobs.items())]
    straight = command(*flags, "--job_log_dir=straight", "--json").json
    assert command(*flags, "--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=2").status == 0
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=4", "--json").json["loss"] == straight["loss"]
    chex.assert_trees_all_equal(rebec.load("run")[1], rebec.load("straight")[1])
    assert command("eval", "--job_log_dir=run", "--json").json["loss"] == pytest.approx(straight["eval_loss"], rel=1e-2)


@pytest.mark.parametrize("name", ["TinyLm", "TinyBert", "TinyMlp"])
def test_each_preset_learns_the_standard_librarys_text(name):
    outcome = command(f"--exp={name}", "--fdl.NUM_TRAIN_STEPS=60", "--mesh=1,1,1")
    assert outcome.status == 0 and "Python's standard library" in outcome.err
    first, *_, last = rows(f"runs/{name}")
    assert last["eval_loss"] < first["loss"] - 2


def test_the_cross_attention_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "cross_attention.py"], text=True)
    assert "32 x 2 x 4" in output and "Every mesh gives the same run." in output

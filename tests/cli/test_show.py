import shutil
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import command, small_flags


def test_origins_name_the_class_or_flag_that_set_each_knob():
    Path("mine.py").write_text("from rebec.experiments import TinyMlp\nclass Mine(TinyMlp): HIDDEN_DIM = 8")
    flags = ["--exp=mine.py:Mine", "--fdl.SEED=2", "--mesh=1,1,1", "--origins", "--json"]
    expected = {"HIDDEN_DIM": "Mine", "NUM_LAYER": "TinyMlp", "BATCH_SIZE": "BaseExperiment"}
    expected |= {"SEED": "--fdl.SEED", "mesh": "--mesh"}
    assert expected.items() <= command("show", *flags).json["origins"].items()


def test_a_field_that_is_none_can_be_found():
    assert "\ntrain.init_from = null\n" in command("show", "--exp=TinyMlp").out


def test_the_largest_batch_is_never_held_in_memory(text_file):
    tracemalloc.start(1)
    try:
        outcome = command("show", *small_flags(text_file, BATCH_SIZE=2**23, MAX_SEQ_LEN=16))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcome.status == 0 and peak < 2**27  # That is less than one byte for each token.


def test_without_graphviz_only_its_source_can_be_written(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert command("show", "--exp=TinyMlp", "--graph=mlp.DOT").status == 0
    assert "ClassificationMLPModel" in Path("mlp.DOT").read_text()
    for file, message in (("mlp.svg", "program dot"), ("mlp.txt", "must end in")):
        outcome = command("show", "--exp=TinyMlp", f"--graph={file}")
        assert outcome.status == 2 and message in outcome.err and not Path(file).exists()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_setting_stays_text_in_the_graph():
    assert command("show", "--exp=TinyMlp", "--fdl.name=<b>&", "--graph=mlp.svg").status == 0
    assert "'<b>&'" in ElementTree.parse("mlp.svg").getroot().itertext()


def test_a_graph_replaces_only_a_graph():
    Path("mine.dot").write_text("digraph {}")
    outcome = command("show", "--exp=TinyMlp", "--graph=mine.dot")
    assert outcome.status == 2 and "did not write it" in outcome.err and Path("mine.dot").read_text() == "digraph {}"
    for name in ("first", "second"):
        assert command("show", "--exp=TinyMlp", f"--fdl.name={name}", "--graph=mlp.dot").status == 0
        assert name in Path("mlp.dot").read_text()

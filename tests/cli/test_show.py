import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import command


def test_origins_name_the_class_or_flag_that_set_each_knob():
    Path("mine.py").write_text("from rebec.experiments import TinyMlp\nclass Mine(TinyMlp): HIDDEN_DIM = 8")
    flags = ["--exp=mine.py:Mine", "--fdl.SEED=2", "--mesh=1,1,1", "--origins", "--json"]
    expected = {"HIDDEN_DIM": "Mine", "NUM_LAYER": "TinyMlp", "BATCH_SIZE": "BaseExperiment"}
    expected |= {"SEED": "--fdl.SEED", "mesh": "--mesh"}
    assert expected.items() <= command("show", *flags).json["origins"].items()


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

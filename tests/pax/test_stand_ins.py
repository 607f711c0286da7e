"""A name that Rebec lacks fails only where it is used, and then with a way out."""

import importlib.util
import sys
from pathlib import Path

import pytest

import rebec
from rebec.core.mesh import Devices
from rebec.pax import refused
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import loading
from support import command

FILE = Path(__file__).parent / "pax_files" / "data_libraries.py"
LIBRARIES = ("seqio", "t5", "tensorflow", "tensorflow_datasets", "lingvo")

pytestmark = pytest.mark.skipif(any(map(importlib.util.find_spec, LIBRARIES)), reason="A data library is installed.")


def imported(file):
    rebec.pax.install()
    return loading.import_file(file.absolute())


def test_a_file_that_only_imports_them_works_and_no_library_can_see_them():
    assert command("show", f"--exp={FILE}:Works", "--json").json["config"]["model.lm_tpl.final_ln_tpl"] == "Annotated"
    assert not [name for name in LIBRARIES if name in sys.modules or importlib.util.find_spec(name)]


def test_an_import_with_a_fallback_gets_its_error():
    module = imported(FILE)
    assert module.tensorflow_datasets is None and module.Norm is rebec.layers.LayerNorm


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("Works", "call", "Rebec has no praxis.layers.glam.GlamUniTransformerLmHParams: set num_experts"),
        ("Works", "config", "Rebec has no praxis.optimizers.Lion: set OPTIMIZER"),
        ("Works", "misspelt", "Did you mean LayerNorm?"),
        ("Works", "subclass", "gpu_fast_attention.GpuTritonFusedDotProductAttention: keep DotProductAttention"),
        ("Works", "decorated", "Rebec has no praxis.base_layer.registered"),
        ("Works", "number", "t5 is not installed. Install it, or name text files in TRAIN_DATA"),
        ("LacksParent", "nothing", "optimal_scaling.OptimalScalingC4: copy that class or"),
    ],
)
def test_a_use_gives_one_line_with_the_name_and_a_way_out(name, edit, message):
    outcome = command("show", f"--exp={FILE}:{name}", *([f"--fdl.EDIT={edit}"] if name == "Works" else []))
    assert outcome.status == 2 and message in outcome.err.splitlines()[-1], outcome.err


@pytest.mark.parametrize(("name", "missing"), [("ReadsSeqio", "SeqIOInput"), ("ReadsRecords", "TFRecordBertInput")])
def test_training_on_an_input_that_rebec_lacks_asks_for_files(name, missing):
    outcome = command(f"--exp={FILE}:{name}")
    assert outcome.status == 2 and missing in outcome.err and "--fdl.TRAIN_DATA=" in outcome.err.splitlines()[-1]


def test_a_stand_in_that_nothing_reads_is_refused_in_a_job():
    with pytest.raises(rebec.ConfigError, match=r"Rebec has no t5\.data\.Feature"):
        refused.check_job(*resolve(imported(FILE).Works(), Overrides({"EDIT": "value"}), devices=Devices(1)))


def test_an_installed_library_is_never_hidden_and_never_gets_a_stand_in(monkeypatch):
    folder = Path("site-packages").absolute()
    folder.mkdir()
    (folder / "seqio.py").write_text("IS_REAL = True")
    (folder / "t5.py").write_text("import tensorflow")
    monkeypatch.syspath_prepend(folder)
    Path("real.py").write_text("import seqio")
    Path("broken.py").write_text("import t5")
    try:
        assert imported(Path("real.py")).seqio.IS_REAL is True
    finally:
        sys.modules.pop("seqio")
    with pytest.raises(rebec.ConfigError, match="No module named 'tensorflow'"):
        imported(Path("broken.py"))

"""Records that a program passes as TRAIN_DATA, with no file of its own."""

import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from data_files import ids, tokens_of

import rebec
from rebec import ConfigError
from rebec.data import records
from support import SMALL, command, experiment

RECORDS = [{"text": f"Secret {n} is {n * n}.", "id": np.int64(n)} for n in range(40)]
TOKENS = ids(*(record["text"] for record in RECORDS))


@pytest.fixture(autouse=True)
def _with_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def on(data, **knobs):
    return experiment(**SMALL | {"TRAIN_DATA": data} | knobs)


def paths_of(data):
    return rebec.resolve(on(data)).train_input.paths


def test_records_are_read_from_a_private_copy():
    file = paths_of(RECORDS)
    assert tokens_of(file) == TOKENS
    assert Path(file).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(RECORDS), "TRAIN_DATA is a stream"),
        ([*RECORDS, "a.txt"], "Record 41 of TRAIN_DATA is a str"),
        ([{"text": object()}], "Record 1 of TRAIN_DATA is not JSON"),
        ([[{"role": "user", "content": "Hi"}]], 'Write a chat as {"messages"'),
        ({"text": ["a", "b"]}, "a list with a dict for each record"),
    ],
)
def test_what_is_no_list_of_records_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        paths_of(data)


@pytest.mark.slow
def test_a_dataset_gives_the_rows_that_it_shows_and_keeps_its_class_names():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(RECORDS)
    assert tokens_of(paths_of(dataset)) == tokens_of(paths_of(dataset.to_pandas())) == TOKENS
    assert tokens_of(paths_of(dataset.select([3, 1]))) == ids(RECORDS[3]["text"], RECORDS[1]["text"])
    changed = dataset.select([0]).with_transform(lambda batch: {"text": ["new"] * len(batch["text"])})
    assert tokens_of(paths_of(changed)) == ids("new")
    labelled = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["good", "bad"]}).class_encode_column("label")
    assert records.class_names(Path(paths_of(labelled)), "label") == ["bad", "good"]
    with pytest.raises(ConfigError, match="Pass one split"):
        paths_of(datasets.DatasetDict(train=dataset))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["list", "dataset"])
def test_a_run_on_records_resumes_and_does_not_store_them(kind, monkeypatch):
    new = list if kind == "list" else pytest.importorskip("datasets").Dataset.from_list
    straight = rebec.train(on(new(RECORDS)), "straight")
    rebec.train(on(new(RECORDS)), "run", stop_after=2)
    assert not [file for file in Path("run").rglob("*") if file.is_file() and b"Secret" in file.read_bytes()]
    shutil.copytree("run", "copy")
    assert command("--job_log_dir=copy", "--json").json["loss"] == straight.metrics["loss"]
    with pytest.raises(ConfigError, match="allow_config_change"):
        rebec.train(on(new(RECORDS[1:])), "run")

    shutil.rmtree("home")
    assert "records were given in memory" in command("--job_log_dir=run").err
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("elsewhere").absolute()))
    chex.assert_trees_all_equal(rebec.train(on(new(RECORDS)), "run").state, straight.state)

"""What a classifier's records mean: their labels, and their one or two texts."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rebec import ConfigError, experiments
from rebec.core.config import instantiate
from rebec.data import packing
from rebec.data.framing import Framed
from rebec.data.row_formats.labels import LabelFormat
from rebec.layers.class_metrics import MULTI_LABEL, REGRESSION, SINGLE_LABEL


def jsonl(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def with_labels(labels):
    return jsonl({"text": f"{number}", "label": label} for number, label in enumerate(labels))


def parquet(labels, feature, name="data.parquet"):
    """Writes a file as `datasets` does."""
    table = pa.table({"text": list(map(str, range(len(labels)))), "label": labels})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    pq.write_table(table.replace_schema_metadata(metadata), name)
    return name


def table(content):
    Path("data.csv").write_text(content)
    return "data.csv"


def read(file, **knobs):
    """Returns the model's config, and the text and label of each example, sorted. A bar stands for the end token."""
    experiment = experiments.BertClassifier(**{"TRAIN_DATA": file, "EVAL_DATA": file, "MAX_SEQ_LEN": 16} | knobs)
    model = experiment.task().model
    source = instantiate(experiment.datasets()[1])
    end_id = source.tokenizer_of_ids().end_id
    examples = []
    for batch in source:
        for row in np.flatnonzero(batch.weights):
            ids = batch.ids[row, batch.paddings[row] == 0]
            text = "".join("|" if token == end_id else source.tokenizer_of_ids().decode([token]) for token in ids)
            examples.append((text, batch.labels[row].tolist()))
    return model, sorted(examples)


def outputs(file, **knobs):
    model, examples = read(file, **knobs)
    return model.problem_type, list(model.class_names), [label for _, label in examples]


@pytest.mark.parametrize(
    ("labels", "knobs", "names", "ids"),
    [
        (["caf\u00e9", "cafe\u0301", "tea"], {}, ["caf\u00e9", "tea"], [0, 0, 1]),
        ([True, "true", False, "FALSE"], {}, ["False", "True"], [1, 1, 0, 0]),
        ([1, "1.0", " 1", 10.0, "2"], {}, ["1", "2", "10"], [0, 0, 0, 2, 1]),
        (["1.0", "true"], {"LABELS": [True, 1]}, ["True", "1"], [1, 0]),
        (["US", "us", "us."], {"LABELS": ["us.", "us", "US"]}, ["us.", "us", "US"], [2, 1, 0]),
        ([1, 5, 3], {}, ["1", "3", "5"], [0, 2, 1]),
        ([0.5, 1], {"PROBLEM_TYPE": SINGLE_LABEL}, ["0.5", "1"], [0, 1]),
        ([-1, 1], {}, ["-1", "1"], [0, 1]),
        ([-2, -1, 0], {}, ["-2", "-1", "0"], [0, 1, 2]),
        ([0, -1, 2, 1], {}, ["0", "1", "2"], [0, 2, 1]),
        ([0, -1, 1], {"LABELS": [0, 1]}, ["0", "1"], [0, 1]),
        ([0, -1, 1], {"LABELS": [-1, 0, 1]}, ["-1", "0", "1"], [1, 0, 2]),
    ],
)
def test_the_spellings_of_a_class_are_one_class(labels, knobs, names, ids):
    assert outputs(with_labels(labels), **knobs) == (SINGLE_LABEL, names, ids)


def test_a_files_own_names_are_its_classes_and_minus_one_is_no_label():
    file = parquet([1, -1, 0, 1], {"names": ["good", "bad", "unused"], "_type": "ClassLabel"})
    assert outputs(file) == (SINGLE_LABEL, ["good", "bad", "unused"], [1, 0, 1])
    assert outputs(file, LABELS=["BAD", "GOOD"])[2] == [0, 1, 0]
    assert outputs(file, LABELS=[-1, 0, 1])[2] == [2, 0, 1, 2]  # Release 1.0.0 gave its runs these classes.
    other_order = parquet([0, 1], {"names": ["bad", "good"], "_type": "ClassLabel"}, "test.parquet")
    assert outputs(file, EVAL_DATA=other_order)[2] == [1, 0]
    lists = parquet([[1], [0, 1]], {"feature": {"names": ["b", "a"], "_type": "ClassLabel"}, "_type": "List"})
    assert outputs(lists) == (MULTI_LABEL, ["b", "a"], [[0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("content", "knobs", "names"),
    [
        ([["c", "a"], [], ["b"]], {}, "abc"),
        ([["c", "a"], [], "b"], {"LABELS": ["a", "b", "c"]}, "abc"),
        ([[2, 0], [], [1]], {}, "012"),
        ([[1.0, 0.0, 1.0], [0, 0, 0], [False, True, False]], {}, "012"),
        ([[1, 0, 1], [0, 0, 0], [0, 1, 0]], {"LABELS": ["a", "b", "c"]}, "abc"),
        ('text,labels\n0,"[""c"", ""a""]"\n1,[]\n2,[\'b\']\n', {}, "abc"),
        ("text,label\n0,['c' 'a']\n1,[]\n2,['b']\n", {}, "abc"),
        ("text,label\n0,[1. 0. 1.]\n1,[0 0 0]\n2,[0 1 0]\n", {}, "012"),
        ("text,label\n0,c| a\n1,\n2,b\n", {"PROBLEM_TYPE": MULTI_LABEL}, "abc"),
    ],
)
def test_lists_of_names_ids_or_flags_are_several_labels(content, knobs, names):
    file = table(content) if isinstance(content, str) else with_labels(content)
    assert outputs(file, **knobs) == (MULTI_LABEL, list(names), [[1, 0, 1], [0, 0, 0], [0, 1, 0]])


def test_a_files_classes_are_never_matched_to_a_models_by_their_order_alone():
    file = parquet([0, 1], {"names": ["pos", "neg"], "_type": "ClassLabel"})
    row_format = LabelFormat(class_names=["NEGATIVE", "POSITIVE"], accepts_ids=True)
    with pytest.raises(ConfigError, match="perhaps in another order"):
        row_format._finder(Path(file))


def test_fractions_are_numbers_to_predict_and_whole_numbers_are_if_asked():
    assert outputs(with_labels([2, 0.5, -1])) == (REGRESSION, ["label"], [[2], [0.5], [-1]])
    assert outputs(table("text;Score\na;2.50\nb;1e1\n"), LABEL_FIELD="score") == (REGRESSION, ["score"], [[2.5], [10]])
    assert outputs(with_labels([1, 5]), PROBLEM_TYPE=REGRESSION)[2] == [[1], [5]]
    assert outputs(with_labels([[1, 0.5], [0, 2]])) == (REGRESSION, ["label_0", "label_1"], [[1, 0.5], [0, 2]])


@pytest.mark.parametrize(
    ("labels", "knobs", "message"),
    [
        (["Good", "bad", "good"], {}, "line 1 has the label 'Good', and .*line 3 has 'good'.* LABELS"),
        (["good.", "bad", "good"], {}, "line 1 has the label 'good.', and .*line 3 has 'good'"),
        (["good", "Bad"], {"LABELS": ["good", "bad"]}, "line 2 has the label 'Bad', which is none of"),
        ([0, -1, 1], {}, r"line 2 has the label -1.* LABELS=\[0,1\]"),
        (["a", "b", "a,b"], {}, "line 3 has the label 'a,b', which may be one class or several"),
        (["3,5", "1.234,5"], {}, "line 1 .* decimal point"),
        ([0.5, 1.5, "N/A"], {}, "line 3 has the label 'N/A', and the model predicts a number"),
        ([0.5, float("nan")], {}, "line 2: 'label' must be a name, a number or a list of those, not NaN"),
        (["a", ["a", "b"]], {"PROBLEM_TYPE": SINGLE_LABEL}, "line 2 has a list of labels"),
        ([[0, 1, 1]], {"LABELS": [0, 1, 2, 3]}, "line 1 has 3 flags as its label, for 4 classes"),
        ([-1], {"LABELS": [0, 1]}, "the label is -1: 1"),
    ],
)
def test_unclear_labels_are_refused(labels, knobs, message):
    with pytest.raises(ConfigError, match=message):
        read(with_labels(labels), **knobs)


@pytest.mark.parametrize(
    ("first", "second", "knobs"),
    [
        ("text", "text_pair", {}),
        ("sentence1", "sentence2", {}),
        ("premise", "hypothesis", {}),
        ("premise", "hypothesis", {"TEXT_FIELD": "premise"}),
        ("question", "sentence", {}),
        ("title", "text", {"TEXT_FIELD": "title", "TEXT_PAIR_FIELD": "text"}),
    ],
)
def test_both_texts_of_a_pair_are_read_in_each_format(first, second, knobs):
    records = [{second: "b", first: "a", "label": 0}, {second: "", first: "c", "label": 1}]
    pq.write_table(pa.Table.from_pylist(records), "data.parquet")
    for file in (jsonl(records), "data.parquet", table(f"{second.title()},{first.title()},Label\nb,a,0\n,c,1\n")):
        assert read(file, **knobs)[1] == [("a|b|", 0), ("c|", 1)]


def test_a_second_text_is_dropped_or_cut_only_if_asked():
    single, pair = {"text": "a", "label": 0}, {"text": "b" * 20, "text_pair": "c" * 4, "label": 1}
    with pytest.raises(ConfigError, match="line 2 has a second text in 'text_pair'"):
        read(jsonl([single, pair]))
    assert read(jsonl([single, pair]), TEXT_PAIR_FIELD=None, MAX_SEQ_LEN=32)[1][1] == ("b" * 20 + "|", 1)
    with pytest.raises(ConfigError, match="reads at most two texts"):
        read(jsonl([pair | {"hypothesis": "d"}, single]))
    with pytest.raises(ConfigError, match="has 'query', which usually starts a pair"):
        read(table("query,reply,label\na,b,0\nc,d,1\n"))
    titled = table("text,title,label\na,On many words,0\nc,d,1\n")
    with pytest.raises(ConfigError, match="To read 'title' too, name it in TEXT_PAIR_FIELD"):
        read(titled)
    assert outputs(titled, TEXT_PAIR_FIELD=None)[2] == [0, 1]
    pairs = [single | {"text_pair": None}, pair]
    with pytest.raises(ConfigError, match="line 2 has 26 tokens"):
        read(jsonl(pairs))
    assert read(jsonl(pairs), TRUNCATE=True)[1] == [("a|", 0), ("b" * 10 + "|cccc|", 1)]


def test_packed_batches_hold_each_text_once_in_few_rows_of_nearly_one_shape():
    random = np.random.default_rng(0)
    sizes = np.minimum(random.geometric(1 / 25, 32 * 100), 120)
    examples = [packing.Example(Framed(*np.full((2, size), n)), np.int32(n)) for n, size in enumerate(sizes)]
    pack, on_mesh = (packing.Packer(sizes, 32, multiple, 512, np.int32(0)) for multiple in (1, 8))
    shapes = []
    for chosen in [*np.arange(len(sizes)).reshape(-1, 32), np.argsort(sizes)[-32:]]:
        batch, other = (packer([examples[index] for index in chosen]) for packer in (pack, on_mesh))
        assert sorted(batch.labels[batch.weights > 0]) == sorted(chosen) and len(other.ids) % 8 == 0
        for row, place in np.argwhere(batch.weights):
            label, is_own = batch.labels[row, place], batch.segment_ids[row] == place + 1
            assert batch.segment_pos[row, is_own].tolist() == list(range(sizes[label]))
            assert set(batch.ids[row, is_own]) == {label}
        used = batch.weights.any(axis=1).sum()
        np.testing.assert_array_equal(batch.ids[:used], other.ids[:used])
        shapes.append(batch.ids.shape)
    assert shapes.count(shapes[0]) >= 95 and shapes[0][0] <= 10 and shapes[0][1] == 128 and shapes[-1] == (32, 128)

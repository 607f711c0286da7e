"""Classifiers of each kind against Transformers and scikit-learn, and `rebec predict`."""

import csv
import json
import string
from pathlib import Path

import chex
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers_side as side

import rebec
from rebec.layers.class_metrics import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from support import command, free_port, rows, start_process, weights_in

pytestmark = pytest.mark.slow

CLASSES = "AutoModelForSequenceClassification"
VOCABULARY = ["[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]", *string.ascii_lowercase]
BERT = side.SIZES | {"model_type": "bert", "num_hidden_layers": 1, "intermediate_size": 48, "pad_token_id": 3}
NAMES = ["spam", "ham", "eggs"]
LENGTH = 40
ONE_DEVICE = "--mesh=1,1,1"


def save_random(problem_type, folder="model"):
    names = ["score"] if problem_type == REGRESSION else NAMES
    side.save_random(folder, BERT | {"id2label": dict(enumerate(names)), "problem_type": problem_type}, CLASSES)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        Path(folder, name).unlink(missing_ok=True)
    side.transformers().BertTokenizer({token: n for n, token in enumerate(VOCABULARY)}).save_pretrained(folder)


def write_pairs(problem_type, count=45):
    """Returns the records of "pairs.jsonl", and their labels as Transformers takes them. Some pairs must be cut."""
    random = np.random.default_rng(0)

    def text():
        return "a " + " ".join(random.choice([*string.ascii_lowercase, "[SEP]"], random.geometric(0.1))) + " z"

    if problem_type == SINGLE_LABEL:
        labels = random.integers(0, 3, count)
        written = [NAMES[label] for label in labels]
    elif problem_type == MULTI_LABEL:
        labels = np.float32(random.integers(0, 2, (count, 3)))
        written = [[NAMES[index] for index in np.flatnonzero(flags)] for flags in labels]
    else:
        labels = np.float32(random.integers(0, 9, count) / 4)
        written = labels.tolist()
    records = [{"premise": text(), "hypothesis": text(), "label": label} for label in written]
    Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return records, labels


def their_outputs(folder, records, labels):
    import torch

    tokenizer = side.transformers().AutoTokenizer.from_pretrained(folder)
    texts = ([record[name] for record in records] for name in ("premise", "hypothesis"))
    inputs = tokenizer(*texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")
    outputs = side.their_model(folder, CLASSES)(**inputs, labels=torch.tensor(labels))
    return outputs.loss.item(), outputs.logits.detach()


def knobs(**others):
    return side.knob_flags(**{"MAX_SEQ_LEN": LENGTH, "TRUNCATE": True} | others)


def assert_predicts(predicted, logits, problem_type):
    if problem_type == REGRESSION:
        np.testing.assert_allclose([each["label"] for each in predicted], logits[:, 0], atol=2e-5)
        return
    probabilities = logits.softmax(-1) if problem_type == SINGLE_LABEL else logits.sigmoid()
    ours = [[each["probabilities"][name] for name in NAMES] for each in predicted]
    np.testing.assert_allclose(ours, probabilities, atol=1e-5)
    several = [[name for name, logit in zip(NAMES, row, strict=True) if logit > 0] for row in logits]
    expected = [NAMES[index] for index in logits.argmax(-1)] if problem_type == SINGLE_LABEL else several
    assert [each["label"] for each in predicted] == expected


def assert_scores(scores, logits, labels, problem_type):
    metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    if problem_type == REGRESSION:
        pair = labels, logits[:, 0]
        expected = {"mae": metrics.mean_absolute_error(*pair), "r2": metrics.r2_score(*pair)}
        expected |= {"pearson": stats.pearsonr(*pair)[0], "spearman": stats.spearmanr(*pair)[0]}
        expected |= {"rmse": metrics.root_mean_squared_error(*pair)}
    else:
        pair = labels, logits.argmax(-1) if problem_type == SINGLE_LABEL else logits > 0
        averages = {"f1": "macro", "f1_weighted": "weighted"}
        averages |= {"f1_micro": "micro"} if problem_type == MULTI_LABEL else {}
        expected = {name: metrics.f1_score(*pair, average=average) for name, average in averages.items()}
        expected |= {"accuracy": metrics.accuracy_score(*pair)}
        expected |= {"matthews": metrics.matthews_corrcoef(*pair)} if problem_type == SINGLE_LABEL else {}
        by_class = np.transpose(metrics.precision_recall_fscore_support(*pair, zero_division=0))
        np.testing.assert_allclose([list(scores["classes"][name].values()) for name in NAMES], by_class)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("problem_type", [SINGLE_LABEL, MULTI_LABEL, REGRESSION])
def test_pairs_are_learned_scored_predicted_and_exported_as_in_transformers(problem_type):
    save_random(problem_type)
    records, labels = write_pairs(problem_type)
    data = {"TRAIN_DATA": "pairs.jsonl", "EVAL_DATA": "pairs.jsonl", "EVAL_INTERVAL_STEPS": 0, "WARMUP_STEPS": 0}
    training = knobs(**data, BATCH_SIZE=45, NUM_TRAIN_STEPS=1, LEARNING_RATE=0.01)
    assert command("--exp=hf:model", "--job_log_dir=run", ONE_DEVICE, *training, "--json").json["step"] == 1
    loss, before = their_outputs("model", records, labels)
    assert rows("run")[0]["loss"] == pytest.approx(loss, rel=1e-5)

    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out").status == 0
    assert json.loads(Path("out/config.json").read_text())["problem_type"] == problem_type
    loss, logits = their_outputs("out", records, labels)
    assert (logits - before).abs().max() > 0.02
    layout = "--mesh=1,2,2", *knobs(BATCH_SIZE=8, GRAD_ACCUM_STEPS=2)
    scores = command("eval", "--job_log_dir=run", *layout, "--json").json["sets"]["eval"]
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(loss, rel=1e-5), 45)
    assert_scores(scores, logits.numpy(), labels, problem_type)
    source = ["--job_log_dir=run", "--mesh=2,2,2"] if problem_type == SINGLE_LABEL else ["--exp=hf:out", *knobs()]
    assert_predicts(command("predict", *source, "--input=pairs.jsonl", "--json").json, logits, problem_type)


def test_the_mesh_microbatches_and_a_restart_change_nothing_with_packing_and_dropout():
    save_random(SINGLE_LABEL)
    write_pairs(SINGLE_LABEL)
    shared = knobs(TRAIN_DATA="pairs.jsonl", BATCH_SIZE=16, DROPOUT_PROB=0.1, SUMMARY_INTERVAL_STEPS=1)
    shared += knobs(LR_SCHEDULE="constant", WARMUP_STEPS=0, LEARNING_RATE=0.01, EVAL_INTERVAL_STEPS=0)

    def train(run, steps, *layout):
        flags = "--exp=hf:model", f"--job_log_dir={run}", f"--fdl.NUM_TRAIN_STEPS={steps}"
        assert command(*flags, *shared, *layout, "--json").json["step"] == steps
        return [row["loss"] for row in rows(run)]

    losses = train("straight", 4, ONE_DEVICE)
    train("resumed", 2, ONE_DEVICE)
    train("resumed", 4, ONE_DEVICE)
    chex.assert_trees_all_equal(weights_in("resumed"), weights_in("straight"))
    assert train("sharded", 4, "--mesh=1,2,2", "--fdl.GRAD_ACCUM_STEPS=2") == pytest.approx(losses, rel=1e-4)


def test_two_processes_score_and_predict_what_one_does():
    save_random(SINGLE_LABEL)
    records, labels = write_pairs(SINGLE_LABEL)
    loss, logits = their_outputs("model", records, labels)

    def together(*flags):
        flags += ("--exp=hf:model", "--json", "--cpu_devices=1", "--mesh=1,2,1", "--num_hosts=2", *knobs())
        flags += (f"--server_addr=127.0.0.1:{free_port()}",)
        pair = [start_process(*flags, f"--host_idx={index}") for index in range(2)]
        (first, errors), (second, _) = (each.communicate(timeout=300) for each in pair)
        assert first and not second, errors
        return json.loads(first)

    scores = together("eval", "--fdl.EVAL_DATA=pairs.jsonl")["sets"]["eval"]
    assert scores["loss"] == pytest.approx(loss, rel=1e-5)
    assert_scores(scores, logits.numpy(), labels, SINGLE_LABEL)
    assert_predicts(together("predict", "--input=pairs.jsonl", "--to=out.jsonl"), logits, SINGLE_LABEL)
    assert len(Path("out.jsonl").read_text().splitlines()) == len(records)


def test_a_model_takes_texts_pairs_records_and_ids_and_a_file_keeps_its_fields():
    save_random(SINGLE_LABEL)
    model = rebec.load_model("model", mesh=[1, 1, 1])
    single, pair, record = model.predict(["a b", ("a", "b"), {"sentence1": "a", "sentence2": "b"}])
    assert record.probabilities == pytest.approx(pair.probabilities) != single.probabilities
    (row,) = model.predict(pytest.importorskip("pandas").DataFrame({"id": [7], "text": ["a b"]}))
    assert row.probabilities == pytest.approx(single.probabilities)
    ids = np.array([0, 5, 6, 1])
    expected = side.their_logits(side.their_model("model", CLASSES), ids).detach()
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-5)
    assert_predicts([single._asdict()], expected[None], SINGLE_LABEL)

    def predict(*flags):
        return command("predict", "--exp=hf:model", ONE_DEVICE, *flags)

    fields = {"id": 7, "text": "a b", "label": "x", "probabilities": [1], "note": 'é,\n"'}
    pq.write_table(pa.Table.from_pylist([fields]), "in.parquet")
    added = {"predicted_label_2": single.label, "probabilities_2": pytest.approx(single.probabilities)}
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        assert predict("--input=in.parquet", f"--to={name}").status == 0
    assert pq.read_table("out.parquet").to_pylist() == [json.loads(Path("out.jsonl").read_text())] == [fields | added]
    with open("out.csv", newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (list(row), row["note"], row["predicted_label_2"]) == ([*fields, *added], fields["note"], single.label)
    Path("in.txt").write_text("a b\n")
    assert predict("--input=in.txt").out == f"{single.label} ({single.probabilities[single.label]:.4f})\n"

    Path("link.jsonl").symlink_to("out.jsonl")
    Path("long.jsonl").write_text('{"text": "a"}\n' + json.dumps({"text": "a " * 63}))
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text": null}')
    for flags, words in [
        (["--input=out.jsonl", "--to=link.jsonl"], "is the input"),
        (["--input=in.txt", "--to=bad.jsonl"], "this command did not write it"),
        (["--input=bad.jsonl"], "bad.jsonl, line 2: 'text' must be text, not null"),
        (["--input=long.jsonl"], "long.jsonl, line 2 has 65 tokens, and the model reads 64. Set TRUNCATE=True"),
    ]:
        outcome = predict(*flags)
        assert outcome.status == 2 and words in outcome.err

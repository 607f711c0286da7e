"""BertClassifier, and BERT's mask id."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import rebec
from rebec import ConfigError, experiments
from rebec.resolving.resolve import resolve
from support import captured_log, command, experiment, flat, rows

SIZES = {"NUM_LAYERS": 1, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "NUM_HEADS": 2, "MESH_SHAPE": [1, 1, 1]}
WORDS = {"animal": ["cat", "dog", "cow", "pig"], "number": ["1", "42", "507", "86"], "shout": ["HEY", "WOW", "STOP"]}


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def examples(count, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(list(WORDS), count)
    return [{"text": " ".join(random.choice(WORDS[x], random.integers(1, 4))), "label": x} for x in labels]


def inputs_of(records, **knobs):
    knobs = {"TRAIN_DATA": write("train.jsonl", records), "MAX_SEQ_LEN": 16, "BATCH_SIZE": 4} | knobs
    job = resolve(experiment(experiments.BertClassifier, **knobs)).job
    return [job.open_input(config) for config in (job.train_input, *job.eval_inputs)]


def served(source):
    """Each example's text and label."""
    return [
        (source.tokenizer_of_ids().decode(ids[paddings == 0]), source.row_format.class_names[label])
        for batch in source
        for ids, paddings, label, weight in zip(batch.ids, batch.paddings, batch.labels, batch.weights, strict=True)
        if weight
    ]


def test_an_epoch_and_the_held_out_share_hold_each_example_once_with_its_label():
    records = [{"text": f"text {n}", "label": [n % 11, f"{n % 11} ", float(n % 11)][n % 3]} for n in range(101)]
    with captured_log() as log:
        train, held_out = inputs_of([{"text": " ", "label": 3}, *records], NUM_EPOCHS=1)
        trained, scored = served(train), served(held_out)
    assert train.row_format.class_names == [str(n) for n in range(11)] and len(scored) == 5
    assert sorted(trained + scored) == sorted((f"text {n}", str(n % 11)) for n in range(101))
    assert log.getvalue().count("left out where the text is blank") == 1


def test_a_changed_label_changes_the_fingerprint():
    records = examples(10)
    before = inputs_of(records, LABELS=list(WORDS))[0].fingerprint_of_data()
    records[0]["label"] = next(name for name in WORDS if name != records[0]["label"])
    assert inputs_of(records, LABELS=list(WORDS))[0].fingerprint_of_data() != before


def test_a_long_text_is_cut_only_if_asked():
    records = [{"text": "x" * 30, "label": 0}, {"text": "y", "label": 1}]
    with pytest.raises(ConfigError, match=r"line 1 has 31 tokens.* Set MAX_SEQ_LEN=31, or TRUNCATE=True"):
        inputs_of(records)[0].get_next()
    assert sorted(served(inputs_of(records, TRUNCATE=True, EVAL_DATA="train.jsonl")[1])) == [
        ("x" * 16, "0"),
        ("y", "1"),
    ]


@pytest.mark.parametrize(
    ("record", "knobs", "message"),
    [
        ({"text": "b", "lable": 1}, {}, "line 2 has no field 'label'. Did you mean lable?"),
        ({"text": "b", "label": None}, {}, "line 2: 'label' must be a name, a number or a list of those, not null"),
        ({"text": "b", "label": " "}, {}, "line 2: 'label' must be a name, a number or a list of those"),
        ({"prompt": "b", "completion": "c", "label": 1}, {}, "line 2 holds a completion, messages or ids"),
        ({"text": "b", "label": 2}, {"LABELS": [0, 1]}, "line 2 has the label '2', which is none of"),
        ({"text": "b", "label": 0}, {}, "two or more different classes"),
        ({"sentence": "b", "label": 1}, {}, "line 2 has no field 'text'"),
        ({"text": "b", "label": 1}, {"TRAIN_DATA": None}, "A classifier needs TRAIN_DATA"),
    ],
)
def test_refusals(record, knobs, message):
    with pytest.raises(ConfigError) as refusal:
        inputs_of([{"text": "a", "label": 0}, record], **knobs)[0].get_next()
    assert message in str(refusal.value)


@pytest.mark.slow
def test_a_pretrained_run_is_fine_tuned_with_its_own_sizes(text_file):
    knobs = SIZES | {"TRAIN_DATA": str(text_file), "BATCH_SIZE": 8, "NUM_TRAIN_STEPS": 2, "EVAL_INTERVAL_STEPS": 0}
    pretrained = flat(
        rebec.train(experiment(experiments.TinyBert, ACTIVATION_CLS="GELU", **knobs), "bert").state.params
    )
    knobs = {"INIT_FROM": "bert", "TRAIN_DATA": write("train.jsonl", examples(300)), "MAX_SEQ_LEN": 16}
    knobs |= {"EVAL_DATA": write("test.jsonl", examples(101, seed=1)), "LEARNING_RATE": 0.02, "FREEZE": "softmax"}
    knobs |= {"WARMUP_STEPS": 10, "DECAY_END": 60}
    flags = ["--exp=BertClassifier", "--mesh=1,2,1", *(f"--fdl.{name}={value}" for name, value in knobs.items())]
    assert command(*flags, "--job_log_dir=straight", "--fdl.NUM_TRAIN_STEPS=60").status == 0
    assert command(*flags, "--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=20").status == 0

    shutil.rmtree("bert")
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=60").status == 0
    task, params = rebec.load("run")
    chex.assert_trees_all_equal(params, rebec.load("straight")[1])
    table = "lm/softmax/logits_ffn/linear/w"
    np.testing.assert_array_equal(flat(params)[table], pretrained[table])
    assert list(task.model.class_names) == list(WORDS)
    first, last, scored = rows("run")[0], rows("run")[-1], command("eval", "--job_log_dir=run", "--json").json
    assert first["loss"] == pytest.approx(np.log(3)) and first["accuracy"] < 0.6 and scored["tokens"] == 101
    assert scored["accuracy"] == pytest.approx(last["eval/eval/accuracy"]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("base", [experiments.TinyBert, experiments.TransformerBertPmapAdam])
def test_the_mask_id_is_the_tokenizers_unless_it_is_set(base):
    def mask_id(vocabulary, **knobs):
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        description = {
            "version": "1.0",
            "added_tokens": [{"id": index, "content": name, **flags} for index, name in enumerate(vocabulary)],
            "model": {"type": "BPE", "vocab": {name: index for index, name in enumerate(vocabulary)}, "merges": []},
        }
        Path("tokenizer.json").write_text(json.dumps(description))
        return experiment(base, TOKENIZER="tokenizer.json", **knobs).task().model.mask_token_id

    assert mask_id(["[PAD]", "[SEP]", "[MASK]"]) == 2
    assert mask_id(["[PAD]", "[SEP]", "[MASK]"], MASK_TOKEN_ID=0) == 0
    with pytest.raises(ConfigError, match=r"has no mask token\. Set MASK_TOKEN_ID"):
        mask_id(["[PAD]", "[SEP]"])

"""Tiny random encoders and classifiers that Transformers makes or loads."""

import json
import string
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers_side as side
from transformers_side import DOCUMENTS, LABELS

import rebec
from rebec import NestedMap, experiments
from rebec.layers import context
from support import assert_close, command

pytestmark = pytest.mark.slow

MASKS, CLASSES = "AutoModelForMaskedLM", "AutoModelForSequenceClassification"
PAD_ID = 3
VOCABULARY = ["[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]", "."]
VOCABULARY += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + string.digits]

SIZES = side.SIZES | {"pad_token_id": PAD_ID}
BERT = SIZES | {"intermediate_size": 48, "layer_norm_eps": 0.01}
MODERNBERT = SIZES | {"intermediate_size": 48, "num_hidden_layers": 3, "cls_token_id": 0, "sep_token_id": 1}
MODERNBERT |= {"local_attention": 6, "global_attn_every_n_layers": 2}
MODERNBERT |= {"global_rope_theta": 90.0, "local_rope_theta": 20.0}
FAMILIES = {
    "bert": BERT,
    "roberta": BERT | {"hidden_act": "relu"},  # The head keeps its GELU.
    "xlm-roberta": BERT | {"type_vocab_size": 1},
    "distilbert": SIZES | {"hidden_dim": 48},
    "modernbert": MODERNBERT,
}
CONFIGS = {name: entries | {"model_type": name} for name, entries in FAMILIES.items()}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
CONFIGS["modernbert with biases"] = CONFIGS["modernbert"] | BIASES | {"classifier_pooling": "mean"}
NAMES = {"id2label": {0: "spam", 1: "ham", 2: "eggs"}}

IDS = side.IDS.copy()
IDS[0, 7] = IDS[1, 2] = IDS[1, 9] = PAD_ID  # RoBERTa gives this token no position, even within a text.
TYPE_IDS = np.random.default_rng(1).integers(0, 2, IDS.shape, np.int32)
RECORDS = [{"text": "so " * n + f"it is {n}.", "label": ["ham", "spam", "eggs"][n % 3]} for n in range(6)]


def save_random(folder, config, auto_class):
    """Saves a model with a WordPiece tokenizer, which has a mask token and frames its texts."""
    side.save_random(folder, config, auto_class)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        Path(folder, name).unlink(missing_ok=True)
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    side.transformers().BertTokenizer(vocabulary).save_pretrained(folder)


def write_records(records=RECORDS):
    Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "records.jsonl"


def has_types(config):
    return config["model_type"] in ("bert", "roberta")


def their_logits(model, documents):
    """Transformers reads each document alone. The result has a row for each token, or a classifier's for each text."""
    import torch

    def logits(document):
        inputs = {"input_ids": IDS} | ({"token_type_ids": TYPE_IDS} if has_types(model.config.to_dict()) else {})
        return model(**{name: torch.tensor(x[document][None]).long() for name, x in inputs.items()}).logits[0]

    return torch.vstack([logits(document) for document in documents])


def their_gradients(model, logits, labels):
    """Saves the gradients as a model, so that the import arranges them like our weights."""
    import torch

    torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long()).backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained("gradients")
    side.transformers().AutoTokenizer.from_pretrained("model").save_pretrained("gradients")
    gradients = side.ours("hf:gradients").weights
    if model.config.model_type == "modernbert":  # Its first layer has no norm before attention.
        idle = [path for path in gradients if "x_layers_0/layer_norm/" in path]
        gradients |= {path: gradients[path].at[0].set(0) for path in idle}
    return gradients


def assert_matches(config, auto_class, batch, documents, labels, data):
    """Compares logits and gradients, and then the logits after a step of training and an export."""
    save_random("model", config, auto_class)
    theirs = side.their_model("model", auto_class)
    for module in theirs.modules():
        if type(module).__name__ == "Embedding":
            module.padding_idx = None  # PyTorch would drop the gradient of the padding token.
    model, weights = side.ours("hf:model")
    if has_types(config):
        batch.type_ids = TYPE_IDS

    def loss_and_logits(weights):
        predictions = model.model.apply(model.variables(weights), batch, method="compute_predictions")
        return predictions.avg_xent, predictions.logits[batch.weights > 0]

    run = jax.jit(jax.grad(loss_and_logits, has_aux=True))
    gradients, logits = run(weights)
    expected = their_logits(theirs, documents)
    np.testing.assert_allclose(logits, expected.detach(), atol=3e-5)
    assert_close(gradients, their_gradients(theirs, expected, labels), atol=3e-5)

    exported = side.train_and_export("hf:model", data)
    assert (exported["model_type"], exported["architectures"]) == (config["model_type"], [type(theirs).__name__])
    assert exported["max_position_embeddings"] == config["max_position_embeddings"]
    _, trained_logits = run(side.ours(run="run").weights)
    expected = their_logits(side.their_model("out", auto_class), documents)
    np.testing.assert_allclose(trained_logits, expected.detach(), atol=3e-5)
    assert np.abs(trained_logits - logits).max() > 0.02
    return exported


@pytest.mark.parametrize("name", FAMILIES)
def test_masked_logits_gradients_and_an_export_match(text_file, name):
    batch = side.packed_batch()
    batch.update(masked_ids=IDS, masked_pos=batch.weights)
    labels = np.concatenate([LABELS[document] for document in DOCUMENTS])
    assert_matches(CONFIGS[name], MASKS, batch, DOCUMENTS, labels, text_file)


@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert with biases"])
def test_a_classifiers_logits_gradients_and_export_match(name):
    lengths = [side.ROW_LENGTH, 13]
    paddings = np.float32(np.arange(side.ROW_LENGTH) >= np.array(lengths)[:, None])
    batch = NestedMap(ids=IDS, paddings=paddings, labels=np.int32([2, 0]), weights=np.ones(2, np.float32))
    documents = [(row, slice(length)) for row, length in enumerate(lengths)]
    exported = assert_matches(CONFIGS[name] | NAMES, CLASSES, batch, documents, batch.labels, write_records())
    assert exported["id2label"] == {"0": "spam", "1": "ham", "2": "eggs"}
    assert exported["problem_type"] == "single_label_classification"


def their_loss(folder, records):
    """Returns the mean loss of a classifier's texts, which its own tokenizer encodes."""
    import torch

    model = side.their_model(folder, CLASSES)
    tokenizer = side.transformers().AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([record["text"] for record in records], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[record["label"]] for record in records])
    return model(inputs.input_ids, inputs.attention_mask, labels=labels).loss.item()


@pytest.mark.parametrize(
    ("name", "auto_class"), [("xlm-roberta", MASKS), ("modernbert", "AutoModel"), ("bert", CLASSES)]
)
def test_an_encoder_gets_a_head_for_the_users_classes_and_transformers_reads_texts_alike(name, auto_class):
    save_random("model", CONFIGS[name], auto_class)
    exported = side.train_and_export("hf:model", write_records())
    assert (exported["model_type"], exported["label2id"]) == (name, {"eggs": 0, "ham": 1, "spam": 2})
    flags = ["--exp=hf:model", "--job_log_dir=run", "--mesh=1,1,1", "--fdl.EVAL_DATA=records.jsonl"]
    loss = command("eval", *flags, "--json").json["loss"]
    assert loss == pytest.approx(their_loss("out", RECORDS), abs=1e-5) and abs(loss - np.log(3)) > 1e-3


@pytest.mark.parametrize(
    ("knobs", "model"),
    [
        ({}, "BertModel"),
        ({"TRAIN_DATA": "records.jsonl"}, "BertClassifierModel"),
        ({"TRAIN_DATA": {"records.csv": 1}}, "BertClassifierModel"),
        ({"TRAIN_DATA": "records.jsonl", "LABEL_FIELD": None}, "BertModel"),
        ({"LABELS": ["a", "b"]}, "BertClassifierModel"),
    ],
)
def test_labels_decide_whether_an_open_encoder_classifies(knobs, model):
    save_random("model", CONFIGS["distilbert"], MASKS)
    write_records()
    Path("records.csv").write_text("Text;Label\nso;ham\nit is;spam\n")
    assert rebec.resolve(experiments.open_model("model")(**knobs)).task.model.cls.__name__ == model


def test_old_tensor_names_and_a_missing_prefix_give_the_same_weights():
    save_random("model", CONFIGS["bert"], "AutoModelForPreTraining")
    expected = side.ours("hf:model").weights
    tensors = {"embeddings.position_ids": np.arange(64)[None]}
    for file in Path("model").glob("model*.safetensors"):
        tensors |= safetensors.numpy.load_file(file)
        file.unlink()
    Path("model/model.safetensors.index.json").unlink()

    def old(name):
        name = name.removeprefix("bert.")
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    safetensors.numpy.save_file({old(name): x for name, x in tensors.items()}, "model/model.safetensors")
    chex.assert_trees_all_equal(side.ours("hf:model").weights, expected)


def test_a_mask_is_filled_as_transformers_fills_it():
    save_random("model", CONFIGS["roberta"] | {"vocab_size": len(VOCABULARY)}, MASKS)
    prompt = "it is [MASK] so."
    ids = side.transformers().AutoTokenizer.from_pretrained("model")(prompt, return_tensors="pt").input_ids
    logits = side.their_model("model", MASKS)(ids).logits[ids == VOCABULARY.index("[MASK]")]
    decoded = command("decode", "--exp=hf:model", "--mesh=1,1,1", f"--prompt={prompt}", "--json").json
    assert decoded["ids"] == logits.argmax(-1).tolist()


TINY = {"NUM_LAYERS": 2, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "NUM_HEADS": 4, "VOCAB_SIZE": 264, "DROPOUT_PROB": 0.1}
TINY |= {"BATCH_SIZE": 4, "MAX_SEQ_LEN": 16, "NUM_TRAIN_STEPS": 3, "WARMUP_STEPS": 1, "EVAL_INTERVAL_STEPS": 0}


@pytest.mark.parametrize(
    ("name", "knobs", "mesh"),
    [
        ("Roberta", {"NUM_LAYERS": 1}, "2,2,2"),
        ("ModernBert", {"SLIDING_WINDOW": [3, None], "USE_REPEATED_LAYER": True}, "1,2,4"),
    ],
)
def test_pretraining_is_the_same_on_each_mesh_and_after_a_restart_and_exports(text_file, name, knobs, mesh):
    knobs = TINY | knobs | {"TRAIN_DATA": str(text_file), "FPROP_DTYPE": "float32"}
    flags = [f"--fdl.{knob}={value}" for knob, value in knobs.items()]
    assert command("check", f"--exp={name}", *flags, f"--mesh={mesh}", "--json").json["ok"]

    experiment = getattr(experiments, name)(**knobs, ICI_MESH_SHAPE=[1, 2, 1])
    straight = rebec.train(experiment, "straight")
    rebec.train(experiment, "run", stop_after=1)
    chex.assert_trees_all_equal(rebec.train(experiment, "run").state, straight.state)

    assert command("export", "--job_log_dir=run", "--format=hf", "--to=out").status == 0
    task, params = rebec.load("run")
    ids = IDS[:1, :16]
    with context.evaluating():
        logits = task.model.apply({"params": params}, method=lambda model: model.lm(ids, np.zeros_like(ids)).logits)
    np.testing.assert_allclose(logits[0], side.their_logits(side.their_model("out", MASKS), ids[0]).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("entries", "flags", "words"),
    [
        ({"position_embedding_type": "relative_key"}, [], "position_embedding_type='relative_key'"),
        ({"is_decoder": True}, [], "is_decoder=True"),
        ({"architectures": ["BertForTokenClassification"]}, [], "fill masks or classify whole texts"),
        ({}, ["--fdl.MAX_SEQ_LEN=65"], "64 trainable positions"),
        ({}, ["--fdl.TRAIN_DATA=records.jsonl", "--exp=mine.py:Mine"], "--exp=BertClassifier --fdl.INIT_FROM=hf:"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(text_file, entries, flags, words):
    save_random("model", CONFIGS["bert"], MASKS)
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | entries))
    write_records()
    Path("mine.py").write_text("import rebec\nclass Mine(rebec.experiments.open_model('model')): pass")
    outcome = command("--exp=hf:model", "--job_log_dir=run", "--mesh=1,1,1", f"--fdl.TRAIN_DATA={text_file}", *flags)
    assert outcome.status == 2 and words in outcome.err

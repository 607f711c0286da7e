"""What the families of encoders share: the tensors of their heads, and the classes in a classifier's config.json."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from rebec.data.label_values import MAX_CLASSES
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.tensors import Tensor
from rebec.layers.class_metrics import ProblemType

TOKEN_TYPES = "lm/type_emb/emb_var"
EMBEDDING_NORM = "lm/embedding_ln"
TRANSFORM = "lm/transform/dense"
TRANSFORM_NORM = "lm/transform/layer_norm"
LOGITS_BIAS = "lm/softmax/logits_ffn/bias/b"
POOLER = "lm/pooler/dense"
CLASSIFIER = "classifier/logits_ffn"

PROBLEM_TYPES = get_args(ProblemType)

# Where the knobs that only encoders have end up in a model's `lm_tpl`.
KNOB_PATHS = {
    "NUM_TOKEN_TYPES": "num_token_types",
    "PAD_TOKEN_ID": "position_emb_tpl.pad_id",
    "USE_NORM_BIAS": "embedding_ln_tpl.use_bias",
    "HEAD_ACTIVATION_CLS": "transform_tpl.activation_tpl",
    "USE_HEAD_BIAS": "transform_tpl.has_bias",
    "USE_LOGITS_BIAS": "softmax_tpl.feed_forward_tpl.has_bias",
    "POOLING": "pooling",
    "POOLER_ACTIVATION_CLS": "pooler_tpl.activation_tpl",
}


def dense(name: str, *paths: str) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of Transformers' dense layer `name`, which joins Rebec's layers at `paths`."""
    return {
        f"{name}.weight": Tensor(tuple(f"{path}/linear/w" for path in paths), is_transposed=True),
        f"{name}.bias": Tensor(tuple(f"{path}/bias/b" for path in paths)),
    }


def output(name: str) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of the layer `name`, which gives the logits of tokens."""
    return dense(name, tensors.OUTPUT.removesuffix("/linear/w"))


def skipped(name: str) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of a dense layer that checkpoints may hold and that neither head uses."""
    return dense(name)


def read_classes(config: ConfigJson) -> dict[str, Any]:
    """Returns the fields `class_names` and `problem_type` of the classifier that a config.json describes."""
    names = config.get("id2label")
    if names is None:
        count = config.count("num_labels", 2)
        if count > MAX_CLASSES:
            config.refuse("num_labels", f"Its limit is {MAX_CLASSES:,} classes.")
        names = {str(index): f"LABEL_{index}" for index in range(count)}
    if not names or not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        config.refuse("id2label", "It needs a name for each id from 0 on.")
    if len(set(map(str, names.values()))) < len(names):
        config.refuse("id2label", "Give each class a name of its own, in a copy of the model.")
    problem_type = config.get("problem_type", "regression" if len(names) == 1 else PROBLEM_TYPES[0])
    if problem_type not in PROBLEM_TYPES:
        config.refuse("problem_type", f"It has {', '.join(PROBLEM_TYPES)}.")
    return {"class_names": [str(names[str(index)]) for index in range(len(names))], "problem_type": problem_type}


def write_classes(class_names: Sequence[str], problem_type: str) -> dict[str, object]:
    """Returns the entries of config.json that `read_classes` would turn into these fields."""
    return {
        "id2label": {str(index): name for index, name in enumerate(class_names)},
        "label2id": {name: index for index, name in enumerate(class_names)},
        "problem_type": problem_type,
    }


def knobs_in(table: Mapping[str, object]) -> Knobs:
    """Returns an encoder's own knobs, from a result of `unrolled_settings`."""
    return {knob: table.get(path) for knob, path in KNOB_PATHS.items()}

"""Between a config.json and the knobs of `Gpt2` and `Llama`, and from a built model back to those knobs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebec.core import hub
from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.experiments.families.architectures import ACTIVATIONS, ARCHITECTURES, Architecture
from rebec.layers.embeddings import ROTARY_SCALING_KEYS
from rebec.layers.stacks import PipelinedTransformer, StackedTransformerRepeated
from rebec.runs import settings

WAY_OUT = "--format=safetensors exports any model."

# As `Architecture.fixed`, for all of them.
_FIXED: Mapping[str, Any] = {
    "quantization_config": None,
    "sliding_window": None,
    "pruned_heads": {},
    "is_causal": True,
    "auto_map": None,
}
_NOUNS = {int: "a whole number above 0", float: "a number above 0", bool: "true or false", str: "text"}

_STACK = "stacked_transformer_tpl"
_LAYER = f"{_STACK}.transformer_layer_params_tpl"
_ATTENTION, _FEED_FORWARD = f"{_LAYER}.tr_atten_tpl", f"{_LAYER}.tr_fflayer_tpl"

# Where each knob ends up in a model's `lm_tpl`.
KNOB_PATHS = {
    "VOCAB_SIZE": "vocab_size",
    "MODEL_DIMS": "model_dims",
    "NUM_LAYERS": f"{_STACK}.num_layers",
    "HIDDEN_DIMS": f"{_STACK}.hidden_dims",
    "NUM_HEADS": f"{_STACK}.num_heads",
    "DIMS_PER_HEAD": f"{_STACK}.dim_per_head",
    "NUM_KV_HEADS": f"{_ATTENTION}.num_kv_heads",
    "USE_BIAS": f"{_ATTENTION}.use_bias",
    "USE_ROTARY_POSITION_EMB": f"{_ATTENTION}.use_rotary_position_emb",
    "ROTARY_BASE": f"{_ATTENTION}.rotary_position_emb_tpl.max_timescale",
    "ROTARY_SCALING": f"{_ATTENTION}.rotary_position_emb_tpl.scaling",
    "RELATIVE_BIAS": f"{_ATTENTION}.relative_bias_tpl",
    "ENABLE_DCONV": f"{_ATTENTION}.dconv_qkv",
    "ATTEN_LOGIT_CAP": f"{_ATTENTION}.atten_logit_cap",
    "ACTIVATION_CLS": f"{_FEED_FORWARD}.activation_tpl",
    "USE_GATED_ACTIVATION": f"{_FEED_FORWARD}.use_gated_activation",
    "USE_FFN_BIAS": f"{_FEED_FORWARD}.has_bias",
    "NORM_POLICY": f"{_LAYER}.norm_policy",
    "NORM_CLS": f"{_LAYER}.ln_tpl",
    "NORM_EPSILON": f"{_LAYER}.ln_tpl.epsilon",
    "TRAINABLE_POSITION_EMB": "position_emb_tpl",
    "TRAINABLE_PE_MAX_SEQ_LEN": "position_emb_tpl.max_seq_length",
    "SEPARATE_EMBEDDING": "separate_embedding_tpl",
    "SOFTMAX_CAP_LOGITS": "softmax_tpl.soft_cap_logits",
}


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"{file} cannot be read: {cause}. Name a model that Transformers has saved.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} must hold a JSON object, not {content!r:.60}.")
    return content


def read(name: str) -> tuple[Architecture, dict[str, Any]]:
    """The architecture of `hf:NAME`, and the knobs that give its model. This fetches no weights."""
    config = read_json(hub.folder(name, ("config.json",)) / "config.json")
    model_type, classes = config.get("model_type"), config.get("architectures")
    if model_type is None:
        raise ConfigError(f"{name} has no model_type in its config.json. If it is a run, name it in --job_log_dir.")
    architecture = next((known for known in ARCHITECTURES if known.model_type == model_type), None)
    if architecture is None:
        known = " or ".join(f"{other.model_type!r} ({other.class_name})" for other in ARCHITECTURES)
        raise ConfigError(
            f"{name} has model_type={model_type!r}{f' and architectures={classes}' if classes else ''}. Rebec imports "
            f"only models of type {known}. Choose one of those, or take just the tokenizer, with TOKENIZER={name}."
        )
    config |= _rotary_settings(name, config)
    for key, value in {**_FIXED, **architecture.fixed}.items():
        if config.get(key) not in (None, value):
            raise ConfigError(f"{name} has {key}={config[key]!r:.200}, which Rebec lacks. Choose a model without it.")

    knobs = {}
    for key, (knob, kind, default) in architecture.settings.items():
        value = knobs[knob] = default if config.get(key) is None else config[key]
        is_number = type(value) in (int, kind) and kind in (int, float) and value > 0
        if value is not None and not is_number and not (type(value) is kind and kind in (str, bool, dict)):
            raise ConfigError(f"{name} has {key}={value!r:.200} in its config.json. It must be {_NOUNS[kind]}.")
        if knob == "ACTIVATION_CLS" and value not in ACTIVATIONS:
            raise ConfigError(f"{name} has {key}={value!r}, which Rebec lacks. It has {', '.join(ACTIVATIONS)}.")
    return architecture, knobs | {
        "HIDDEN_DIMS": knobs["HIDDEN_DIMS"] or 4 * knobs["MODEL_DIMS"],
        "ACTIVATION_CLS": ACTIVATIONS[knobs["ACTIVATION_CLS"]],
        "SEPARATE_EMBEDDING": not knobs["SEPARATE_EMBEDDING"],
    }


def _rotary_settings(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """As Transformers 4 has them. Transformers 5 keeps them all, the base too, under `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if kind == "default":
        return rope | {"rope_scaling": None}
    if kind == "llama3" and rope.keys() >= set(ROTARY_SCALING_KEYS):
        return rope | {"rope_scaling": {number: rope[number] for number in ROTARY_SCALING_KEYS}}
    raise ConfigError(
        f"{name} has {key}={rope!r:.200}. The only rope_scaling that Rebec has is llama3, with "
        f"{', '.join(ROTARY_SCALING_KEYS)}. Choose a model with that, or with none."
    )


def as_config(architecture: Architecture, knobs: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json that `read` would turn into these knobs. Transformers 4 and 5 both read it."""
    activation = next((name for name, cls in ACTIVATIONS.items() if cls == knobs["ACTIVATION_CLS"]), None)
    if activation is None:
        raise ConfigError(
            f"Transformers lacks ACTIVATION_CLS={knobs['ACTIVATION_CLS']}. It has "
            f"{', '.join(dict.fromkeys(ACTIVATIONS.values()))}. {WAY_OUT}"
        )
    if knobs["MODEL_DIMS"] % knobs["NUM_HEADS"]:
        raise ConfigError(
            f"Transformers needs NUM_HEADS={knobs['NUM_HEADS']} to divide MODEL_DIMS={knobs['MODEL_DIMS']}. " + WAY_OUT
        )
    values = {**knobs, "ACTIVATION_CLS": activation, "SEPARATE_EMBEDDING": not knobs["SEPARATE_EMBEDDING"]}
    if scaling := knobs["ROTARY_SCALING"]:
        length = {"original_max_position_embeddings": int(scaling["original_max_position_embeddings"])}
        values["ROTARY_SCALING"] = {"rope_type": "llama3", **scaling, **length}
    config = {key: values[setting.knob] for key, setting in architecture.settings.items()}
    return {"architectures": [architecture.class_name], "model_type": architecture.model_type, **config}


def unrolled_settings(lm: Config[Any]) -> dict[str, Any]:
    """The settings of a model's `lm_tpl` by path, in one spelling for each meaning, and with its layers unrolled."""
    lm, copies = lm.clone(), 1
    stack = lm.stacked_transformer_tpl
    if stack.cls is PipelinedTransformer:
        stack, copies = stack.pipeline_stage, stack.num_pipeline_stages * stack.circular_repeat
    if stack.cls is StackedTransformerRepeated:
        stack, copies = stack.block, copies * stack.x_times
    lm.stacked_transformer_tpl = stack
    table = settings.flatten(lm)
    if heads := table.get(KNOB_PATHS["NUM_HEADS"]):
        table[KNOB_PATHS["NUM_LAYERS"]] *= copies
        for knob, implied in {"DIMS_PER_HEAD": lm.model_dims // heads, "NUM_KV_HEADS": heads}.items():
            table[KNOB_PATHS[knob]] = table.get(KNOB_PATHS[knob]) or implied
    activation = KNOB_PATHS["ACTIVATION_CLS"]
    if table.get(activation) in ("GELU", "ExactGELU"):
        table[activation] = "GELU" if table[f"{activation}.approximate"] else "ExactGELU"
    return table


def knobs_in(table: Mapping[str, Any]) -> dict[str, Any]:
    """From `unrolled_settings`. A knob that has no place in this model is None."""
    knobs = {knob: table.get(path) for knob, path in KNOB_PATHS.items()}
    return knobs | {"SEPARATE_EMBEDDING": knobs["SEPARATE_EMBEDDING"] is not None}

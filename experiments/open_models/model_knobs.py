"""Reads the knobs back from a model's config, however that config was built."""

from collections.abc import Mapping
from typing import Any

from rebec.core.config import Config
from rebec.experiments.open_models import rotary
from rebec.experiments.open_models.config_json import Knobs
from rebec.layers import DotProductAttention, RotaryPositionalEmbedding, TransformerLm, patterns
from rebec.layers.stacks import PipelinedTransformer, StackedTransformerRepeated
from rebec.runs import settings

_STACK = "stacked_transformer_tpl"
_LAYER = f"{_STACK}.transformer_layer_params_tpl"
_ATTENTION = f"{_LAYER}.tr_atten_tpl"
_FEED_FORWARD = f"{_LAYER}.tr_fflayer_tpl"
_EXPERTS = f"{_STACK}.moe_layer_tpl"
_EXPERT_LAYERS = f"{_STACK}.moe_layers"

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
    "ROTARY_FRACTION": f"{_ATTENTION}.rotary_position_emb_tpl.fraction",
    "ROTARY_LAYERS": f"{_ATTENTION}.rotary_layers",
    "WINDOW_ROTARY_BASE": f"{_ATTENTION}.window_rotary_base",
    "SLIDING_WINDOW": f"{_ATTENTION}.sliding_window",
    "QK_NORM": f"{_ATTENTION}.qk_norm_tpl",
    "CLIP_QKV": f"{_ATTENTION}.clip_qkv",
    "QUERY_SCALE_DIMS": f"{_ATTENTION}.query_scale_dims",
    "RELATIVE_BIAS": f"{_ATTENTION}.relative_bias_tpl",
    "ENABLE_DCONV": f"{_ATTENTION}.dconv_qkv",
    "ATTEN_LOGIT_CAP": f"{_ATTENTION}.atten_logit_cap",
    "ACTIVATION_CLS": f"{_FEED_FORWARD}.activation_tpl",
    "USE_GATED_ACTIVATION": f"{_FEED_FORWARD}.use_gated_activation",
    "USE_FFN_BIAS": f"{_FEED_FORWARD}.has_bias",
    "NUM_EXPERTS": f"{_STACK}.num_experts",
    "EXPERTS_PER_TOKEN": f"{_EXPERTS}.experts_per_token",
    "EXPERT_HIDDEN_DIMS": f"{_EXPERTS}.hidden_dims",
    "NORMALIZE_GATES": f"{_EXPERTS}.normalize_gates",
    "BALANCE_LOSS_WEIGHT": f"{_EXPERTS}.balance_loss_weight",
    "NORM_POLICY": f"{_LAYER}.norm_policy",
    "NORM_CLS": f"{_LAYER}.ln_tpl",
    "NORM_EPSILON": f"{_LAYER}.ln_tpl.epsilon",
    "NORM_ADDS_ONE": f"{_LAYER}.ln_tpl.direct_scale",
    "TRAINABLE_POSITION_EMB": "position_emb_tpl",
    "TRAINABLE_PE_MAX_SEQ_LEN": "position_emb_tpl.max_seq_length",
    "SEPARATE_EMBEDDING": "separate_embedding_tpl",
    "SOFTMAX_CAP_LOGITS": "softmax_tpl.soft_cap_logits",
}
# The other settings that some of those knobs decide, so that an error can name the knob.
KNOBS_AT_OTHER_PATHS = {
    f"{_ATTENTION}.qk_norm_spans_heads": "QK_NORM",
    f"{_ATTENTION}.omits_output_bias": "USE_BIAS",
    "softmax_tpl.scale_sqrt_depth": "SCALE_EMBEDDING",
    "separate_embedding_tpl.scale_sqrt_depth": "SCALE_EMBEDDING",
}


def unrolled_settings(lm: Config[TransformerLm]) -> dict[str, Any]:
    """Returns a language model's settings by path, in a standard form so that equivalent models compare equal.

    Repeated and pipelined layers are unrolled, and implied sizes such as the width of a head are filled in.
    """
    lm = lm.clone()
    stack = lm.stacked_transformer_tpl
    copies = 1
    if stack.cls is PipelinedTransformer:
        copies *= stack.num_pipeline_stages * stack.circular_repeat
        stack = stack.pipeline_stage
    if stack.cls is StackedTransformerRepeated:
        copies *= stack.x_times
        stack = stack.block
    lm.stacked_transformer_tpl = stack
    table = settings.flatten(lm)
    if heads := table.get(KNOB_PATHS["NUM_HEADS"]):
        table[KNOB_PATHS["NUM_LAYERS"]] *= copies
        for knob, implied in {"DIMS_PER_HEAD": lm.model_dims // heads, "NUM_KV_HEADS": heads}.items():
            table[KNOB_PATHS[knob]] = table.get(KNOB_PATHS[knob]) or implied
        if stack.moe_layers:
            depths = range(table[KNOB_PATHS["NUM_LAYERS"]])
            table[_EXPERT_LAYERS] = [depth for depth in depths if depth % stack.num_layers in stack.moe_layers]
            width = KNOB_PATHS["EXPERT_HIDDEN_DIMS"]
            table[width] = table.get(width) or stack.hidden_dims
        layer = stack.transformer_layer_params_tpl
        if isinstance(layer, Config) and issubclass(layer.tr_atten_tpl.cls, DotProductAttention):
            standard = _attention_knobs(layer.tr_atten_tpl, knobs_in(table))
            table |= {KNOB_PATHS[knob]: value for knob, value in standard.items()}
    activation = KNOB_PATHS["ACTIVATION_CLS"]
    if table.get(activation) in ("GELU", "ExactGELU"):
        table[activation] = "GELU" if table[f"{activation}.approximate"] else "ExactGELU"
    return table


def knobs_in(table: Mapping[str, object]) -> Knobs:
    """Returns the knobs in a result of `unrolled_settings`. A knob that has no place in this model is None."""
    knobs = {knob: table.get(path) for knob, path in KNOB_PATHS.items()}
    knobs["SEPARATE_EMBEDDING"] = knobs["SEPARATE_EMBEDDING"] is not None
    knobs["NORM_ADDS_ONE"] = knobs["NORM_ADDS_ONE"] is False
    knobs["QK_NORM"] = "all_heads" if table.get(f"{_ATTENTION}.qk_norm_spans_heads") else bool(knobs["QK_NORM"])
    if knobs["USE_BIAS"] and table.get(f"{_ATTENTION}.omits_output_bias"):
        knobs["USE_BIAS"] = "qkv"
    knobs["DENSE_LAYERS"] = dense_layers(table) if table.get(_EXPERT_LAYERS) else []
    return knobs


def dense_layers(table: Mapping[str, Any]) -> list[int]:
    """Returns the layers without experts, from a result of `unrolled_settings`."""
    return sorted(set(range(table[KNOB_PATHS["NUM_LAYERS"]])) - set(table.get(_EXPERT_LAYERS) or ()))


def _attention_knobs(attention: Config[Any], knobs: Knobs) -> Knobs:
    """Returns the standard form of the knobs that can say one thing in several ways.

    They are read from the config, because a table of settings has only a checksum of a long list.
    """
    windows = patterns.by_layer(attention.sliding_window, knobs["NUM_LAYERS"])
    rotates = patterns.by_layer(attention.rotary_layers or True, knobs["NUM_LAYERS"])
    embedding = attention.rotary_position_emb_tpl
    scaling = embedding.scaling if issubclass(embedding.cls, RotaryPositionalEmbedding) else None
    rotate_alike = not any(windows) or (attention.window_rotary_base == knobs["ROTARY_BASE"] and not scaling)
    return {
        "SLIDING_WINDOW": patterns.shortest(windows),
        "ROTARY_LAYERS": None if all(rotates) else list(patterns.as_pattern(patterns.shortest(rotates))),
        "ROTARY_SCALING": rotary.standard_scaling(scaling),
        "WINDOW_ROTARY_BASE": None if rotate_alike else attention.window_rotary_base,
        "QUERY_SCALE_DIMS": attention.query_scale_dims or knobs["DIMS_PER_HEAD"],
    }

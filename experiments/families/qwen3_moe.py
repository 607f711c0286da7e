"""Qwen3-MoE: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.qwen3 import Qwen3
from rebec.experiments.open_models import expert_parts, llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Qwen3Moe(Qwen3):
    """A Qwen3 with 128 narrow experts in each layer and 8 for each token, as Qwen3-MoE has."""

    NUM_EXPERTS = 128
    EXPERTS_PER_TOKEN = 8
    HIDDEN_DIMS = 256


class OpenQwen3Moe(FineTuning, Qwen3Moe):
    """Fine-tunes a pretrained Qwen3-MoE."""


DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Qwen3-MoE of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    return {
        **llama_like.read_config(config),
        **expert_parts.read_config(config, experts=128, per_token=8, loss_weight=0.001),
        "EXPERT_HIDDEN_DIMS": config.count("moe_intermediate_size", 768),
        "DENSE_LAYERS": _dense_layers(config),
        "NORMALIZE_GATES": config.flag("norm_topk_prob", False),
        "SLIDING_WINDOW": config.count("sliding_window", None) if config.flag("use_sliding_window", False) else None,
        "USE_BIAS": config.flag("attention_bias", False),
    }


def _dense_layers(config: ConfigJson) -> list[int]:
    listed = config.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(depth) is not int for depth in listed):
        config.refuse("mlp_only_layers", "It must be a list of whole numbers.")
    step = config.count("decoder_sparse_step", 1)
    return [depth for depth in range(llama_like.num_layers(config)) if depth in listed or (depth + 1) % step]


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Qwen3-MoE with these knobs."""
    window = llama_like.window_of(knobs)
    return {
        **llama_like.write_config(knobs),
        **expert_parts.write_config(knobs, "num_experts"),
        "moe_intermediate_size": expert_parts.expert_width(knobs),
        "mlp_only_layers": knobs["DENSE_LAYERS"],
        "decoder_sparse_step": 1,
        "norm_topk_prob": knobs["NORMALIZE_GATES"],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "attention_bias": bool(knobs["USE_BIAS"]),
    }


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    experiment=OpenQwen3Moe,
    read_config=read_config,
    write_config=write_config,
    tensors=expert_parts.TENSORS,
    base_prefix="model.",
)

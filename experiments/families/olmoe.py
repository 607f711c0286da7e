"""OLMoE: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import expert_parts, llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Olmoe(Llama):
    """A Llama with 64 narrow experts, 8 for each token, and norms on all heads of queries and keys, as OLMoE has."""

    NUM_EXPERTS = 64
    EXPERTS_PER_TOKEN = 8
    HIDDEN_DIMS = 256
    NORMALIZE_GATES = False
    QK_NORM = "all_heads"


class OpenOlmoe(FineTuning, Olmoe):
    """Fine-tunes a pretrained OLMoE."""


DEFAULTS = {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the OLMoE of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    config.allow_only(sliding_window=None)
    return {
        **llama_like.read_config(config),
        **expert_parts.read_config(config, experts=64, per_token=8, loss_weight=0.01),
        "NORMALIZE_GATES": config.flag("norm_topk_prob", False),
        "CLIP_QKV": llama_like.optional_number(config, "clip_qkv"),
        "USE_BIAS": config.flag("attention_bias", False),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for an OLMoE with these knobs."""
    entries = llama_like.write_config(knobs)
    del entries["head_dim"]  # Transformers sizes the norms for heads that add up to the model's width.
    return {
        **entries,
        **expert_parts.write_config(knobs, "num_experts"),
        "intermediate_size": expert_parts.expert_width(knobs),
        "norm_topk_prob": knobs["NORMALIZE_GATES"],
        "clip_qkv": knobs["CLIP_QKV"],
        "attention_bias": bool(knobs["USE_BIAS"]),
    }


FAMILY = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    experiment=OpenOlmoe,
    read_config=read_config,
    write_config=write_config,
    tensors=expert_parts.TENSORS,
    base_prefix="model.",
)

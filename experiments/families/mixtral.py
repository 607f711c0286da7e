"""Mixtral: its experiment, its config.json and its tensors."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families import mistral
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import expert_parts, llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Mixtral(Llama):
    """A Llama with 8 experts in each layer and 2 for each token, as Mixtral has."""

    NUM_EXPERTS = 8
    ROTARY_BASE = 1_000_000.0


class OpenMixtral(FineTuning, Mixtral):
    """Fine-tunes a pretrained Mixtral."""


DEFAULTS = mistral.DEFAULTS | {"sliding_window": None, "rms_norm_eps": 1e-5}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Mixtral of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    config.allow_only(router_jitter_noise=0)
    return {
        **llama_like.read_config(config, default_base=1_000_000.0),
        **expert_parts.read_config(config, experts=8, per_token=2, loss_weight=0.001),
        "SLIDING_WINDOW": config.count("sliding_window", None),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Mixtral with these knobs."""
    return {
        **mistral.write_config(knobs),
        **expert_parts.write_config(knobs, "num_local_experts"),
        "intermediate_size": expert_parts.expert_width(knobs),
    }


FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    experiment=OpenMixtral,
    read_config=read_config,
    write_config=write_config,
    tensors=expert_parts.block("block_sparse_moe", gate="w1", up="w3", down="w2") | expert_parts.TENSORS,
    base_prefix="model.",
)

"""Qwen3: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families import qwen2
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Qwen3(Llama):
    """A Llama with a norm on each head of its queries and keys, as Qwen3 has."""

    QK_NORM = True
    NORM_EPSILON = 1e-6
    ROTARY_BASE = 1_000_000.0


class OpenQwen3(FineTuning, Qwen3):
    """Fine-tunes a pretrained Qwen3."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Qwen3 of a config.json."""
    config = llama_like.with_defaults(config, head_dim=128)
    return qwen2.read_config(config) | {"USE_BIAS": config.flag("attention_bias", False)}


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Qwen3 with these knobs."""
    return qwen2.write_config(knobs) | {"attention_bias": bool(knobs["USE_BIAS"])}


FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    experiment=OpenQwen3,
    read_config=read_config,
    write_config=write_config,
    tensors=llama_like.TENSORS,
    base_prefix="model.",
)

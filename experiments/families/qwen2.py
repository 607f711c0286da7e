"""Qwen2 and Qwen2.5: their experiment and their config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Qwen2(Llama):
    """A Llama with biases on its queries, keys and values, as Qwen2 and Qwen2.5 have."""

    USE_BIAS = "qkv"
    NORM_EPSILON = 1e-6
    ROTARY_BASE = 1_000_000.0


class OpenQwen2(FineTuning, Qwen2):
    """Fine-tunes a pretrained Qwen2."""


DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Qwen2 of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    window = config.count("sliding_window", None) if config.flag("use_sliding_window", False) else None
    first = config.get("max_window_layers", 28)
    if type(first) is not int:
        config.refuse("max_window_layers", "It must be a whole number.")
    return llama_like.read_config(config) | llama_like.read_windows(config, window, lambda depth: depth >= first)


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Qwen2 with these knobs."""
    has_window = llama_like.window_of(knobs) is not None
    return llama_like.write_config(knobs) | llama_like.write_windows(knobs) | {"use_sliding_window": has_window}


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    experiment=OpenQwen2,
    read_config=read_config,
    write_config=write_config,
    tensors=llama_like.TENSORS,
    base_prefix="model.",
)

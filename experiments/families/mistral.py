"""Mistral and Ministral: their experiment and their config.json."""

import dataclasses
from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Mistral(Llama):
    """A Llama with a sliding window in every layer, as Mistral 7B has."""

    SLIDING_WINDOW = 4096


class OpenMistral(FineTuning, Mistral):
    """Fine-tunes a pretrained Mistral."""


DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Mistral of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    window = config.count("sliding_window", None)
    return llama_like.read_config(config) | llama_like.read_windows(config, window, lambda _: True)


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Mistral with these knobs."""
    return llama_like.write_config(knobs) | {"sliding_window": llama_like.window_of(knobs)}


FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    experiment=OpenMistral,
    read_config=read_config,
    write_config=write_config,
    tensors=llama_like.TENSORS,
    base_prefix="model.",
)

# A Mistral in which only some layers have the window. Transformers' class for Mistral would ignore `layer_types`.
MINISTRAL = dataclasses.replace(
    FAMILY,
    model_type="ministral",
    architecture="MinistralForCausalLM",
    write_config=lambda knobs: write_config(knobs) | llama_like.write_windows(knobs),
)

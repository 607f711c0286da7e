"""Olmo 3: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families import olmo2
from rebec.experiments.open_models import llama_like, rotary
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register

_BASE = 500_000.0


@register
class Olmo3(olmo2.Olmo2):
    """An OLMo 2 with a sliding window in three layers of every four, as Olmo 3 has."""

    SLIDING_WINDOW = (4096, 4096, 4096, None)
    WINDOW_ROTARY_BASE = 500_000.0


class OpenOlmo3(FineTuning, Olmo3):
    """Fine-tunes a pretrained Olmo 3."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Olmo 3 of a config.json."""
    config = llama_like.with_defaults(config, **olmo2.DEFAULTS, sliding_window=4096)
    return {
        **llama_like.read_sizes(config),
        **rotary.read_by_layer_type(config, _BASE, window_base=config.number("rope_theta", _BASE)),
        **llama_like.read_windows(config, config.count("sliding_window", None), lambda depth: (depth + 1) % 4 != 0),
        "USE_BIAS": config.flag("attention_bias", False),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for an Olmo 3 with these knobs."""
    entries = olmo2.write_config(knobs) | llama_like.write_windows(knobs)
    base = knobs["ROTARY_BASE"]
    window_base = knobs["WINDOW_ROTARY_BASE"] or base
    # From `rope_theta` alone, Transformers 5 gives the layers with a window its default base.
    if (base, window_base) != (_BASE, _BASE):
        entries["rope_parameters"] = {
            rotary.FULL: {"rope_type": "default", "rope_theta": base} | (entries["rope_scaling"] or {}),
            rotary.SLIDING: {"rope_type": "default", "rope_theta": window_base},
        }
    if window_base != base:
        # Transformers 4 ignores `rope_parameters`. Without a base it fails, where it would give all layers the same.
        entries["rope_theta"] = None
    return entries


FAMILY = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    experiment=OpenOlmo3,
    read_config=read_config,
    write_config=write_config,
    tensors=olmo2.TENSORS,
    base_prefix="model.",
)

"""SmolLM3: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register
from rebec.layers import patterns


@register
class SmolLm3(Llama):
    """A Llama with tied embeddings and no positions in every fourth layer, as SmolLM3 has."""

    SEPARATE_EMBEDDING = False
    NORM_EPSILON = 1e-6
    ROTARY_BASE = 2_000_000.0
    ROTARY_LAYERS = (True, True, True, False)


class OpenSmolLm3(FineTuning, SmolLm3):
    """Fine-tunes a pretrained SmolLM3."""


DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the SmolLM3 of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    rotates = _rotates(config)
    has_windows = config.flag("use_sliding_window", False)
    window = config.count("sliding_window", None)
    return {
        **llama_like.read_config(config, default_base=2_000_000.0),
        **llama_like.read_windows(config, window, lambda depth: has_windows and not rotates[depth]),
        "ROTARY_LAYERS": None if all(rotates) else list(patterns.as_pattern(patterns.shortest(rotates))),
        "USE_BIAS": config.flag("attention_bias", False),
        "USE_FFN_BIAS": config.flag("mlp_bias", False),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a SmolLM3 with these knobs."""
    window = llama_like.window_of(knobs)
    rotates = patterns.by_layer(knobs["ROTARY_LAYERS"] or True, knobs["NUM_LAYERS"])
    return {
        **llama_like.write_config(knobs),
        **llama_like.write_windows(knobs),
        "sliding_window": window,
        "use_sliding_window": window is not None,
        "no_rope_layers": [int(entry) for entry in rotates],
        "attention_bias": bool(knobs["USE_BIAS"]),
        "mlp_bias": knobs["USE_FFN_BIAS"],
    }


def _rotates(config: ConfigJson) -> list[bool]:
    """Returns whether each layer has rotary positions. Despite its name, `no_rope_layers` has a 1 for those."""
    count = llama_like.num_layers(config)
    interval = config.count("no_rope_layer_interval", 4)
    entries = config.get("no_rope_layers", [(depth + 1) % interval != 0 for depth in range(count)])
    if not isinstance(entries, list) or len(entries) < count or any(entry not in (0, 1) for entry in entries):
        config.refuse("no_rope_layers", f"It must give 0 or 1 for each of the {count} layers.")
    return [bool(entry) for entry in entries[:count]]


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    experiment=OpenSmolLm3,
    read_config=read_config,
    write_config=write_config,
    tensors=llama_like.TENSORS,
    base_prefix="model.",
)

"""The text model of Gemma 3: its experiment and its config.json."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families import gemma2
from rebec.experiments.open_models import llama_like, rotary
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Gemma3(gemma2.Gemma):
    """A small Gemma 3: norms around each branch and on queries and keys, and a window in five layers of every six."""

    QK_NORM = True
    SLIDING_WINDOW = (1024, 1024, 1024, 1024, 1024, None)
    ROTARY_BASE = 1_000_000.0
    WINDOW_ROTARY_BASE = 10_000.0


class OpenGemma3(FineTuning, Gemma3):
    """Fine-tunes the text model of a pretrained Gemma 3."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Gemma 3 of a config.json. Transformers ignores its `attn_logit_softcapping`."""
    config = llama_like.with_defaults(config, vocab_size=262208, max_position_embeddings=131072)
    period = config.count("sliding_window_pattern", 6)
    window_base = config.number("rope_local_base_freq", 10_000.0)
    return {
        **gemma2.read_shared(config, slides=lambda depth: (depth + 1) % period != 0),
        **rotary.read_by_layer_type(config, 1_000_000.0, window_base),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Gemma 3 with these knobs."""
    return gemma2.write_shared(knobs) | {"rope_local_base_freq": knobs["WINDOW_ROTARY_BASE"] or knobs["ROTARY_BASE"]}


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    experiment=OpenGemma3,
    read_config=read_config,
    write_config=write_config,
    tensors=gemma2.TENSORS,
    base_prefix="model.",
)

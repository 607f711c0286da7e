"""OLMo 2: its experiment, its config.json and its tensors."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.llama_like import BLOCK
from rebec.experiments.open_models.tensors import LAYER
from rebec.experiments.registry import register


@register
class Olmo2(Llama):
    """A Llama with norms after its branches, and on all heads of its queries and keys, as OLMo 2 has."""

    NORM_POLICY = "post"
    QK_NORM = "all_heads"
    NORM_EPSILON = 1e-6
    ROTARY_BASE = 500_000.0


class OpenOlmo2(FineTuning, Olmo2):
    """Fine-tunes a pretrained OLMo 2."""


DEFAULTS = {"vocab_size": 50304, "rms_norm_eps": 1e-5}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the OLMo 2 of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    return llama_like.read_config(config) | {"USE_BIAS": config.flag("attention_bias", False)}


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for an OLMo 2 with these knobs."""
    return llama_like.write_config(knobs) | {"attention_bias": bool(knobs["USE_BIAS"])}


TENSORS = {
    **llama_like.EMBEDDINGS,
    **llama_like.ATTENTION,
    **tensors.norm(f"{BLOCK}.post_attention_layernorm", f"{LAYER}/layer_norm"),
    **llama_like.FEED_FORWARD,
    **tensors.norm(f"{BLOCK}.post_feedforward_layernorm", f"{LAYER}/ff_layer/layer_norm"),
}


FAMILY = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    experiment=OpenOlmo2,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="model.",
)

"""Llama: its experiment and its config.json."""

from typing import Literal

from rebec import layers
from rebec.core.hints import Size
from rebec.experiments.decoders import DecoderExperiment, FineTuning
from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.registry import register


@register
class Llama(DecoderExperiment):
    """A 122M-parameter Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU, with AdamW."""

    NUM_LAYERS = 12
    VOCAB_SIZE = 32000
    MODEL_DIMS = 768
    HIDDEN_DIMS = 2048
    NUM_KV_HEADS: Size | None = 2
    NORM_CLS = layers.RmsNorm
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.SiLU
    USE_GATED_ACTIVATION = True
    USE_BIAS: bool | Literal["qkv"] = False
    USE_FFN_BIAS = False
    USE_ROTARY_POSITION_EMB = True
    SEPARATE_EMBEDDING = True


class OpenLlama(FineTuning, Llama):
    """Fine-tunes a pretrained Llama."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Llama of a config.json."""
    config.allow_only(sliding_window=None)
    biases = {"USE_BIAS": config.flag("attention_bias", False), "USE_FFN_BIAS": config.flag("mlp_bias", False)}
    return llama_like.read_config(config) | biases


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a Llama with these knobs."""
    biases = {"attention_bias": bool(knobs["USE_BIAS"]), "mlp_bias": knobs["USE_FFN_BIAS"]}
    return llama_like.write_config(knobs) | biases


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    experiment=OpenLlama,
    read_config=read_config,
    write_config=write_config,
    tensors=llama_like.TENSORS,
    base_prefix="model.",
)

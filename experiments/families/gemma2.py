"""Gemma 2: its experiment, its config.json and its tensors."""

from collections.abc import Callable
from typing import Any

from rebec import layers
from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like, rotary, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.llama_like import BLOCK
from rebec.experiments.open_models.tensors import LAYER
from rebec.experiments.registry import register


class Gemma(Llama):
    """What Gemma 2 and Gemma 3 share: norms around each branch, GeGLU, and tied, scaled embeddings."""

    NORM_POLICY = "primer_hybrid"
    NORM_ADDS_ONE = True
    NORM_EPSILON = 1e-6
    ACTIVATION_CLS = layers.GELU
    SEPARATE_EMBEDDING = False
    SCALE_EMBEDDING = True


@register
class Gemma2(Gemma):
    """A small Gemma 2: norms around each branch, GeGLU, capped logits, and a sliding window in every other layer."""

    SLIDING_WINDOW = (4096, None)
    ATTEN_LOGIT_CAP = 50.0
    SOFTMAX_CAP_LOGITS = 30.0


class OpenGemma2(FineTuning, Gemma2):
    """Fine-tunes a pretrained Gemma 2."""


DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}


def read_shared(config: ConfigJson, slides: Callable[[int], bool]) -> Knobs:
    """Returns the knobs that Gemma 2 and Gemma 3 read alike. `slides` says which layers have a window by default."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    config.allow_only(use_bidirectional_attention=False)
    return {
        **llama_like.read_sizes(config, "hidden_activation", default_activation="gelu_pytorch_tanh"),
        **llama_like.read_windows(config, config.count("sliding_window", None), slides),
        "QUERY_SCALE_DIMS": config.count("query_pre_attn_scalar", 256),
        "SOFTMAX_CAP_LOGITS": llama_like.optional_number(config, "final_logit_softcapping"),
        "USE_BIAS": config.flag("attention_bias", False),
    }


def write_shared(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json that Gemma 2 and Gemma 3 write alike."""
    entries = llama_like.write_config(knobs)
    if knobs["ACTIVATION_CLS"] == "GELU":  # Of this function's names, vLLM accepts only this one in a Gemma.
        entries["hidden_act"] = "gelu_pytorch_tanh"
    return {
        **entries,
        "hidden_activation": entries["hidden_act"],  # Transformers reads this key, and vLLM reads both.
        **llama_like.write_windows(knobs),
        "query_pre_attn_scalar": knobs["QUERY_SCALE_DIMS"],
        "final_logit_softcapping": knobs["SOFTMAX_CAP_LOGITS"] or None,
        "attention_bias": bool(knobs["USE_BIAS"]),
    }


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Gemma 2 of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return {
        **read_shared(config, slides=lambda depth: depth % 2 == 0),
        **rotary.read_config(config, default_base=10_000.0),
        "ATTEN_LOGIT_CAP": llama_like.optional_number(config, "attn_logit_softcapping"),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Gemma 2 with these knobs."""
    return write_shared(knobs) | {"attn_logit_softcapping": knobs["ATTEN_LOGIT_CAP"] or None}


TENSORS = {
    **llama_like.EMBEDDINGS,
    **tensors.norm(f"{BLOCK}.input_layernorm", f"{LAYER}/pre_layer_norm"),
    **llama_like.ATTENTION,
    **tensors.norm(f"{BLOCK}.post_attention_layernorm", f"{LAYER}/post_layer_norm"),
    **tensors.norm(f"{BLOCK}.pre_feedforward_layernorm", f"{LAYER}/ff_layer/pre_layer_norm"),
    **llama_like.FEED_FORWARD,
    **tensors.norm(f"{BLOCK}.post_feedforward_layernorm", f"{LAYER}/ff_layer/post_layer_norm"),
}


FAMILY = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    experiment=OpenGemma2,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="model.",
)

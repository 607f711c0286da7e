"""GPT-2: its experiment, its config.json and its tensors."""

from rebec import layers
from rebec.experiments.decoders import DecoderExperiment, FineTuning
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.experiments.registry import register


@register
class Gpt2(DecoderExperiment):
    """GPT-2 with 124M parameters: LayerNorm, learned positions, GELU and biases, with AdamW."""

    NUM_LAYERS = 12
    VOCAB_SIZE = 50257
    MODEL_DIMS = 768
    HIDDEN_DIMS = 3072
    NORM_CLS = layers.LayerNorm
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.GELU
    USE_BIAS = True
    USE_FFN_BIAS = True
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = 1024


class OpenGpt2(FineTuning, Gpt2):
    """Fine-tunes a pretrained GPT-2."""


# Transformers also reads these entries under the names that other families use, and then prefers those.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
}


def _key(config: ConfigJson, name: str) -> str:
    return name if config.get(_ALIASES[name]) is None else _ALIASES[name]


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the GPT-2 of a config.json."""
    config.allow_only(
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        sliding_window=None,
    )
    width = config.count(_key(config, "n_embd"), 768)
    return {
        "VOCAB_SIZE": config.count("vocab_size", 50257),
        "TRAINABLE_PE_MAX_SEQ_LEN": config.count(_key(config, "n_positions"), 1024),
        "MODEL_DIMS": width,
        "HIDDEN_DIMS": config.count("n_inner", 4 * width),
        "NUM_LAYERS": config.count(_key(config, "n_layer"), 12),
        "NUM_HEADS": config.count(_key(config, "n_head"), 12),
        "ACTIVATION_CLS": config.activation("activation_function", "gelu_new"),
        "NORM_EPSILON": config.number("layer_norm_epsilon", 1e-5),
        "SEPARATE_EMBEDDING": not config.flag("tie_word_embeddings", True),
    }


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a GPT-2 with these knobs."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "n_positions": knobs["TRAINABLE_PE_MAX_SEQ_LEN"],
        "n_embd": knobs["MODEL_DIMS"],
        "n_inner": knobs["HIDDEN_DIMS"],
        "n_layer": knobs["NUM_LAYERS"],
        "n_head": knobs["NUM_HEADS"],
        "activation_function": activation_name(knobs["ACTIVATION_CLS"]),
        "layer_norm_epsilon": knobs["NORM_EPSILON"],
        "tie_word_embeddings": not knobs["SEPARATE_EMBEDDING"],
    }


TENSORS = {
    "transformer.wte.weight": Tensor((tensors.EMBEDDING,)),
    "transformer.wpe.weight": Tensor((tensors.POSITIONS,)),
    **tensors.norm("transformer.h.{}.ln_1", f"{LAYER}/layer_norm"),
    **tensors.attention("transformer.h.{}.attn.c_attn", "query", "key", "value"),
    **tensors.attention("transformer.h.{}.attn.c_proj", "post", is_transposed=True),
    **tensors.norm("transformer.h.{}.ln_2", f"{LAYER}/ff_layer/layer_norm"),
    **tensors.feed_forward("transformer.h.{}.mlp.c_fc", "ffn_layer1"),
    **tensors.feed_forward("transformer.h.{}.mlp.c_proj", "ffn_layer2"),
    **tensors.norm("transformer.ln_f", "lm/final_ln"),
    "lm_head.weight": Tensor((tensors.OUTPUT,), is_transposed=True),
}

FAMILY = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    experiment=OpenGpt2,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="transformer.",
)

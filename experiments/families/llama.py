"""Llama: its experiment, its config.json and its tensors."""

from rebec import layers
from rebec.core.hints import Size
from rebec.experiments.decoders import DecoderExperiment, FineTuning
from rebec.experiments.open_models import rotary, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import LAYER, Tensor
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
    USE_BIAS = False
    USE_FFN_BIAS = False
    USE_ROTARY_POSITION_EMB = True
    SEPARATE_EMBEDDING = True


class OpenLlama(FineTuning, Llama):
    """Fine-tunes a pretrained Llama."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Llama of a config.json."""
    config.allow_only(sliding_window=None)
    return {
        "VOCAB_SIZE": config.count("vocab_size", 32000),
        "CONTEXT_LEN": config.count("max_position_embeddings", 2048),
        "MODEL_DIMS": config.count("hidden_size", 4096),
        "HIDDEN_DIMS": config.count("intermediate_size", 11008),
        "NUM_LAYERS": config.count("num_hidden_layers", 32),
        "NUM_HEADS": config.count("num_attention_heads", 32),
        "NUM_KV_HEADS": config.count("num_key_value_heads", None),
        "DIMS_PER_HEAD": config.count("head_dim", None),
        "ACTIVATION_CLS": config.activation("hidden_act", "silu"),
        "NORM_EPSILON": config.number("rms_norm_eps", 1e-6),
        **rotary.read_config(config, default_base=10_000.0),
        "USE_BIAS": config.flag("attention_bias", False),
        "USE_FFN_BIAS": config.flag("mlp_bias", False),
        "SEPARATE_EMBEDDING": not config.flag("tie_word_embeddings", False),
    }


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a Llama with these knobs."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "max_position_embeddings": knobs["CONTEXT_LEN"],
        "hidden_size": knobs["MODEL_DIMS"],
        "intermediate_size": knobs["HIDDEN_DIMS"],
        "num_hidden_layers": knobs["NUM_LAYERS"],
        "num_attention_heads": knobs["NUM_HEADS"],
        "num_key_value_heads": knobs["NUM_KV_HEADS"],
        "head_dim": knobs["DIMS_PER_HEAD"],
        "hidden_act": activation_name(knobs["ACTIVATION_CLS"]),
        "rms_norm_eps": knobs["NORM_EPSILON"],
        **rotary.write_config(knobs),
        "attention_bias": knobs["USE_BIAS"],
        "mlp_bias": knobs["USE_FFN_BIAS"],
        "tie_word_embeddings": not knobs["SEPARATE_EMBEDDING"],
    }


TENSORS = {
    "model.embed_tokens.weight": Tensor((tensors.EMBEDDING,)),
    **tensors.norm("model.layers.{}.input_layernorm", f"{LAYER}/layer_norm"),
    **tensors.attention("model.layers.{}.self_attn.q_proj", "query", is_transposed=True),
    **tensors.attention("model.layers.{}.self_attn.k_proj", "key", is_transposed=True),
    **tensors.attention("model.layers.{}.self_attn.v_proj", "value", is_transposed=True),
    **tensors.attention("model.layers.{}.self_attn.o_proj", "post"),
    **tensors.norm("model.layers.{}.post_attention_layernorm", f"{LAYER}/ff_layer/layer_norm"),
    **tensors.feed_forward("model.layers.{}.mlp.gate_proj", "ffn_layer1_gate", is_transposed=True),
    **tensors.feed_forward("model.layers.{}.mlp.up_proj", "ffn_layer1", is_transposed=True),
    **tensors.feed_forward("model.layers.{}.mlp.down_proj", "ffn_layer2", is_transposed=True),
    **tensors.norm("model.norm", "lm/final_ln"),
    "lm_head.weight": Tensor((tensors.OUTPUT,), is_transposed=True),
}

FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    experiment=OpenLlama,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="model.",
)

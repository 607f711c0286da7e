"""ModernBERT: its experiment, its config.json and its tensors."""

from rebec.experiments.decoders import FineTuning
from rebec.experiments.encoders import EncoderExperiment
from rebec.experiments.open_models import encoder_parts as parts
from rebec.experiments.open_models import llama_like, rotary, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.experiments.registry import register
from rebec.layers import patterns


@register
class ModernBert(EncoderExperiment):
    """ModernBERT with 150M parameters: norms before each block, GeGLU, rotary positions, and windows in most layers."""

    _family_name = "modernbert"

    NUM_LAYERS = 22
    VOCAB_SIZE = 50368
    HIDDEN_DIMS = 1152
    NORM_POLICY = "pre"
    NORM_EPSILON = 1e-5
    USE_GATED_ACTIVATION = True
    USE_BIAS = False
    USE_FFN_BIAS = False
    USE_NORM_BIAS = False
    USE_HEAD_BIAS = False
    TRAINABLE_POSITION_EMB = False
    USE_ROTARY_POSITION_EMB = True
    ROTARY_BASE = 160_000.0
    WINDOW_ROTARY_BASE = 10_000.0
    SLIDING_WINDOW = (None, 65, 65)  # With a window of 65, a token sees itself and 64 tokens on each side.
    NUM_TOKEN_TYPES = 0
    POOLER_ACTIVATION_CLS = None


class OpenModernBert(FineTuning, ModernBert):
    """Continues the masked pretraining of a pretrained ModernBERT."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the ModernBERT of a config.json."""
    config = llama_like.with_defaults(config, num_hidden_layers=22, local_rope_theta=10_000.0)
    reach = config.count("local_attention", 128) // 2
    config.allow_only(sliding_window=reach, rope_scaling=None)
    period = config.count("global_attn_every_n_layers", 3)
    pooling = config.get("classifier_pooling", "cls")
    if pooling not in ("cls", "mean"):
        config.refuse("classifier_pooling", "It has cls and mean.")
    return {
        "VOCAB_SIZE": config.count("vocab_size", 50368),
        "CONTEXT_LEN": config.count("max_position_embeddings", 8192),
        "MODEL_DIMS": config.count("hidden_size", 768),
        "HIDDEN_DIMS": config.count("intermediate_size", 1152),
        "NUM_LAYERS": llama_like.num_layers(config),
        "NUM_HEADS": config.count("num_attention_heads", 12),
        "ACTIVATION_CLS": config.activation("hidden_activation", "gelu"),
        "NORM_EPSILON": config.number("norm_eps", 1e-5),
        "USE_NORM_BIAS": config.flag("norm_bias", False),
        "USE_BIAS": config.flag("attention_bias", False),
        "USE_FFN_BIAS": config.flag("mlp_bias", False),
        "USE_HEAD_BIAS": config.flag("classifier_bias", False),
        "USE_LOGITS_BIAS": config.flag("decoder_bias", True),
        "HEAD_ACTIVATION_CLS": config.activation("classifier_activation", "gelu"),
        "POOLING": pooling,
        "SEPARATE_EMBEDDING": not config.flag("tie_word_embeddings", True),
        **llama_like.read_windows(config, reach + 1, slides=lambda depth: depth % period != 0),
        **_read_bases(config),
    }


def _read_bases(config: ConfigJson) -> Knobs:
    """Returns the rotary knobs. With a `local_rope_theta` of null, all layers have the global base."""
    base = config.number("global_rope_theta", 160_000.0)
    nested = ConfigJson(config.source, {"rope_parameters": config.get("rope_parameters")})
    knobs = rotary.read_by_layer_type(nested, base, window_base=config.number("local_rope_theta", base))
    if knobs.pop("ROTARY_SCALING"):
        config.refuse("rope_parameters", "Choose a ModernBERT without rotary scaling.")
    return knobs


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a ModernBERT with these knobs."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "max_position_embeddings": knobs["CONTEXT_LEN"],
        "hidden_size": knobs["MODEL_DIMS"],
        "intermediate_size": knobs["HIDDEN_DIMS"],
        "num_hidden_layers": knobs["NUM_LAYERS"],
        "num_attention_heads": knobs["NUM_HEADS"],
        "hidden_activation": activation_name(knobs["ACTIVATION_CLS"]),
        "norm_eps": knobs["NORM_EPSILON"],
        "norm_bias": knobs["USE_NORM_BIAS"],
        "attention_bias": bool(knobs["USE_BIAS"]),
        "mlp_bias": knobs["USE_FFN_BIAS"],
        "classifier_bias": knobs["USE_HEAD_BIAS"],
        "decoder_bias": knobs["USE_LOGITS_BIAS"],
        "classifier_activation": activation_name(knobs["HEAD_ACTIVATION_CLS"]),
        "classifier_pooling": knobs["POOLING"],
        "tie_word_embeddings": not knobs["SEPARATE_EMBEDDING"],
        "local_attention": max(1, 2 * ((llama_like.window_of(knobs) or 65) - 1)),
        "layer_types": llama_like.write_windows(knobs)["layer_types"],
        "global_attn_every_n_layers": _global_period(knobs),
        "global_rope_theta": knobs["ROTARY_BASE"],
        "local_rope_theta": knobs["WINDOW_ROTARY_BASE"] or knobs["ROTARY_BASE"],
        # The defaults of these may lie beyond a small vocabulary, and the model would not load.
        **dict.fromkeys(("pad_token_id", "cls_token_id", "sep_token_id")),
    }


def _global_period(knobs: Knobs) -> int | None:
    """Returns the distance between the layers without a window, which is all that Transformers 4 reads of them.

    For any other pattern it returns None, so that Transformers 4 fails and does not build another model.
    """
    windows = patterns.by_layer(knobs["SLIDING_WINDOW"], knobs["NUM_LAYERS"])
    depths = [depth for depth, window in enumerate(windows) if window is None]
    period = depths[1] if len(depths) > 1 else len(windows)
    return period if depths == list(range(0, len(windows), period)) else None


_BLOCK = llama_like.BLOCK
_GATE_AND_INPUT = (f"{LAYER}/ff_layer/ffn_layer1_gate", f"{LAYER}/ff_layer/ffn_layer1")
TENSORS = {
    "model.embeddings.tok_embeddings.weight": Tensor((tensors.EMBEDDING,)),
    **tensors.norm("model.embeddings.norm", parts.EMBEDDING_NORM),
    **tensors.norm(f"{_BLOCK}.attn_norm", f"{LAYER}/layer_norm"),
    **tensors.attention(f"{_BLOCK}.attn.Wqkv", "query", "key", "value", is_transposed=True),
    **tensors.attention(f"{_BLOCK}.attn.Wo", "post"),
    **tensors.norm(f"{_BLOCK}.mlp_norm", f"{LAYER}/ff_layer/layer_norm"),
    **parts.dense(f"{_BLOCK}.mlp.Wi", *_GATE_AND_INPUT),
    **tensors.feed_forward(f"{_BLOCK}.mlp.Wo", "ffn_layer2", is_transposed=True),
    **tensors.norm("model.final_norm", "lm/final_ln"),
    **parts.dense("head.dense", parts.TRANSFORM),
    **tensors.norm("head.norm", parts.TRANSFORM_NORM),
    **parts.output("decoder"),
    **parts.dense("classifier", parts.CLASSIFIER),
}

FAMILY = Family(
    model_type="modernbert",
    architecture="ModernBertForMaskedLM",
    classifier_architecture="ModernBertForSequenceClassification",
    experiment=OpenModernBert,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="model.",
    idle_weights={
        f"{LAYER.format(0)}/layer_norm/{name}": f"{parts.EMBEDDING_NORM}/{name}" for name in ("scale", "bias")
    },
)

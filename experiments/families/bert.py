"""BERT: its experiment, its config.json and its tensors."""

from rebec.experiments.decoders import FineTuning
from rebec.experiments.encoders import EncoderExperiment
from rebec.experiments.open_models import encoder_parts as parts
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.experiments.registry import register


@register
class Bert(EncoderExperiment):
    """Google's BERT with 110M parameters: norms after each block, learned positions and token types, with AdamW."""

    _family_name = "bert"


class OpenBert(FineTuning, Bert):
    """Continues the masked pretraining of a pretrained BERT."""


def read_config(config: ConfigJson, default_vocab_size: int = 30522) -> Knobs:
    """Returns the knobs that build the BERT of a config.json."""
    config.allow_only(
        is_decoder=False, add_cross_attention=False, position_embedding_type="absolute", tie_word_embeddings=True
    )
    return {
        "VOCAB_SIZE": config.count("vocab_size", default_vocab_size),
        "TRAINABLE_PE_MAX_SEQ_LEN": config.count("max_position_embeddings", 512),
        "NUM_TOKEN_TYPES": config.count("type_vocab_size", 2),
        "MODEL_DIMS": config.count("hidden_size", 768),
        "HIDDEN_DIMS": config.count("intermediate_size", 3072),
        "NUM_LAYERS": config.count("num_hidden_layers", 12),
        "NUM_HEADS": config.count("num_attention_heads", 12),
        "ACTIVATION_CLS": config.activation("hidden_act", "gelu"),
        "NORM_EPSILON": config.number("layer_norm_eps", 1e-12),
    }


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a BERT with these knobs."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "max_position_embeddings": knobs["TRAINABLE_PE_MAX_SEQ_LEN"],
        "type_vocab_size": max(1, knobs["NUM_TOKEN_TYPES"]),
        "hidden_size": knobs["MODEL_DIMS"],
        "intermediate_size": knobs["HIDDEN_DIMS"],
        "num_hidden_layers": knobs["NUM_LAYERS"],
        "num_attention_heads": knobs["NUM_HEADS"],
        "hidden_act": activation_name(knobs["ACTIVATION_CLS"]),
        "layer_norm_eps": knobs["NORM_EPSILON"],
    }


def body(prefix: str) -> dict[str, Tensor]:
    """Returns the Tensors of the embeddings and the layers, whose names start with `prefix`."""
    layer = prefix + "encoder.layer.{}"
    return {
        f"{prefix}embeddings.word_embeddings.weight": Tensor((tensors.EMBEDDING,)),
        f"{prefix}embeddings.position_embeddings.weight": Tensor((tensors.POSITIONS,)),
        f"{prefix}embeddings.token_type_embeddings.weight": Tensor((parts.TOKEN_TYPES,)),
        **tensors.norm(f"{prefix}embeddings.LayerNorm", parts.EMBEDDING_NORM),
        **tensors.attention(f"{layer}.attention.self.query", "query", is_transposed=True),
        **tensors.attention(f"{layer}.attention.self.key", "key", is_transposed=True),
        **tensors.attention(f"{layer}.attention.self.value", "value", is_transposed=True),
        **tensors.attention(f"{layer}.attention.output.dense", "post"),
        **tensors.norm(f"{layer}.attention.output.LayerNorm", f"{LAYER}/layer_norm"),
        **tensors.feed_forward(f"{layer}.intermediate.dense", "ffn_layer1", is_transposed=True),
        **tensors.feed_forward(f"{layer}.output.dense", "ffn_layer2", is_transposed=True),
        **tensors.norm(f"{layer}.output.LayerNorm", f"{LAYER}/ff_layer/layer_norm"),
    }


TENSORS = {
    **body("bert."),
    **parts.dense("cls.predictions.transform.dense", parts.TRANSFORM),
    **tensors.norm("cls.predictions.transform.LayerNorm", parts.TRANSFORM_NORM),
    "cls.predictions.bias": Tensor((parts.LOGITS_BIAS,)),
    **parts.output("cls.predictions.decoder"),
    **parts.skipped("cls.seq_relationship"),
    **parts.dense("bert.pooler.dense", parts.POOLER),
    **parts.dense("classifier", parts.CLASSIFIER),
}

FAMILY = Family(
    model_type="bert",
    architecture="BertForMaskedLM",
    classifier_architecture="BertForSequenceClassification",
    experiment=OpenBert,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="bert.",
)

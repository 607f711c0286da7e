"""DistilBERT: its experiment, its config.json and its tensors."""

from rebec import layers
from rebec.experiments.decoders import FineTuning
from rebec.experiments.encoders import EncoderExperiment
from rebec.experiments.open_models import encoder_parts as parts
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.experiments.registry import register


@register
class DistilBert(EncoderExperiment):
    """DistilBERT with 67M parameters: a BERT of six layers, without token types."""

    _family_name = "distilbert"

    NUM_LAYERS = 6
    NUM_TOKEN_TYPES = 0
    POOLER_ACTIVATION_CLS = layers.ReLU


class OpenDistilBert(FineTuning, DistilBert):
    """Continues the masked pretraining of a pretrained DistilBERT."""


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the DistilBERT of a config.json.

    `sinusoidal_pos_embds` needs no knob: it only chooses the first values of a table that the checkpoint holds.
    """
    return {
        "VOCAB_SIZE": config.count("vocab_size", 30522),
        "TRAINABLE_PE_MAX_SEQ_LEN": config.count("max_position_embeddings", 512),
        # Transformers also takes BERT's names for three of the sizes, and those win.
        "MODEL_DIMS": config.count("hidden_size", config.count("dim", 768)),
        "NUM_LAYERS": config.count("num_hidden_layers", config.count("n_layers", 6)),
        "NUM_HEADS": config.count("num_attention_heads", config.count("n_heads", 12)),
        "HIDDEN_DIMS": config.count("hidden_dim", 3072),
        "ACTIVATION_CLS": config.activation("activation", "gelu"),
        "SEPARATE_EMBEDDING": not config.flag("tie_word_embeddings", True),
    }


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a DistilBERT with these knobs."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "max_position_embeddings": knobs["TRAINABLE_PE_MAX_SEQ_LEN"],
        "dim": knobs["MODEL_DIMS"],
        "n_layers": knobs["NUM_LAYERS"],
        "n_heads": knobs["NUM_HEADS"],
        "hidden_dim": knobs["HIDDEN_DIMS"],
        "activation": activation_name(knobs["ACTIVATION_CLS"]),
        "tie_word_embeddings": not knobs["SEPARATE_EMBEDDING"],
    }


_LAYER = "distilbert.transformer.layer.{}"
TENSORS = {
    "distilbert.embeddings.word_embeddings.weight": Tensor((tensors.EMBEDDING,)),
    "distilbert.embeddings.position_embeddings.weight": Tensor((tensors.POSITIONS,)),
    **tensors.norm("distilbert.embeddings.LayerNorm", parts.EMBEDDING_NORM),
    **tensors.attention(f"{_LAYER}.attention.q_lin", "query", is_transposed=True),
    **tensors.attention(f"{_LAYER}.attention.k_lin", "key", is_transposed=True),
    **tensors.attention(f"{_LAYER}.attention.v_lin", "value", is_transposed=True),
    **tensors.attention(f"{_LAYER}.attention.out_lin", "post"),
    **tensors.norm(f"{_LAYER}.sa_layer_norm", f"{LAYER}/layer_norm"),
    **tensors.feed_forward(f"{_LAYER}.ffn.lin1", "ffn_layer1", is_transposed=True),
    **tensors.feed_forward(f"{_LAYER}.ffn.lin2", "ffn_layer2", is_transposed=True),
    **tensors.norm(f"{_LAYER}.output_layer_norm", f"{LAYER}/ff_layer/layer_norm"),
    **parts.dense("vocab_transform", parts.TRANSFORM),
    **tensors.norm("vocab_layer_norm", parts.TRANSFORM_NORM),
    **parts.output("vocab_projector"),
    **parts.dense("pre_classifier", parts.POOLER),
    **parts.dense("classifier", parts.CLASSIFIER),
}

FAMILY = Family(
    model_type="distilbert",
    architecture="DistilBertForMaskedLM",
    classifier_architecture="DistilBertForSequenceClassification",
    experiment=OpenDistilBert,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="distilbert.",
)

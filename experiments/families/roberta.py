"""RoBERTa, which is BERT with other positions and other heads."""

from rebec import layers
from rebec.experiments.decoders import FineTuning
from rebec.experiments.encoders import EncoderExperiment
from rebec.experiments.families import bert
from rebec.experiments.open_models import encoder_parts as parts
from rebec.experiments.open_models import tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.tensors import Tensor
from rebec.experiments.registry import register


@register
class Roberta(EncoderExperiment):
    """RoBERTa with 125M parameters: a BERT with one token type, whose positions skip the padding token."""

    _family_name = "roberta"

    VOCAB_SIZE = 50265
    NORM_EPSILON = 1e-5
    NUM_TOKEN_TYPES = 1
    PAD_TOKEN_ID = 1
    HEAD_ACTIVATION_CLS = layers.activations.ExactGELU


class OpenRoberta(FineTuning, Roberta):
    """Continues the masked pretraining of a pretrained RoBERTa."""


def read_config(config: ConfigJson, default_vocab_size: int = 50265) -> Knobs:
    """Returns the knobs that build the RoBERTa of a config.json, which also counts the rows that no position has."""
    knobs = bert.read_config(config, default_vocab_size)
    rows = knobs["TRAINABLE_PE_MAX_SEQ_LEN"]
    pad_id = config.get("pad_token_id", 1)
    if type(pad_id) is not int or not 0 <= pad_id < rows - 1:
        config.refuse("pad_token_id", f"Positions count on from it, so it must be from 0 to {rows - 2}.")
    return knobs | {"PAD_TOKEN_ID": pad_id, "TRAINABLE_PE_MAX_SEQ_LEN": rows - pad_id - 1}


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the entries of config.json for a RoBERTa with these knobs."""
    pad_id = knobs["PAD_TOKEN_ID"] or 0
    rows = pad_id + 1 + (knobs["TRAINABLE_PE_MAX_SEQ_LEN"] or knobs["CONTEXT_LEN"])
    return bert.write_config(knobs) | {"pad_token_id": pad_id, "max_position_embeddings": rows}


TENSORS = {
    **bert.body("roberta."),
    **parts.dense("lm_head.dense", parts.TRANSFORM),
    **tensors.norm("lm_head.layer_norm", parts.TRANSFORM_NORM),
    "lm_head.bias": Tensor((parts.LOGITS_BIAS,)),
    **parts.output("lm_head.decoder"),
    **parts.skipped("roberta.pooler.dense"),
    **parts.dense("classifier.dense", parts.POOLER),
    **parts.dense("classifier.out_proj", parts.CLASSIFIER),
}

FAMILY = Family(
    model_type="roberta",
    architecture="RobertaForMaskedLM",
    classifier_architecture="RobertaForSequenceClassification",
    experiment=OpenRoberta,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="roberta.",
)

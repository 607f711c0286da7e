"""XLM-RoBERTa, which is RoBERTa with a vocabulary for a hundred languages."""

import dataclasses
import functools

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families import roberta
from rebec.experiments.registry import register


@register
class XlmRoberta(roberta.Roberta):
    """XLM-RoBERTa with 278M parameters, most of them in its embedding."""

    _family_name = "xlm-roberta"

    VOCAB_SIZE = 250_002


class OpenXlmRoberta(FineTuning, XlmRoberta):
    """Continues the masked pretraining of a pretrained XLM-RoBERTa."""


FAMILY = dataclasses.replace(
    roberta.FAMILY,
    model_type="xlm-roberta",
    architecture="XLMRobertaForMaskedLM",
    classifier_architecture="XLMRobertaForSequenceClassification",
    experiment=OpenXlmRoberta,
    read_config=functools.partial(roberta.read_config, default_vocab_size=30522),
)

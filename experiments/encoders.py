"""The base class of the encoders in `families/`, which share their layers and differ only in their knobs."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

from rebec import layers
from rebec.core import hub
from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.data import tokenizers
from rebec.data.row_formats.framed_text import FramedTextFormat, how_to_classify
from rebec.experiments.bert import mask_id_of
from rebec.experiments.decoders import DecoderExperiment
from rebec.experiments.inputs import tokenizer_name
from rebec.experiments.knobs import is_set_by_user
from rebec.layers import Config
from rebec.layers.encoders import (
    DenseHead,
    LayerNormAfterFirstLayer,
    Pooling,
    PositionsAfterPadding,
    TransformerEncoder,
)
from rebec.layers.residuals import NormPolicy
from rebec.layers.stacks import innermost_stack
from rebec.trainer import BaseInput, SingleTask, TextInput


class EncoderExperiment(DecoderExperiment):
    """An encoder that learns to fill masks. It has a decoder's layers, which here attend in both directions.

    The knobs have the values of BERT-base.
    """

    _family_name: ClassVar[str | None] = None  # The `model_type` under which the model is exported.

    MODEL_CLASS = layers.BertModel
    NUM_LAYERS = 12
    VOCAB_SIZE = 30522
    MODEL_DIMS = 768
    HIDDEN_DIMS = 3072
    NORM_CLS = layers.LayerNorm
    NORM_POLICY: NormPolicy = "post_skip"
    NORM_EPSILON = 1e-12
    ACTIVATION_CLS: type[layers.BaseLayer] = layers.activations.ExactGELU
    USE_BIAS: bool = True
    USE_FFN_BIAS = True
    TRAINABLE_POSITION_EMB = True
    TRAINABLE_PE_MAX_SEQ_LEN = 512
    # The dropout rate on the embeddings, in attention, and on the outputs of attention and feed-forward blocks.
    DROPOUT_PROB: Fraction = 0.0
    USE_NORM_BIAS: bool = True  # Whether the norms have biases.
    NUM_TOKEN_TYPES: Natural = 2  # The number of token types, which tell the texts of a pair apart. 0 leaves them out.
    # The id of the padding token, if learned positions skip it and count on from it, as RoBERTa's do.
    PAD_TOKEN_ID: Natural | None = None
    # The activation of the dense layer before the logits of tokens. None takes ACTIVATION_CLS.
    HEAD_ACTIVATION_CLS: type[layers.BaseLayer] | None = None
    USE_HEAD_BIAS: bool = True  # Whether that dense layer has a bias.
    USE_LOGITS_BIAS: bool = True  # Whether the logits of tokens have a bias.
    POOLING: Pooling = "cls"  # What a classifier on this encoder reads: the first token ("cls"), or the "mean" of all.
    # The activation of a classifier's own dense layer. With None, it shares the one before the logits of tokens.
    POOLER_ACTIVATION_CLS: type[layers.BaseLayer] | None = layers.Tanh

    MASK_TOKEN_ID: Natural = 0  # The id that replaces a masked token. Unless you set it, the tokenizer's is used.
    LABELS: Sequence[str | int | bool] | None = None  # Setting this is refused, with the command that classifies.
    # Records with this field are refused, since their labels would not be learned. None trains on their texts alone.
    LABEL_FIELD: str | None = "label"
    LEARNING_RATE = 1e-4
    WEIGHT_DECAY = 0.01

    def _unrolled_task(self) -> tuple[Config[SingleTask], Config[Any]]:
        self._refuse_classes()
        task, stack = super()._unrolled_task()
        task.model.set(mask_token_id=mask_id_of(self), special_ids=self._special_ids())

        lm = task.model.lm_tpl
        lm.set(num_token_types=self.NUM_TOKEN_TYPES, embedding_ln_tpl=self._norm(), family_name=self._family_name)
        if self.TRAINABLE_POSITION_EMB and self.PAD_TOKEN_ID is not None:
            lm.position_emb_tpl.set(cls=PositionsAfterPadding, pad_id=self.PAD_TOKEN_ID)
        if self.NORM_POLICY == "post_skip":  # The last layer already ends in a norm.
            lm.final_ln_tpl = None
        if self.NORM_POLICY == "pre" and self.NORM_CLS is layers.LayerNorm:
            stack.transformer_layer_params_tpl.ln_tpl.cls = LayerNormAfterFirstLayer
        self._add_heads(lm)
        set_dropout(lm, self.DROPOUT_PROB)
        return task, stack

    def _lm(self, model: Config[Any], **attention: Any) -> tuple[Config[Any], Config[Any]]:
        model.lm_tpl = Config(TransformerEncoder)
        return super()._lm(model, **attention)

    def _set_context_length(self, model: Config[Any]) -> None:
        model.lm_tpl.context_length = self.CONTEXT_LEN or 0

    def _add_heads(self, lm: Config[Any]) -> None:
        activation = Config(self.HEAD_ACTIVATION_CLS or self.ACTIVATION_CLS)
        lm.transform_tpl.set(has_bias=self.USE_HEAD_BIAS, activation_tpl=activation, ln_tpl=self._norm())
        lm.softmax_tpl.feed_forward_tpl.has_bias = self.USE_LOGITS_BIAS
        lm.pooling = self.POOLING
        if self.POOLER_ACTIVATION_CLS is not None:
            lm.pooler_tpl = Config(DenseHead, activation_tpl=Config(self.POOLER_ACTIVATION_CLS))

    def _norm(self) -> Config[Any]:
        norm = super()._norm()
        return norm.set(use_bias=self.USE_NORM_BIAS) if issubclass(norm.cls, layers.LayerNorm) else norm

    def _special_ids(self) -> list[int]:
        name = os.fspath(tokenizer_name(self._added))
        if name.startswith(hub.PREFIX) and not tokenizers.is_in(tokenizers.unamended(name)):
            return []  # A model that was saved without a tokenizer can still train on arrays of ids.
        return sorted(tokenizers.load(name).special_ids)

    def _refuse_classes(self) -> None:
        for knob in ("LABELS", "LABEL_FIELD"):
            if getattr(self, knob) is not None and is_set_by_user(self, knob):
                raise ConfigError(
                    f"{knob} is for a classifier, and {type(self).__name__} learns to fill masks. "
                    f"{how_to_classify(self._encoder_name())}"
                )

    def _encoder_name(self) -> str | None:
        """Returns INIT_FROM as the user would type it."""
        source = self._added("INIT_FROM")
        return source and hub.without_revision(os.fspath(source))

    def _inputs(self, train_data: Any) -> list[Config[BaseInput]]:
        inputs = super()._inputs(train_data)
        for config in inputs:
            if issubclass(config.cls, TextInput) and config.row_format is None:
                config.row_format = Config(FramedTextFormat, label_field=self.LABEL_FIELD, encoder=self._encoder_name())
        return inputs


def set_dropout(lm: Config[TransformerEncoder], rate: float) -> None:
    """Puts dropout where BERT has it, which is not within the feed-forward blocks."""
    lm.dropout_prob = rate
    stack = innermost_stack(lm.stacked_transformer_tpl)
    stack.set(dropout_prob=0.0, atten_dropout_prob=rate, residual_dropout_prob=rate)

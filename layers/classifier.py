"""A classifier of whole texts on top of a transformer.

B: batch, T: length, K: places for texts in a row, D: model width, C: classes or numbers to predict.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.layers import class_metrics, context
from rebec.layers.class_metrics import MULTI_LABEL, SINGLE_LABEL, ProblemType, SetMetrics
from rebec.layers.initializers import WeightInit
from rebec.layers.models import GATHERED, BaseModel, Metrics, token_types
from rebec.layers.nested_map import NestedMap
from rebec.layers.softmax import FullSoftmax
from rebec.layers.transformer_lm import TransformerLm


class BertClassifierModel(BaseModel):
    """Predicts each text's entry of `labels` from the pooled outputs of `lm`, which has BertModel's weights.

    With one text in each row, `weights` is [B]. In a packed batch it is [B, K], and the text in place k has the segment
    id k + 1. `labels` has the same shape for one class, and otherwise a further axis of size C.
    """

    new_weights: ClassVar[Sequence[str]] = ("^classifier/", "^lm/pooler/", "^lm/transform/")
    unused_weights: ClassVar[Sequence[str]] = ("^lm/softmax/", "^lm/transform/")
    scored_unit: ClassVar[str] = "example"

    lm_tpl: Config[Any] = template_field(TransformerLm)
    class_names: Sequence[str] = ()  # The name of each class in order of id, or of each number to predict.
    problem_type: ProblemType = SINGLE_LABEL

    def setup(self) -> None:
        self.create_child("lm", self.lm_tpl, skip_compute_loss=True)
        sizes = {"input_dims": self.lm_tpl.model_dims, "num_classes": len(self.class_names)}
        # The head starts at zero, so that early gradients do not wreck the pretrained weights to suit a random head.
        self.create_child("classifier", Config(FullSoftmax, params_init=WeightInit.Constant(0.0)), **sizes)

    def compute_predictions(self, input_batch: NestedMap) -> NestedMap:
        weights = input_batch.weights
        expected = weights.shape if self.problem_type == SINGLE_LABEL else (*weights.shape, len(self.class_names))
        if input_batch.labels.shape != expected:
            raise ConfigError(
                f"The model's problem_type is {self.problem_type}, which needs labels of shape {expected}, and the "
                f"input gives {input_batch.labels.shape}. Set PROBLEM_TYPE and LABELS, which reach both."
            )
        if weights.ndim == 2:
            segments = {"segment_ids": input_batch.segment_ids, "segment_pos": input_batch.segment_pos}
            is_member_BKT = input_batch.segment_ids[:, None] == 1 + jnp.arange(weights.shape[1])[:, None]
        else:
            segments = {}
            is_member_BKT = input_batch.paddings[:, None] == 0
        with context.enter() as notes:
            x_BTD = self.lm(input_batch.ids, input_batch.paddings, **segments, **token_types(input_batch))
        context.hand_up(notes._replace(aux_losses=[]))
        aux_loss = sum(notes.aux_losses, jnp.float32(0))
        if self.is_initializing() and not self.reads_frames:
            # The output layer is unused, but the stored classifiers of Rebec's own BERT have its weights.
            self.lm.softmax.get_logits(x_BTD)
        pooled = self.lm.pool(x_BTD, is_member_BKT).reshape(*weights.shape, -1)
        if self.problem_type == SINGLE_LABEL:
            predictions = self.classifier(pooled, weights[..., None], input_batch.labels[..., None])
            return NestedMap(predictions, aux_loss=aux_loss)
        return NestedMap(logits=jnp.float32(self.classifier.get_logits(pooled)), aux_loss=aux_loss)

    def compute_loss(self, predictions: NestedMap, input_batch: NestedMap) -> tuple[Metrics, dict[str, Any]]:
        logits, labels, weights = predictions.logits, input_batch.labels, input_batch.weights
        count = jnp.sum(weights, dtype=jnp.float32)

        def mean(values: Array) -> tuple[Array, Array]:
            return jnp.sum(values * weights) / jnp.maximum(count, 1), count

        def by_example(*columns: Array) -> Array:
            return jnp.hstack([jnp.float32(column).reshape(weights.size, -1) for column in (weights, *columns)])

        if self.problem_type == SINGLE_LABEL:
            predicted = predictions.per_example_argmax
            loss = predictions.avg_xent, count
            metrics = NestedMap(avg_xent=loss, accuracy=mean(predicted == labels))
            gathered = by_example(predicted, labels)
        elif self.problem_type == MULTI_LABEL:
            predicted = logits > 0
            loss = mean(optax.sigmoid_binary_cross_entropy(logits, labels).mean(axis=-1))
            metrics = NestedMap(avg_xent=loss, accuracy=mean((predicted == labels).all(axis=-1)))
            flags = jnp.stack([predicted * labels, predicted, labels]) * weights[..., None]
            gathered = flags.reshape(1, 3, weights.size, -1).sum(axis=2)
        else:
            predicted = logits
            loss = mean(jnp.square(logits - labels).mean(axis=-1))
            metrics = NestedMap(mse=loss)
            gathered = by_example(predicted, labels)
        metrics.total_loss = loss[0] + predictions.aux_loss, count
        if context.current().is_scoring:
            metrics[GATHERED] = gathered, count
        return metrics, NestedMap(logits=logits, predicted_labels=predicted)

    @nn.nowrap
    def metrics_of_set(self, gathered: np.ndarray) -> SetMetrics:
        if self.problem_type == MULTI_LABEL:
            right, chosen, support = gathered.sum(axis=0)
            return class_metrics.of_several_labels(right, chosen, support, self.class_names)
        predicted, labels = np.hsplit(gathered[gathered[:, 0] > 0, 1:], 2)
        if self.problem_type != SINGLE_LABEL:
            return class_metrics.of_numbers(predicted, labels)
        is_class = (labels >= 0) & (labels < len(self.class_names))  # Any other label is refused for its infinite loss.
        return class_metrics.of_one_label(
            predicted[is_class].astype(int), labels[is_class].astype(int), self.class_names
        )

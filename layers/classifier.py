"""A classifier of whole texts on top of a transformer. B: batch, T: length, D: model width."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp

from rebec.core.config import Config, template_field
from rebec.layers import context
from rebec.layers.initializers import WeightInit
from rebec.layers.models import BaseModel, Metrics, token_types
from rebec.layers.nested_map import NestedMap
from rebec.layers.softmax import FullSoftmax
from rebec.layers.transformer_lm import TransformerLm


class BertClassifierModel(BaseModel):
    """Predicts each row's entry of `labels` from the pooled outputs of `lm`, which has BertModel's weights."""

    new_weights: ClassVar[Sequence[str]] = ("^classifier/", "^lm/pooler/", "^lm/transform/")
    unused_weights: ClassVar[Sequence[str]] = ("^lm/softmax/", "^lm/transform/")
    scored_unit: ClassVar[str] = "example"

    lm_tpl: Config[Any] = template_field(TransformerLm)
    class_names: Sequence[str] = ()  # The name of each class, in order of id.
    problem_type: Literal["single_label_classification"] = "single_label_classification"  # As Transformers names it.

    def setup(self) -> None:
        self.create_child("lm", self.lm_tpl, skip_compute_loss=True)
        sizes = {"input_dims": self.lm_tpl.model_dims, "num_classes": len(self.class_names)}
        # The head starts at zero, so that early gradients do not wreck the pretrained weights to suit a random head.
        self.create_child("classifier", Config(FullSoftmax, params_init=WeightInit.Constant(0.0)), **sizes)

    def compute_predictions(self, input_batch: NestedMap) -> NestedMap:
        with context.enter() as notes:
            x_BTD = self.lm(input_batch.ids, input_batch.paddings, **token_types(input_batch))
        context.hand_up(notes._replace(aux_losses=[]))
        if self.is_initializing() and not self.reads_frames:
            # The output layer is unused, but the stored classifiers of Rebec's own BERT have its weights.
            self.lm.softmax.get_logits(x_BTD)
        pooled_BD = self.lm.pool(x_BTD, input_batch.paddings)
        predictions = self.classifier(pooled_BD, input_batch.weights[:, None], input_batch.labels[:, None])
        return NestedMap(predictions, aux_loss=sum(notes.aux_losses, jnp.float32(0)))

    def compute_loss(self, predictions: NestedMap, input_batch: NestedMap) -> tuple[Metrics, dict[str, Any]]:
        count = predictions.total_weight
        num_correct = jnp.sum((predictions.per_example_argmax == input_batch.labels) * input_batch.weights)
        metrics = NestedMap(
            total_loss=(predictions.avg_xent + predictions.aux_loss, count),
            avg_xent=(predictions.avg_xent, count),
            accuracy=(num_correct / jnp.maximum(count, 1), count),
        )
        return metrics, NestedMap(logits=predictions.logits, predicted_labels=predictions.per_example_argmax)

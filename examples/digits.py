"""Your own model and input: an MLP over the pixels of scikit-learn's handwritten digits.

pip install scikit-learn
rebec --exp=examples/digits.py:Digits
rebec eval --exp=examples/digits.py:Digits
"""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import rebec
from rebec import Config, NestedMap, layers
from rebec.experiments import set_default_adam
from rebec.trainer import SingleTask

PIXELS, CLASSES = 64, 10


class DigitsInput(rebec.BaseInput):
    """Every fifth image is held out. Training samples batches forever, and evaluation goes through its images once."""

    def __post_init__(self) -> None:
        digits = load_digits()
        is_held_out = np.arange(len(digits.target)) % 5 == 0
        is_used = ~is_held_out if self.is_training else is_held_out
        self.images = NestedMap(pixels=np.float32(digits.data[is_used] / 16), labels=digits.target[is_used])
        self.reset()

    def reset(self) -> None:
        self.batches_read = 0

    def get_next(self) -> NestedMap:
        count = len(self.images.labels)
        if self.is_training:
            chosen = np.random.default_rng(self.batches_read).choice(count, self.batch_size, replace=False)
        else:
            start = self.batches_read * self.batch_size
            if start >= count:
                raise StopIteration
            chosen = np.arange(start, min(start + self.batch_size, count))
        self.batches_read += 1
        return self.images.Transform(lambda entry: entry[chosen])


class DigitsModel(rebec.BaseModel):
    mlp_tpl: Config = layers.template_field(layers.MLPBlock)
    softmax_tpl: Config = layers.template_field(layers.FullSoftmax)

    def setup(self) -> None:
        self.create_child("mlp", self.mlp_tpl)
        self.create_child("softmax", self.softmax_tpl, input_dims=self.mlp_tpl.ff_tpl.output_dims, num_classes=CLASSES)

    def compute_predictions(self, input_batch: NestedMap) -> NestedMap:
        labels = input_batch.labels[:, None]
        return self.softmax(self.mlp(input_batch.pixels), jnp.ones(labels.shape), class_ids=labels)

    def compute_loss(self, predictions: NestedMap, input_batch: NestedMap) -> tuple[dict, dict]:
        count = predictions.total_weight
        accuracy = jnp.mean(predictions.per_example_argmax == input_batch.labels)
        # Each metric is a mean and its weight. The second dict would hold outputs for each example.
        return {"total_loss": (predictions.avg_xent, count), "accuracy": (accuracy, count)}, {}


class Digits(rebec.BaseExperiment):
    WIDTH = 128
    BATCH_SIZE = 72
    LEARNING_RATE = 3e-3
    WARMUP_STEPS = 20
    NUM_TRAIN_STEPS = 600

    def task(self) -> Config:
        model = Config(DigitsModel)
        model.mlp_tpl.set(num_layers=2, hidden_dims=self.WIDTH)
        model.mlp_tpl.ff_tpl.set(input_dims=PIXELS, output_dims=self.WIDTH)
        task = Config(SingleTask, name="digits", model=model)
        set_default_adam(task, self.LEARNING_RATE, weight_decay=0.01, decay_end=600)
        return task

    def datasets(self) -> list[Config]:
        return [
            Config(DigitsInput, batch_size=self.BATCH_SIZE, is_training=True),
            Config(DigitsInput, name="held_out", batch_size=self.BATCH_SIZE, eval_loop_num_batches=None),
        ]

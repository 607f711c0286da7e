"""Plain Flax modules with `nn.with_partitioning`: two embeddings, two norms and cross attention, on two meshes.

    python examples/cross_attention.py

It is also an experiment like any other:

    rebec show --exp=examples/cross_attention.py:CrossAttention --mesh=2,4
    rebec check --exp=examples/cross_attention.py:CrossAttention --mesh=2,4
"""

import subprocess
import sys
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import linen as nn

import rebec
from rebec import Config, NestedMap
from rebec.experiments import set_default_adam
from rebec.trainer import SingleTask

LETTERS, WIDTH, HEADS, ROWS, LENGTH = 26, 32, 8, 8, 2


def split(init: Callable, *axes: str | None) -> Callable:
    """Give one entry for each dimension. Flax pads a short annotation in silence; Rebec refuses it."""
    return nn.with_partitioning(init, axes)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(LETTERS, WIDTH, embedding_init=split(nn.initializers.normal(1.0), None, "model"))(ids)
        ones, zeros = split(nn.initializers.ones, "model"), split(nn.initializers.zeros, "model")
        return nn.LayerNorm(scale_init=ones, bias_init=zeros)(x)


class Matcher(rebec.BaseModel):
    def setup(self) -> None:
        self.queries, self.memory = Encoder(), Encoder()
        kernel, zeros = nn.initializers.lecun_normal(), nn.initializers.zeros
        self.attention = nn.MultiHeadDotProductAttention(
            HEADS,
            kernel_init=split(kernel, None, "model", None),  # [width, heads, head]
            bias_init=split(zeros, "model", None),
            out_kernel_init=split(kernel, "model", None, None),  # [heads, head, width]: the heads come first here.
            out_bias_init=split(zeros, None),
        )

    def compute_predictions(self, input_batch: NestedMap) -> jax.Array:
        return self.attention(self.queries(input_batch.ids), self.memory(input_batch.memory))[..., :LETTERS]

    def compute_loss(self, predictions: jax.Array, input_batch: NestedMap) -> tuple[dict, dict]:
        losses = optax.softmax_cross_entropy_with_integer_labels(predictions, input_batch.memory)
        return {"total_loss": (losses.mean(), losses.size)}, {}


class Letters(rebec.BaseInput):
    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.random = np.random.default_rng(0)

    def get_next(self) -> NestedMap:
        ids, memory = self.random.integers(LETTERS, size=(2, self.batch_size, LENGTH))
        return NestedMap(ids=ids, memory=memory)


class CrossAttention(rebec.BaseExperiment):
    WARMUP_STEPS = 0
    NUM_TRAIN_STEPS = 100

    def task(self) -> Config:
        task = Config(SingleTask, name="matcher", model=Config(Matcher, mesh_axis_names=["data", "model"]))
        set_default_adam(task, learning_rate=1e-2, weight_decay=0)
        return task

    def datasets(self) -> list[Config]:
        return [Config(Letters, batch_size=ROWS, is_training=True)]


def output_of(command: str, mesh: str) -> str:
    line = [sys.executable, "-m", "rebec", command, f"--exp={__file__}:CrossAttention", f"--mesh={mesh}"]
    return subprocess.run([*line, "--cpu_devices=8"], check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    for mesh in ("1,1", "2,4"):
        print(f"On a mesh of {mesh}:\n{output_of('show', mesh).split(chr(10) * 2)[-2]}\n")
    print(output_of("check", "2,4"))
    print(
        "The initial weights are equal to the bit. The gap comes later: on 2,4 a norm's mean and the sum over heads\n"
        "are added up in four parts, and float32 addition in another order rounds differently."
    )

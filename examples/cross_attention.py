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


def sharded(init: Callable, *axes: str | None) -> Callable:
    """Names a mesh axis, or None, for each dimension of a weight. Rebec refuses an annotation that is too short."""
    return nn.with_partitioning(init, axes)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(LETTERS, WIDTH, embedding_init=sharded(nn.initializers.normal(1.0), None, "model"))(ids)
        ones = sharded(nn.initializers.ones, "model")
        zeros = sharded(nn.initializers.zeros, "model")
        return nn.LayerNorm(scale_init=ones, bias_init=zeros)(x)


class Matcher(rebec.BaseModel):
    def setup(self) -> None:
        self.queries = Encoder()
        self.memory = Encoder()
        kernel, zeros = nn.initializers.lecun_normal(), nn.initializers.zeros
        self.attention = nn.MultiHeadDotProductAttention(
            HEADS,
            kernel_init=sharded(kernel, None, "model", None),  # [width, heads, head]
            bias_init=sharded(zeros, "model", None),
            out_kernel_init=sharded(kernel, "model", None, None),  # [heads, head, width]: the heads come first here.
            out_bias_init=sharded(zeros, None),
        )

    def compute_predictions(self, input_batch: NestedMap) -> jax.Array:
        queries = self.queries(input_batch.ids)
        memory = self.memory(input_batch.memory)
        return self.attention(queries, memory)[..., :LETTERS]  # The first LETTERS features serve as logits.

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
        weight_table = output_of("show", mesh).split("\n\n")[-2]
        print(f"On a mesh of {mesh}:\n{weight_table}\n")
    print(output_of("check", "2,4"))
    print(
        "The initial weights are equal to the bit. The gap comes later: on 2,4 a norm's mean and the sum over heads\n"
        "are added up in four parts, and float32 addition in another order rounds differently."
    )

"""A conv net for scikit-learn's handwritten digits, in Linen and in NNX. A tenth of the images is held out.

pip install scikit-learn
rebec --exp=examples/digits.py:Digits       # Or NnxDigits.
rebec eval --exp=examples/digits.py:Digits
rebec check --exp=examples/digits.py:Digits
"""

from flax import linen as nn
from flax import nnx
from sklearn.datasets import load_digits

import rebec


class Net(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, x, train):
        for features in (self.width, 2 * self.width):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.gelu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


class NnxNet(nnx.Module):
    def __init__(self, width=16, *, rngs):
        self.convs, self.norms = nnx.List(), nnx.List()
        for before, after in ((1, width), (width, 2 * width)):
            self.convs.append(nnx.Conv(before, after, (3, 3), use_bias=False, rngs=rngs))
            self.norms.append(nnx.BatchNorm(after, momentum=0.9, rngs=rngs))
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8 * 8 * 2 * width, 10, rngs=rngs)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.gelu(norm(conv(x)))
        return self.head(self.dropout(x.reshape(len(x), -1)))


def digits():
    data = load_digits()
    return {"inputs": data.images[..., None] / 16, "labels": data.target}


class Digits(rebec.experiments.FlaxExperiment):
    MODEL = rebec.Config(Net)
    TRAIN_DATA = rebec.Config(rebec.ArrayInput, arrays=rebec.Config(digits))
    NUM_EPOCHS = 10


class NnxDigits(Digits):
    MODEL = rebec.Config(NnxNet)

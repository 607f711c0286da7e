"""What all of the lab's experiments share, and the mix-ins that vary it."""

import optax

import rebec
from rebec.experiments import TinyLm


class LabLm(TinyLm):
    """The lab's language model. Its sizes follow from WIDTH."""

    WIDTH = 64  # The width of the residual stream.
    NUM_TRAIN_STEPS = 200
    OPTIMIZER = rebec.Config(optax.adamw, b2=0.95)

    @property
    def MODEL_DIMS(self):
        return self.WIDTH

    @property
    def HIDDEN_DIMS(self):
        return 4 * self.WIDTH


class Regularized:
    """A mix-in for small data sets. List it before the class that it changes."""

    DROPOUT_PROB = 0.1
    WEIGHT_DECAY = 0.1


class Debug:
    """A mix-in for a run that ends in seconds."""

    NUM_LAYERS = 1
    NUM_TRAIN_STEPS = 5

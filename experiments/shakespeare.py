"""A preset that shows what a few minutes on a laptop can do."""

import jax.numpy as jnp

from rebec.experiments.families.llama import Llama
from rebec.experiments.registry import register


@register
class ShakespeareLm(Llama):
    """A byte-level Llama of under 900,000 parameters, tuned for 2,000 steps of Muon on a megabyte of text."""

    NUM_LAYERS = 4
    VOCAB_SIZE = 264
    MODEL_DIMS = 128
    HIDDEN_DIMS = 352
    NUM_HEADS = 4
    NUM_KV_HEADS = None
    INIT_STDDEV = 0.05
    FPROP_DTYPE = jnp.float32
    BATCH_SIZE = 12
    MAX_SEQ_LEN = 64
    OPTIMIZER = "muon"
    LR_SCHEDULE = "linear"
    LEARNING_RATE = 5e-3
    WEIGHT_DECAY = 0.1
    WARMUP_STEPS = 50
    NUM_TRAIN_STEPS = 2000
    EVAL_INTERVAL_STEPS = 250

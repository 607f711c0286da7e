"""A language model for C4 on one or several TPU slices."""

import jax.numpy as jnp

from rebec.layers import AutodiffCheckpointType
from rebec.pax.params.c4 import C4SpmdAdam


class C4Spmd22BAdamMaxText(C4SpmdAdam):
    """A language model of 22B parameters for C4. A subclass gives it a mesh."""

    NUM_LAYERS = 48
    MODEL_DIMS = 6144
    HIDDEN_DIMS = 24576
    NUM_HEADS = 24
    DIMS_PER_HEAD = 256
    PERCORE_BATCH_SIZE = 16
    MAX_SEQ_LEN = 1024
    VOCAB_SIZE = 32768
    FPROP_DTYPE = jnp.bfloat16
    USE_REPEATED_LAYER = True
    SUMMARY_INTERVAL_STEPS = 10
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING


class C4Spmd22BAdam1xv4_128(C4Spmd22BAdamMaxText):
    """A language model of 22B parameters on one slice of 64 devices, for C4."""

    ICI_MESH_SHAPE = [1, 64, 1]
    PERCORE_BATCH_SIZE = 16
    CHECKPOINT_POLICY = AutodiffCheckpointType.SAVE_NOTHING


class C4Spmd22BAdam2xv4_128(C4Spmd22BAdam1xv4_128):
    """A language model of 22B parameters on two slices of 64 devices, for C4."""

    DCN_MESH_SHAPE = [2, 1, 1]

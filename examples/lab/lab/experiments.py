"""The lab's registered experiments."""

import rebec
from lab.base import Debug, LabLm, Regularized


@rebec.register(tags=["baseline"])
class Baseline(LabLm):
    """The model that every idea has to beat."""


@rebec.register(tags=["ablation"])
class WithDropout(Regularized, Baseline):
    """The baseline with dropout and more weight decay."""


@rebec.register
class Smoke(Debug, Baseline):
    """Five steps, to try a change."""


@rebec.register(tags=["scaling"])
class Ladder(Baseline):
    """Three sizes, for `rebec sweep`. Width and depth grow together."""

    SWEEP = [{"WIDTH": 32, "NUM_LAYERS": 1}, {"WIDTH": 64, "NUM_LAYERS": 2}, {"WIDTH": 128, "NUM_LAYERS": 3}]

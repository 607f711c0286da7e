"""Fiddle tags that say what a field means, written beside it: `remat: Annotated[bool, Layout]`.

A field without one shapes what the model computes. A tag on a template holds for all the fields within it.
"""

import fiddle as fdl


class Layout(fdl.Tag):
    """Says where and how the work is done, and not what its result is. A run may change it when it resumes."""


class Bookkeeping(fdl.Tag):
    """A length, an interval, or where something is kept. A run may change it when it resumes."""


class TrainingOnly(fdl.Tag):
    """Bears on training, on rounding or on the metrics, and not on what the model predicts from given weights."""


class EvaluationOnly(fdl.Tag):
    """A field of an input that only an evaluation reads."""


class Inert(fdl.Tag):
    """Pax's files set it, and each value is met by what Rebec always does."""

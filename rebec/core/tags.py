"""Fiddle tags that say what a field means, written beside it: `remat: Annotated[bool, Layout]`.

A field without a tag is assumed to affect the model's predictions. A tag on a template holds for all fields within it.
"""

import fiddle as fdl


class Layout(fdl.Tag):
    """The field says where and how the work is done, but not what the result is. It may change when a run resumes."""


class Bookkeeping(fdl.Tag):
    """The field is a run's length, an interval, or where something is stored. It may change when a run resumes."""


class TrainingOnly(fdl.Tag):
    """The field affects training, rounding or the metrics, but not what the model predicts from given weights."""


class EvaluationOnly(fdl.Tag):
    """The field belongs to an input, and only an evaluation reads it."""


class Inert(fdl.Tag):
    """The field has no effect. Pax's files set it, and what Rebec always does satisfies each of its values."""


class Shape(fdl.Tag):
    """The field sets the shapes or the number of weights. Loading weights checks those, so it checks a change too."""


class FilledIn(fdl.Tag):
    """Rebec fills the field in from the model's mesh or from the machine, so a diff of two configs leaves it out."""


class NamesFiles(fdl.Tag):
    """The field holds paths. If a flag or a saved config gives relative ones, a run keeps them as absolute paths."""

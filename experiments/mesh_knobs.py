"""Writes ICI_MESH_SHAPE and DCN_MESH_SHAPE into a task whose `task()` has not done so."""

import math

from rebec.core.config import Config
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_set_by_user, knob_rank, reads
from rebec.layers import any_model
from rebec.trainer import SingleTask


def write(experiment: BaseExperiment, task: Config[SingleTask], placeholder: list[int] | None) -> list[int] | None:
    """Writes the user's ICI_MESH_SHAPE and DCN_MESH_SHAPE into `task`, unless `task()` has the last word.

    `placeholder` is a temporary ICI shape that stands for a mesh that Rebec is yet to choose. It is returned as it is,
    or None once the user's shape is written.
    """
    owner = task.model if any_model.holds_mesh(task.model) else task.train
    task_rank = next(rank for rank, cls in enumerate(type(experiment).__mro__) if "task" in vars(cls))
    for knob in ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE"):
        field = knob.lower()
        old = getattr(owner, field)
        if not is_set_by_user(experiment, knob) or (knob in reads(experiment).by_class and old is not None):
            continue
        shape = experiment._added(knob)
        rank = knob_rank(experiment, knob)
        if knob == "ICI_MESH_SHAPE":
            is_open = old is None or list(old) == placeholder
            if shape is not None and rank <= knob_rank(experiment, "MESH_SHAPE") and (is_open or rank < task_rank):
                owner.ici_mesh_shape = shape
                placeholder = None
        # Pax's files inherit a DCN shape of ones, which may have another length than their mesh.
        elif shape is not None and (rank < task_rank or (old is None and math.prod(shape) != 1)):
            owner.dcn_mesh_shape = shape
            if owner.ici_mesh_shape is None and math.prod(shape) != 1:
                owner.ici_mesh_shape = [1] * len(shape)
    return placeholder

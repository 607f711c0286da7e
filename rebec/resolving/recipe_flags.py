"""The overrides that give an experiment one of the planner's recipes."""

import functools
from collections.abc import Callable
from typing import Any

from rebec.core.config import configs_with_paths
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import knob_names
from rebec.planning import recipes
from rebec.planning.recipes import Recipe
from rebec.planning.workload import Workload
from rebec.resolving import overrides as overriding
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import build_task, transform
from rebec.runs import settings
from rebec.trainer.job import Job

# For each field that holds a part of a recipe, the knob that usually sets it.
_KNOBS = {
    "checkpoint_policy": "CHECKPOINT_POLICY",
    "grad_accum_steps": "GRAD_ACCUM_STEPS",
    "num_pipeline_microbatches": "NUM_MICROBATCHES",
    "pipeline_microbatch_size": "MICROBATCH_SIZE",
}


class Levers:
    """`free` has the paths of each part of a recipe that the config holds, and that no override has set."""

    def __init__(self, experiment: BaseExperiment, overrides: Overrides, job: Job, work: Workload) -> None:
        self._experiment, self._overrides, self._work = experiment, overrides, work
        self._shortest = functools.cache(self._knob_or_paths)

        def holding(field: str, is_wanted: Callable[[Any], bool] = lambda _: True) -> list[str]:
            return [
                f"{path}.{field}"
                for path, x in configs_with_paths(job.task_config)
                if hasattr(x, field) and is_wanted(x)
            ]

        pipeline, is_a_loop = work.stack.pipeline, work.stack.is_a_loop  # Only an unrolled stack has a `remat` field.
        paths = {"policy": holding("checkpoint_policy", lambda config: hasattr(config, "remat") != is_a_loop)}
        paths["policy"][:0] = [] if is_a_loop else holding("remat")
        if not (work.has_experts or work.has_statistics):  # With those, other microbatches would give another run.
            by_size = pipeline and pipeline.microbatch_size
            paths["microbatches"] = holding("pipeline_microbatch_size" if by_size else "num_pipeline_microbatches")
            paths["accumulation"] = holding("grad_accum_steps")

        def is_set(path: str) -> bool:
            return path in overrides.settings or _KNOBS.get(_field(path)) in overrides.settings

        self.free = {part: found for part, found in paths.items() if found and not any(map(is_set, found))}

    def settings(self, recipe: Recipe, rows: int) -> dict[str, str]:
        """What to add to the overrides, for a batch of so many rows."""
        own = recipes.own(self._work._replace(rows=rows), recipe.accumulation)
        own = own._replace(accumulation=self._work.accumulation)
        values = {
            "remat": recipe.policy is not None,
            "checkpoint_policy": recipe.policy and recipe.policy.name,
            "grad_accum_steps": recipe.accumulation,
            "num_pipeline_microbatches": recipe.microbatches,
            "pipeline_microbatch_size": rows // (recipe.accumulation * recipe.microbatches),
        }
        added: dict[str, str] = {}
        for part, paths in self.free.items():
            if getattr(recipe, part) != getattr(own, part):
                edits = ((path, str(values[_field(path)])) for path in paths if values[_field(path)] is not None)
                added |= self._shortest(tuple(edits))
        return added

    def _knob_or_paths(self, edits: tuple[tuple[str, str], ...]) -> dict[str, str]:
        """A knob, if it has the same effect: a user's `task()` may never read it, or may write over it."""
        path, value = edits[-1]
        knob = _KNOBS.get(_field(path))
        if knob in knob_names(self._experiment) and self._config({knob: value}) == self._config(dict(edits)):
            return {knob: value}
        return dict(edits)

    def _config(self, added: dict[str, str]) -> dict[str, Any]:
        overrides = Overrides(added).over(self._overrides)
        _, task, _ = build_task(self._experiment, overrides)
        task = transform(task, overrides)
        overriding.edit_paths(task, overrides)
        return settings.flatten(task)


def _field(path: str) -> str:
    return path.rpartition(".")[2]

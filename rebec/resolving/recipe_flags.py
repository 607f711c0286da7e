"""Turns a recipe of the planner (checkpoint policy, gradient accumulation and microbatches) into flags."""

import functools
from collections.abc import Iterable

from rebec.core.config_trees import configs_with_paths
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import knob_names
from rebec.planning import recipes
from rebec.planning.recipes import Recipe
from rebec.planning.workload import Workload
from rebec.resolving.overrides import Overrides
from rebec.resolving.paths import edit_task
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


class RecipeFlags:
    """Finds the flags that would give a job another checkpoint policy, gradient accumulation or microbatching.

    Those three choices make up a recipe. The attribute `free` holds the ones that the planner may change, since the
    config has fields for them and no override sets those. It maps each to the paths of its fields.
    """

    def __init__(self, experiment: BaseExperiment, overrides: Overrides, job: Job, work: Workload) -> None:
        self._experiment = experiment
        self._overrides = overrides
        self._work = work
        self._shortest = functools.cache(self._knob_or_paths)

        def is_set(path: str) -> bool:
            return path in overrides.settings or _KNOBS.get(_field(path)) in overrides.settings

        paths_by_part = _recipe_paths(job, work)
        self.free = {part: paths for part, paths in paths_by_part.items() if paths and not any(map(is_set, paths))}

    def settings(self, recipe: Recipe, rows: int) -> dict[str, str]:
        """Returns the --fdl settings that give the job this policy, accumulation and microbatching.

        `rows` is the batch size. Only values that must change are included.
        """
        current = recipes.own(self._work._replace(rows=rows), recipe.accumulation)
        current = current._replace(accumulation=self._work.accumulation)
        values = {
            "remat": recipe.policy is not None,
            "checkpoint_policy": recipe.policy and recipe.policy.name,
            "grad_accum_steps": recipe.accumulation,
            "num_pipeline_microbatches": recipe.microbatches,
            "pipeline_microbatch_size": rows // (recipe.accumulation * recipe.microbatches),
        }
        added: dict[str, str] = {}
        for part, paths in self.free.items():
            if getattr(recipe, part) != getattr(current, part):
                edits = ((path, str(values[_field(path)])) for path in paths if values[_field(path)] is not None)
                added |= self._shortest(tuple(edits))
        return added

    def _knob_or_paths(self, edits: tuple[tuple[str, str], ...]) -> dict[str, str]:
        """Returns one knob's setting if it gives the same config as the (path, value) `edits`, or else the edits.

        The configs are compared because a `task()` may ignore or overwrite the knob.
        """
        path, value = edits[-1]
        knob = _KNOBS.get(_field(path))
        if knob in knob_names(self._experiment) and self._config({knob: value}) == self._config(dict(edits)):
            return {knob: value}
        return dict(edits)

    def _config(self, added: dict[str, str]) -> dict[str, object]:
        overrides = Overrides(added).over(self._overrides)
        experiment, task, _ = build_task(self._experiment, overrides)
        task = transform(experiment, task, overrides)
        edit_task(task, overrides.settings)
        return settings.flatten(task)


def _recipe_paths(job: Job, work: Workload) -> dict[str, list[str]]:
    """Maps "policy", "microbatches" and "accumulation", where they may change, to the paths of their fields."""
    configs = dict(configs_with_paths(job.task_config))

    def paths_of(field: str, owners: Iterable[str] = configs) -> list[str]:
        # Fields are found by name, since a user's own stack may have them too.
        return [f"{owner}.{field}" for owner in owners if hasattr(configs[owner], field)]

    unrolled = [path for path, config in configs.items() if hasattr(config, "remat")]  # A loop has no such field.
    if work.stack.is_a_loop:
        paths = {"policy": paths_of("checkpoint_policy", [path for path in configs if path not in unrolled])}
    else:
        paths = {"policy": paths_of("remat") + paths_of("checkpoint_policy", unrolled)}
    if not (work.drops_tokens or work.has_statistics):  # With either, other microbatches would give another run.
        by_size = work.stack.pipeline and work.stack.pipeline.microbatch_size
        paths["microbatches"] = paths_of("pipeline_microbatch_size" if by_size else "num_pipeline_microbatches")
        paths["accumulation"] = paths_of("grad_accum_steps")
    return paths


def _field(path: str) -> str:
    return path.rpartition(".")[2]

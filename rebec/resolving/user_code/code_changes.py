"""Asks for consent before weights are used under edited code that computes something else.

Two things can tell. The traced model is exact, but is comparable only under the same settings, shapes and versions.
Otherwise checksums of the definitions that the config leads to decide, and they count any edit but a remark.
"""

import copy
import functools
import hashlib
import importlib.metadata
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import fiddle as fdl
import jax

from rebec import __version__
from rebec.core import hardware, hub, storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.resolving import pretrained
from rebec.resolving.user_code import definitions, modules
from rebec.resolving.user_code.modules import Module
from rebec.runs import plain_values, provenance, settings
from rebec.runs.directory import RunDirectory, holds_a_run
from rebec.runs.provenance import Provenance
from rebec.trainer.job import Job
from rebec.trainer.program import Program

_OUTSIDE_THE_TRACE = re.compile(
    r"^(early_stopping_fn|train\.(learner\.optimizer|callbacks|"
    r"num_train_steps|init_|save_|profiler_|\w+_interval_steps))"
)

_log = logging.getLogger(__name__)


class Code:
    """The user's code in a job. `batch` gives the shapes that its model is traced for: a sample's by default."""

    def __init__(self, job: Job, batch: Any = None) -> None:
        self._job, self._given_batch, task = job, batch, job.task_config
        train = copy.copy(task.train)
        train.callbacks = ()  # Their code is kept with the run, but an edit of it changes no weight.
        self._roots = {
            "model": definitions.roots(task.model),
            "training": definitions.roots([fdl.get_callable(task), train, job.train_input]),
        }
        kept = [*self._roots.values(), definitions.roots(task.train.callbacks)]
        names = {root.module for roots in kept for root in roots}
        self.modules = sorted(x.name for x in map(modules.loaded, names) if x and not x.is_script)

    def record(self) -> dict[str, Any]:
        """For a start to keep. A model with code of the user's is traced, which also makes its late imports."""
        traced = {"trace": self._trace, "conditions": self._conditions} if self._roots["model"] else {}
        parts = {part: definitions.checksums(roots) for part, roots in self._roots.items()}
        return {**traced, **parts, "modules": self._module_checksums()}

    def edits(self, found: Provenance | None, trains: bool = False) -> list[str]:
        """The names of what has been edited since these weights were trained, if that computes something else.

        `trains` adds the code that only resuming a run depends on: that of its input and its optimizer.
        """
        parts = {part: roots for part, roots in self._roots.items() if roots and (trains or part == "model")}
        if not parts or not found or not (earlier := found.code or self._record_of_copy(found.source)):
            return []
        edited = {part: _differing(earlier[part], definitions.checksums(roots)) for part, roots in parts.items()}
        if "model" in parts and earlier.get("trace"):
            files = _differing(earlier["modules"], self._module_checksums())
            in_notebook = any(not modules.loaded(root.module) for root in parts["model"])
            if (edited["model"] or files or in_notebook) and earlier["conditions"] == self._conditions and self._trace:
                edited["model"] = [] if earlier["trace"] == self._trace else edited["model"] or files or ["the model"]
        names = sorted({name for each in edited.values() for name in each})
        return [name for name in names if not name.startswith(tuple(f"{other}." for other in names))]

    def check(self, found: Provenance | None, allow_change: bool, trains: bool = False) -> None:
        if not found or not (names := ", ".join(self.edits(found, trains))):
            return
        if not allow_change:
            raise ConfigError(
                f"The weights in {found.source} were trained with other code: {names} has changed. Pass "
                f"{option('--allow_config_change')} to use them with the new code, or undo the edit. A run has the "
                "code that it was trained with in its folder experiment."
            )
        _log.info("Using the weights in %s with changed code: %s", found.source, names)

    def check_start(self, run: RunDirectory, allow_change: bool) -> None:
        """For a job that resumes this run, or else starts it from INIT_FROM."""
        if not any(self._roots.values()):
            return
        if pretrained.has_weights(run):
            self.check(provenance.of_run(run), allow_change, trains=True)
        else:
            self.check(pretrained.of_first_weights(self._job), allow_change)

    def _module_checksums(self) -> dict[str, str]:
        names = sorted({root.module for root in self._roots["model"]})
        scripts = [module for module in map(modules.loaded, names) if module and module.is_script]
        return {each.path: definitions.checksum_of_module(each) for each in [*scripts, *modules.with_imports(names)]}

    def _record_of_copy(self, source: str) -> dict[str, Any] | None:
        """For a run that recorded no checksums of its code. The copy is only read."""
        if source.startswith(hub.PREFIX) or not holds_a_run(storage.as_path(source)):
            return None
        run = RunDirectory(source)

        def locate(name: str) -> Module | None:
            now = modules.locate(name)
            file = run.kept / "source" / now.path if now else None
            return now._replace(file=file) if now and file and file.is_file() else now

        return {part: definitions.checksums(roots, locate) for part, roots in self._roots.items()}

    @functools.cached_property
    def _batch(self) -> Any:
        return self._job.sample_batch() if self._given_batch is None else self._given_batch

    @functools.cached_property
    def _alone(self) -> Job:
        return self._job.on_one_device()

    @functools.cached_property
    def _conditions(self) -> str:
        """A checksum of all but the user's code that the trace depends on."""
        table = settings.flatten(self._alone.task_config)
        device = hardware.current()
        conditions = [
            {path: value for path, value in table.items() if not _OUTSIDE_THE_TRACE.search(path)},
            repr(jax.tree.map(lambda entry: (entry.shape, entry.dtype), self._batch)),
            [__version__, *map(importlib.metadata.version, ("jax", "flax"))],
            [device.platform, device.compute_capability],
        ]
        return plain_values.checksum(plain_values.CODE_CHECKSUM.sub("", json.dumps(conditions)))

    @functools.cached_property
    def _trace(self) -> str | None:
        """A checksum of the gradients' and the evaluation's computation on one device, constants included."""
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # The job's own trace gives the same warnings.
        try:
            program = Program(self._alone.task, self._alone.abstract_mesh, self._batch)
            state, batch = program.abstract_state, program.abstract_batch
            passes = (
                jax.jit(program.gradients).trace(state, batch),
                program.scorer.eval_step.trace(state.weights, batch),
            )
            text = "".join(each.lower(lowering_platforms=(jax.default_backend(),)).as_text() for each in passes)
        except Exception:  # A layer may work only on its own mesh, or only in training. The definitions then decide.
            return None
        finally:
            logging.disable(disabled)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _differing(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A name that only one side has came with an edit of something that both have, or with another setting."""
    return [name for name, checksum in now.items() if earlier.get(name, checksum) != checksum]

"""Trains a few steps on several meshes, and tells rounding from a real difference.

Each mesh takes every step from the state of a one-device run, and its optimizer gets that run's gradient. Rounding
then cannot build up, nor be magnified by an optimizer that divides noise by its own size.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rebec.core import mesh as meshes
from rebec.core.config import walk
from rebec.core.errors import ConfigError
from rebec.data.base import as_arrays
from rebec.planning import collectives, search, tracing
from rebec.trainer import out_of_memory
from rebec.trainer.job import Job
from rebec.trainer.program import Program
from rebec.weights import initial_values
from rebec.weights.state import TrainState

NUM_STEPS = 3
# An array passes if its largest gap is within these shares of its own largest value and of the largest of its kind.
OWN_SHARE, KIND_SHARE = 1e-5, 1e-6
_NUDGE = 2e-6  # Some rounding errors' worth.

Table = Mapping[str, np.ndarray]
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Verdict:
    mesh: list[int]
    collectives: dict[str, int]
    max_difference: float = 0.0  # The largest absolute gap in any loss, gradient or weight.
    first_difference: str | None = None

    def compare(
        self, what: str, actual: Table, expected: Table, noise: Callable[[], Mapping[str, float]] = dict
    ) -> None:
        """`noise` gives each array's sensitivity to rounding. It is asked only if the plain bound is passed."""
        gaps, sizes = _gaps(actual, expected), {name: float(np.abs(x).max()) for name, x in expected.items()}
        bounds = {name: OWN_SHARE * size + KIND_SHARE * max(sizes.values()) for name, size in sizes.items()}
        self.max_difference = max(self.max_difference, *gaps.values())
        suspects = [name for name in expected if gaps[name] > bounds[name]]
        allowance = noise() if suspects and self.first_difference is None else {}
        for name in suspects:
            if self.first_difference is None and gaps[name] > (bound := bounds[name] + 3 * allowance.get(name, 0)):
                self.first_difference = f"{what} {name} differs by {gaps[name]:.1e}, and rounding explains {bound:.1e}"


class _Runner:
    """The two halves of a step on one mesh, from and to the host."""

    def __init__(self, job: Job, batch: Any) -> None:
        if problem := job.uneven_batch(batch):
            raise ConfigError(problem)
        self.program = program = Program(job.task, meshes.create(job.mesh_shape, job.axis_names), batch)
        state, placed = program.abstract_state, program.state_shardings
        out_of_memory.check(program)
        self._placed = program.model.trained_of(placed.weights)
        gradients = jax.jit(program.gradients, out_shardings=(self._placed, None, None))
        update = jax.jit(lambda state, grads: program.update(state, grads, {})[0], out_shardings=placed)
        self._lowered = (
            gradients.lower(state, program.abstract_batch),
            update.lower(state, program.model.trained_of(state.weights)),
        )

    def compile(self) -> Verdict:
        self._gradients, self._update = (lowered.compile() for lowered in self._lowered)
        return Verdict(list(self.program.mesh.shape.values()), collectives.count(self._gradients, self._update))

    def gradients(self, state: TrainState, batch: Any) -> Any:
        return jax.device_get(
            self._gradients(jax.device_put(state, self.program.state_shardings), self.program.model.put(batch))
        )

    def update(self, state: TrainState, grads: Table) -> TrainState:
        return jax.device_get(
            self._update(*jax.device_put((state, grads), (self.program.state_shardings, self._placed)))
        )


@jax.default_matmul_precision("highest")
def compare_meshes(job: Job, shapes: Sequence[Sequence[int]], add_more: bool) -> list[Verdict]:
    """A verdict for one device, and for each mesh against it. `add_more` adds several that fit these devices."""
    job = _in_float32(job)
    batches = list(map(as_arrays, itertools.islice(job.open_input(job.train_input), NUM_STEPS)))
    if not batches:
        raise ConfigError("The training input gave no batch.")
    asked = [(1,) * len(job.axis_names), *map(tuple, shapes)]
    runners = {}
    for shape in dict.fromkeys([*asked, *(_more_shapes(job, batches[0]) if add_more else ())]):
        try:
            runners[shape] = _Runner(job.on_mesh(shape), batches[0])
        except ConfigError as error:
            if shape in asked:
                raise
            _log.info("Leaving out the mesh %s. %s", list(shape), error)
    if len(runners) == 1:
        raise ConfigError(
            "There is no second mesh to compare with one device. Pass --cpu_devices=8, or another --mesh."
        )
    _log.info(
        "Comparing %d steps on %d meshes of %s, with float32 compute and momentum: int8 momentum magnifies rounding.",
        len(batches),
        len(runners),
        ", ".join(job.axis_names),
    )
    reference, *others = runners.values()
    own_verdict, *verdicts = (runner.compile() for runner in runners.values())

    state = jax.device_get(reference.program.initial_state())
    for runner, verdict in zip(others, verdicts, strict=True):
        drawn = initial_values.initial_weights(runner.program.model, job.task.train.random_seed)
        verdict.compare("the initial weight", jax.device_get(drawn), state.weights)
    state = state._replace(weights=state.weights | job.first_weights(reference.program.model))
    for step, batch in enumerate(batches, start=1):
        grads, updated, metrics = reference.gradients(state, batch)
        if not all(np.isfinite(x).all() for x in (metrics["loss"], *grads.values())):
            raise ConfigError(
                f"Step {step} is not finite even on one device, so meshes cannot be compared. Fix that first."
            )
        after, noise = reference.update(state, grads), _sensitivity(reference, state, batch, grads)
        for runner, verdict in zip(others, verdicts, strict=True):
            other_grads, other_updated, other_metrics = runner.gradients(state, batch)
            verdict.compare(f"in step {step} the", other_metrics, {"loss": metrics["loss"]})
            verdict.compare(f"in step {step} the gradient of", other_grads, grads, noise)
            weights = runner.update(state, grads).weights | other_updated
            verdict.compare(f"after step {step} the weight", weights, after.weights | updated)
        state = after._replace(weights=after.weights | updated)
    return [own_verdict, *verdicts]


def _gaps(actual: Table, expected: Table) -> dict[str, float]:
    def gap(name: str) -> float:
        if name not in actual or actual[name].shape != expected[name].shape:
            return math.inf
        return float(
            np.nan_to_num(np.abs(np.float64(actual[name]) - expected[name]).max(), nan=math.inf, posinf=math.inf)
        )

    return {name: gap(name) for name in expected}


def _sensitivity(reference: _Runner, state: TrainState, batch: Any, grads: Table) -> Callable[[], dict[str, float]]:
    """How far each gradient moves on one device when the weights are nudged.

    Rounding can tip a ReLU's input over zero, which moves gradients by far more than rounding. One of two opposite
    nudges tips the same unit.
    """

    def nudged(seed: int, sign: int) -> dict[str, float]:
        random = np.random.default_rng(seed)
        weights = {path: state.weights[path] for path in grads}
        moved = {
            p: (w * (1 + sign * _NUDGE * random.standard_normal(w.shape))).astype(w.dtype) for p, w in weights.items()
        }
        return _gaps(reference.gradients(state._replace(weights=state.weights | moved), batch)[0], grads)

    def measure() -> dict[str, float]:
        trials = [nudged(seed, sign) for seed in range(3) for sign in (1, -1)]
        return {name: max(trial[name] for trial in trials) for name in grads}

    return measure


def _in_float32(job: Job) -> Job:
    task = job.task_config.clone()
    for _, config in walk(task):
        for field, value in {"dtype": jnp.float32, "fprop_dtype": jnp.float32, "quantized_dtype": "float32"}.items():
            if getattr(config, field, None) is not None:
                setattr(config, field, value)
    return dataclasses.replace(job, task_config=task)


def _more_shapes(job: Job, batch: Any) -> Iterator[tuple[int, ...]]:
    """Mostly data parallel; mostly model parallel; and with as many axes in use as there are devices for."""
    devices = jax.device_count()
    runnable = list(search.meshes(tracing.measure(job, batch), meshes.Devices(devices)))
    replica = {"replica"} & set(job.axis_names)  # It splits no weight, so it would prove least.
    for ways in (1, math.gcd(devices, 4)) if runnable else ():
        yield tuple(
            max(runnable, key=lambda mesh: (-abs(mesh.shape[-1] - ways), -mesh.ways(replica), mesh.shape)).shape
        )
    halvings = min(len(job.axis_names), (devices & -devices).bit_length() - 1)
    yield (1,) * (len(job.axis_names) - halvings) + (2,) * halvings

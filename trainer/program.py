"""A task on a mesh: its state, and the steps that train and evaluate it."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rebec.core import mesh as meshes
from rebec.core import runtime, sharding
from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.hints import Arrays
from rebec.data.base import count_tokens, num_rows
from rebec.layers.kernels.operands import Case
from rebec.layers.models import Metrics
from rebec.trainer.accumulation import Pass, in_microbatches
from rebec.trainer.optimizers import trees
from rebec.trainer.task import SingleTask
from rebec.weights import random_keys
from rebec.weights.bound_model import FlatModel
from rebec.weights.state import HALTED, TrainState


class Program:
    """Building one touches no device, so it also serves an abstract mesh, for shapes and for lowering."""

    def __init__(self, task: SingleTask, mesh: Mesh | AbstractMesh, batch: Any) -> None:
        self.task, self.mesh, self.learner = task, mesh, task.train.learner
        self.abstract_batch = jax.tree.map(self._abstract_entry, batch)
        self._model = FlatModel(task, mesh, self.abstract_batch)
        self.inventory, self.weights = self._model.inventory, self._model.weights
        self.trained = self.learner.trained(self.weights, task.train.freeze)
        assert self.learner.optimizer is not None
        self.learner.optimizer.check(self.trained)
        self.abstract_state = self._abstract_state()
        self.state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        replicated = NamedSharding(mesh, PartitionSpec())
        jit = functools.partial(jax.jit, compiler_options=runtime.compiler_options(task.train.deterministic))
        self.train_step = jit(self._train_step, donate_argnums=0, out_shardings=(self.state_shardings, replicated))
        self.eval_step = jit(self._eval_step, out_shardings=replicated)

    def use_kernels(self, kernels: Mapping[Case, str]) -> None:
        """Sets the attention kernel of each case. It must come before a step is traced."""
        self._model.kernels = kernels

    def _train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Arrays]:
        """A label out of range gives an infinite loss with a finite gradient, and that halts the run.

        The loop learns of it with the next step already under way, so no step changes a state that is halted.
        """
        grads, updated, metrics = self.gradients(state, batch)
        was_halted, is_infinite = state.step == HALTED, jnp.isposinf(metrics["loss"])
        state, figures = self.update(state, grads, updated, is_allowed=~(was_halted | is_infinite))
        halts = was_halted | (is_infinite & jnp.isfinite(figures["grad_norm"]))
        state = state._replace(step=jnp.where(halts, HALTED, state.step))
        return state, metrics | figures | {"batch_tokens": count_tokens(batch), "halted": halts}

    def gradients(self, state: TrainState, batch: Any) -> tuple[Arrays, Arrays, Arrays]:
        """The gradient of the loss, new values of the variables that are not trained, and the model's metrics."""
        assert self.learner.optimizer is not None
        params = self.learner.optimizer.gradient_point(self._trained_of(state.weights), state.optimizer)
        key = self.key("train", state.step)

        def loss(params: Arrays, batch: Any, rows: Array | None) -> tuple[Array, Any]:
            metrics, updated = self._model.apply(state.weights | params, batch, key, rows, do_eval=False)
            metrics["loss"] = metrics[self.loss_name(metrics)]
            return metrics["loss"][0], (metrics, updated)

        def run(batch: Any, rows: Array | None) -> Pass:
            grads, (metrics, updated) = jax.grad(loss, has_aux=True)(params, batch, rows)
            return Pass(metrics, updated, grads)

        placed = self.state_shardings.weights
        zeros = {path: jax.lax.with_sharding_constraint(jnp.zeros(x.shape), placed[path]) for path, x in params.items()}
        metrics, updated, grads = in_microbatches(run, batch, self.task.train.grad_accum_steps, zeros)
        return grads, updated, {name: mean for name, (mean, _) in metrics.items()}

    @jax.named_scope("optimizer")
    def update(
        self, state: TrainState, grads: Arrays, updated: Arrays, is_allowed: ArrayLike = True
    ) -> tuple[TrainState, Arrays]:
        params = self._trained_of(state.weights)
        params, optimizer, figures = self.learner.update(self.trained, params, grads, state.optimizer, is_allowed)
        updated = {path: jnp.where(figures["skipped"], state.weights[path], new) for path, new in updated.items()}
        return TrainState(state.step + 1, state.weights | params | updated, optimizer), figures

    def _eval_step(self, weights: Arrays, batch: Any) -> Metrics:
        def run(batch: Any, _: Array | None) -> Pass:
            """A row's draws, such as BERT's masks, follow from its content, and not from its place or the seed."""
            key, rows = random_keys.key(0, "eval", 0), random_keys.row_checksums(batch)
            return Pass(*self._model.apply(weights, batch, key, rows, do_eval=True), grads={})

        count = math.gcd(self.task.train.grad_accum_steps, num_rows(batch))  # An evaluation may have its own size.
        return in_microbatches(run, batch, count, zeros={}).metrics

    def loss_name(self, metrics: Mapping[str, Any]) -> str:
        if (name := str(self.learner.loss_name)) not in metrics:
            raise ConfigError(
                f"The learner's loss_name is {name!r}, and the model returns no (value, weight) pair of that name. "
                f"It returns: {', '.join(metrics) or 'none'}.{did_you_mean(name, metrics)}"
            )
        return name

    def key(self, purpose: str, index: int | np.integer | Array) -> PRNGKeyArray:
        return random_keys.key(self.task.train.random_seed, purpose, index)

    def initial_weights(self, given: Arrays | None = None) -> Arrays:
        """Draws those that are not `given`. It empties `given`, so that the caller holds on to no second copy."""
        given = given or {}
        weights = {path: jax.device_put(given.pop(path), self.state_shardings.weights[path]) for path in list(given)}
        missing = [weight for path, weight in self.weights.items() if path not in weights]
        return weights | random_keys.initial_weights(self._model, missing, self.task.train.random_seed)

    def initial_state(self, given: Arrays | None = None) -> TrainState:
        weights, placed = self.initial_weights(given), self.state_shardings
        step, optimizer = jax.jit(self._start, out_shardings=(placed.step, placed.optimizer))(self._trained_of(weights))
        return TrainState(step, weights, optimizer)

    def put(self, batch: Any) -> Any:
        """Moves a whole batch from this process to the devices."""
        return jax.device_put(batch, jax.tree.map(lambda entry: self._abstract_entry(entry).sharding, batch))

    def _trained_of(self, weights: Arrays) -> Arrays:
        return {path: weights[path] for path in self.trained}

    def _start(self, params: Arrays) -> tuple[Array, Any]:
        return jnp.zeros((), jnp.int32), self.learner.transformation(self.trained).init(params)

    def _abstract_entry(self, entry: Any) -> jax.ShapeDtypeStruct:
        placed = meshes.batch_placement(self.mesh, self.task.train.inputs_split_mapping, entry.shape)
        return jax.ShapeDtypeStruct(entry.shape, jax.dtypes.canonicalize_dtype(entry.dtype), sharding=placed)

    def _abstract_state(self) -> TrainState:
        def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            """A weight's optimizer state is split like the weight, on each dimension that it shares with it."""
            weight = self.weights.get(trees.weight_at(path, self.weights) or "")
            spec = PartitionSpec()
            if weight is not None and leaf.ndim == len(weight.shape):
                spec = sharding.fit_spec(weight.spec, leaf.shape, self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec))

        weights: Any = {path: jax.ShapeDtypeStruct(w.shape, w.hparams.dtype) for path, w in self.weights.items()}
        step, optimizer = jax.eval_shape(self._start, self._trained_of(weights))
        return jax.tree.map_with_path(placed, TrainState(step, weights, optimizer))

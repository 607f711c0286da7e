"""A bound model with its learner: the state of training, and the step that advances it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike

from rebec.core import runtime, sharding
from rebec.core.hints import Arrays, Batch
from rebec.data.base import count_tokens
from rebec.trainer.accumulation import Pass, in_microbatches
from rebec.trainer.optimizers import trees
from rebec.trainer.scoring import Scorer
from rebec.trainer.task import SingleTask
from rebec.weights import initial_values, random_keys
from rebec.weights.state import HALTED, TrainState


class Program:
    """Building one touches no device, so it also serves an abstract mesh, for shapes and for lowering."""

    def __init__(self, task: SingleTask, mesh: Mesh | AbstractMesh, batch: Batch) -> None:
        self.task, self.mesh, self.learner = task, mesh, task.train.learner
        self.model = task.bind(mesh, batch)
        self.inventory, self.weights = self.model.inventory, self.model.weights
        self.abstract_batch = self.model.abstract_batch
        self.learner.check(self.weights)
        self.abstract_state = self._abstract_state()
        self.state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.train_step = jax.jit(
            self._train_step,
            donate_argnums=0,
            out_shardings=(self.state_shardings, NamedSharding(mesh, PartitionSpec())),
            compiler_options=runtime.compiler_options(task.train.deterministic),
        )
        self.scorer = Scorer(self.model, task.train)

    def _train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Arrays]:
        """A label out of range gives an infinite loss with a finite gradient, and that halts the run.

        The loop learns of it with the next step already under way, so no step changes a state that is halted.
        """
        grads, updated, metrics = self.gradients(state, batch)
        was_halted, is_infinite = state.step == HALTED, jnp.isposinf(metrics["loss"])
        state, figures = self.update(state, grads, updated, is_allowed=~(was_halted | is_infinite))
        halts = was_halted | (is_infinite & jnp.isfinite(figures["grad_norm"]))
        state = state._replace(step=jnp.where(halts, HALTED, state.step))
        return state, metrics | figures | {"batch_tokens": count_tokens(batch), "halted": halts}

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Arrays, Arrays, Arrays]:
        """The gradient of the loss, new values of the variables that are not trained, and the model's metrics."""
        assert self.learner.optimizer is not None
        params = self.learner.optimizer.gradient_point(self.model.trained_of(state.weights), state.optimizer)
        key = random_keys.key(self.task.train.random_seed, "train", state.step)
        loss_name = str(self.learner.loss_name)

        def loss(params: Arrays, batch: Batch, rows: Array | None) -> tuple[Array, Any]:
            metrics, updated = self.model.training_pass(state.weights | params, batch, key, rows, loss_name)
            metrics["loss"] = metrics[self.learner.loss_name_in(metrics)]
            return metrics["loss"][0], (metrics, updated)

        def run(batch: Batch, rows: Array | None) -> Pass:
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
        params = self.model.trained_of(state.weights)
        params, optimizer, figures = self.learner.update(self.weights, params, grads, state.optimizer, is_allowed)
        updated = {path: jnp.where(figures["skipped"], state.weights[path], new) for path, new in updated.items()}
        return TrainState(state.step + 1, state.weights | params | updated, optimizer), figures

    def initial_state(self, given: Arrays | None = None) -> TrainState:
        """Returns the state of step 0. It takes over the weights that are `given`, and draws the others."""
        weights = initial_values.initial_weights(self.model, self.task.train.random_seed, given)
        placed = self.state_shardings
        start = jax.jit(self._start, out_shardings=(placed.step, placed.optimizer))
        step, optimizer = start(self.model.trained_of(weights))
        return TrainState(step, weights, optimizer)

    def _start(self, params: Arrays) -> tuple[Array, Any]:
        return jnp.zeros((), jnp.int32), self.learner.transformation(self.weights).init(params)

    def _abstract_state(self) -> TrainState:
        def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            """A weight's optimizer state is split like the weight, on each dimension that it shares with it."""
            weight = self.weights.get(trees.weight_at(path, self.weights) or "")
            spec = PartitionSpec()
            if weight is not None and leaf.ndim == len(weight.shape):
                spec = sharding.fit_spec(weight.spec, leaf.shape, self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec))

        weights: Any = {path: jax.ShapeDtypeStruct(w.shape, w.hparams.dtype) for path, w in self.weights.items()}
        step, optimizer = jax.eval_shape(self._start, self.model.trained_of(weights))
        return jax.tree.map_with_path(placed, TrainState(step, weights, optimizer))

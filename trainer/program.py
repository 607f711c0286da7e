"""A task on a mesh: its state, and the steps that train and evaluate it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from rebec.layers import context, sharding
from rebec.layers.errors import ConfigError, did_you_mean
from rebec.layers.models import Metrics
from rebec.layers.weights import Weight, fold_in, name_hash
from rebec.trainer import inventory, runtime
from rebec.trainer import mesh as meshes
from rebec.trainer.accumulation import Pass, in_microbatches
from rebec.trainer.data.base import count_tokens, num_rows
from rebec.trainer.learner import Arrays
from rebec.trainer.task import SingleTask

_GENERATOR = "threefry2x32"  # Its draws do not depend on how their array is split.
_NO_MESH = AbstractMesh((), ())


class TrainState(NamedTuple):
    step: Array  # How many steps are done, skipped ones included.
    weights: Arrays  # By path, trained or not.
    optimizer: Any

    @property
    def params(self) -> dict[str, Any]:
        """The weights as a tree."""
        return traverse_util.unflatten_dict(self.weights, sep="/")


class Program:
    """Building one touches no device, so it also serves an abstract mesh, for shapes and for lowering."""

    def __init__(self, task: SingleTask, mesh: Mesh | AbstractMesh, batch: Any) -> None:
        self.task, self.mesh, self.learner = task, mesh, task.train.learner
        self.batch_axes = meshes.batch_axes(task.train.inputs_split_mapping, mesh.axis_names)
        self.abstract_batch = jax.tree.map(self.abstract_entry, batch)
        self.inventory = self._take_inventory()
        self.weights = self.inventory.weights
        self.trained = self.learner.trained(self.weights, task.train.freeze)
        if not self.trained:
            raise ConfigError("The model has no weight to train. If FREEZE is set, leave some out of it.")
        self.abstract_state = self._abstract_state()
        self.state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        replicated = self._on_mesh(PartitionSpec())
        jit = functools.partial(jax.jit, compiler_options=runtime.compiler_options(task.train.deterministic))
        self.train_step = jit(self._train_step, donate_argnums=0, out_shardings=(self.state_shardings, replicated))
        self.eval_step = jit(self._eval_step, out_shardings=replicated)

    def _train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Arrays]:
        grads, updated, metrics = self.gradients(state, batch)
        state, figures = self.update(state, grads, updated)
        return state, metrics | figures | {"batch_tokens": count_tokens(batch)}

    def gradients(self, state: TrainState, batch: Any) -> tuple[Arrays, Arrays, Arrays]:
        """The gradient of the loss, new values of the variables that are not trained, and the model's metrics."""
        params, key = {path: state.weights[path] for path in self.trained}, self.key("train", state.step)

        def loss(params: Arrays, batch: Any, rows: Array | None) -> tuple[Array, Any]:
            metrics, updated = self.forward(state.weights | params, batch, key, do_eval=False, rows=rows)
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
    def update(self, state: TrainState, grads: Arrays, updated: Arrays) -> tuple[TrainState, Arrays]:
        assert self.learner.optimizer is not None
        params = {path: state.weights[path] for path in self.trained}
        params, optimizer, figures = self.learner.update(self.trained, params, grads, state.optimizer)
        figures["learning_rate"] = self.learner.optimizer.get_learning_rate(state.step)
        updated = {path: jnp.where(figures["skipped"], state.weights[path], new) for path, new in updated.items()}
        return TrainState(state.step + 1, state.weights | params | updated, optimizer), figures

    def _eval_step(self, weights: Arrays, batch: Any, index: Array) -> Metrics:
        def run(batch: Any, rows: Array | None) -> Pass:
            return Pass(*self.forward(weights, batch, self.key("eval", index), do_eval=True, rows=rows), grads={})

        count = math.gcd(self.task.train.grad_accum_steps, num_rows(batch))  # An evaluation may have its own size.
        return in_microbatches(run, batch, count, zeros={}).metrics

    def forward(
        self, weights: Arrays, batch: Any, key: PRNGKeyArray, do_eval: bool, rows: Array | None = None
    ) -> tuple[Metrics, Arrays]:
        """The model's scalar metrics and summaries, and new values for its variables that are not trained."""
        by_collection = {(self.weights[path].collection, *path.split("/")): value for path, value in weights.items()}
        variables = traverse_util.unflatten_dict(by_collection)
        mutable = [] if do_eval else [collection for collection in variables if collection != "params"]
        streams = _streams(key if rows is None else fold_in(key, rows[0]))
        with self._tracing(key=key, do_eval=do_eval, rows=rows, summary_verbosity=self.task.summary_verbosity) as notes:
            (metrics, _), updated = self.task.model.apply(variables, batch, rngs=streams, mutable=mutable)
        pairs = {
            name: pair for name, pair in metrics.items() if isinstance(pair, tuple | list) and jnp.size(pair[0]) == 1
        }
        pairs |= {f"summaries/{name}": (value, 1) for name, value in notes.summaries.items()}
        scalars = {
            name: (jnp.float32(value).sum(), jnp.float32(weight).sum()) for name, (value, weight) in pairs.items()
        }
        return scalars, _by_path(updated)

    def loss_name(self, metrics: Mapping[str, Any]) -> str:
        name = str(self.learner.loss_name)
        if name not in metrics:
            raise ConfigError(
                f"The learner's loss_name is {name!r}, and the model returns no (value, weight) pair of that name. "
                f"It returns: {', '.join(metrics) or 'none'}.{did_you_mean(name, metrics)}"
            )
        return name

    def key(self, purpose: str, index: int | np.integer | Array) -> PRNGKeyArray:
        """Every draw starts here, so none depends on the mesh or on where a run was stopped."""
        root = jax.random.key(np.uint32(self.task.train.random_seed), impl=_GENERATOR)
        return fold_in(root, name_hash(purpose), index)

    def initial_weights(self, given: Arrays | None = None) -> Arrays:
        """Draws the weights that are not `given`, already split. It empties `given`, to free the host's copies."""
        given = given or {}
        weights = {path: jax.device_put(given.pop(path), self.state_shardings.weights[path]) for path in list(given)}
        missing = [weight for path, weight in self.weights.items() if path not in weights]
        if plain := [weight.path for weight in missing if weight.hparams.init is None]:
            weights |= self._plain_linen_weights(plain)
        # The keys of all slices come from one call, because each use of the generator takes a while to compile.
        names = [name for weight in missing for name in weight.unrolled_paths]
        key_of = jax.vmap(lambda name: jax.random.key_data(self.key("init", name)))
        keys = dict(zip(names, np.asarray(jax.jit(key_of)(np.array([*map(name_hash, names)], np.uint32))), strict=True))
        for weight in missing:
            if (init := weight.hparams.init) is not None:
                draw = _drawer(init, weight.hparams.fans, weight.hparams.dtype, self._on_mesh(weight.spec))
                own_keys = [keys[name] for name in weight.unrolled_paths]
                weights[weight.path] = draw(np.reshape(own_keys, (*weight.stack_shape, -1)))
        return weights

    def initial_state(self, given: Arrays | None = None) -> TrainState:
        weights = self.initial_weights(given)

        def rest(params: Arrays) -> tuple[Array, Any]:
            return jnp.zeros((), jnp.int32), self.learner.transformation(self.trained).init(params)

        shardings = self.state_shardings.step, self.state_shardings.optimizer
        step, optimizer = jax.jit(rest, out_shardings=shardings)({path: weights[path] for path in self.trained})
        return TrainState(step, weights, optimizer)

    def put(self, batch: Any) -> Any:
        """Starts moving a batch to the devices."""
        return jax.device_put(batch, jax.tree.map(lambda entry: self.abstract_entry(entry).sharding, batch))

    def _take_inventory(self) -> inventory.Inventory:
        take = functools.partial(inventory.take, self._linen_init, self.abstract_batch, self.mesh.abstract_mesh)
        with self._tracing():
            try:
                return take()
            except ConfigError:
                raise
            except Exception:
                # Under a mesh, Flax trips over a wrong annotation without naming the weight. Without one, we name it.
                with jax.sharding.use_abstract_mesh(_NO_MESH):
                    take()
                raise

    def _plain_linen_weights(self, paths: list[str]) -> Arrays:
        def init() -> Arrays:
            batch = jax.tree.map(jnp.zeros_like, self.abstract_batch)
            with self._tracing():
                variables = self._linen_init(self.key("init", 0), batch)
            return {path: weight for path, weight in _by_path(variables).items() if path in paths}

        return jax.jit(init, out_shardings={path: self._on_mesh(self.weights[path].spec) for path in paths})()

    def _linen_init(self, key: PRNGKeyArray, batch: Any) -> Any:
        return self.task.model.init({"params": key, **_streams(key)}, batch)

    @contextlib.contextmanager
    def _tracing(self, **changes: Any) -> Iterator[context.Notes]:
        with (
            jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
            nn.intercept_methods(_hide_mesh_from_dense_general),
            context.enter(batch_axes=self.batch_axes, **changes) as notes,
        ):
            yield notes

    def _on_mesh(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def abstract_entry(self, entry: Any) -> jax.ShapeDtypeStruct:
        spec = meshes.batch_spec(entry.shape, self.task.train.inputs_split_mapping, self.mesh.axis_names)
        placed = self._on_mesh(sharding.fit_spec(spec, entry.shape, self.mesh))
        return jax.ShapeDtypeStruct(entry.shape, jax.dtypes.canonicalize_dtype(entry.dtype), sharding=placed)

    def _abstract_state(self) -> TrainState:
        def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            """A weight's optimizer state is split like the weight, on each dimension that it shares with it."""
            owners = (self.weights[step.key] for step in path if getattr(step, "key", None) in self.weights)
            weight: Weight | None = next(owners, None)
            spec = PartitionSpec()
            if weight is not None and leaf.ndim == len(weight.shape):
                spec = sharding.fit_spec(weight.spec, leaf.shape, self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._on_mesh(spec))

        weights: Any = {path: jax.ShapeDtypeStruct(w.shape, w.hparams.dtype) for path, w in self.weights.items()}
        params = {path: weights[path] for path in self.trained}
        optimizer = jax.eval_shape(self.learner.transformation(self.trained).init, params)
        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        return jax.tree.map_with_path(placed, TrainState(step, weights, optimizer))


def _streams(key: PRNGKeyArray) -> dict[str, PRNGKeyArray]:
    """For plain Linen modules, which know nothing of the context."""
    return {name: fold_in(key, name_hash(name)) for name in ("random", "dropout")}


def _by_path(variables: Mapping[str, Any]) -> Arrays:
    return {
        path: x
        for tree in nn.unbox(variables).values()
        for path, x in traverse_util.flatten_dict(tree, sep="/").items()
    }


def _hide_mesh_from_dense_general(call: Any, args: Any, kwargs: Any, method: Any) -> Any:
    """Flax's DenseGeneral draws its kernel flattened, and under a mesh fails to split that by the right annotation."""
    hides = isinstance(method.module, nn.DenseGeneral)
    with jax.sharding.use_abstract_mesh(_NO_MESH) if hides else contextlib.nullcontext():
        return call(*args, **kwargs)


@functools.cache
def _drawer(init: Any, fans: Any, dtype: Any, placement: NamedSharding) -> Any:
    """Draws one slice for each key. Weights that are alike share one small compilation."""

    def draw(key_data: Array) -> Array:
        if key_data.ndim > 1:
            return jax.vmap(draw)(key_data)
        return init.draw(jax.random.wrap_key_data(key_data, impl=_GENERATOR), fans, dtype)

    return jax.jit(draw, out_shardings=placement)

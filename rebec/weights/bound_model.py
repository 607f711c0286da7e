"""Calls a task's Linen model under a mesh, with its variables as one flat dict by path."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, PRNGKeyArray

from rebec.core import mesh as meshes
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.layers import context
from rebec.layers.kernels.operands import Case
from rebec.layers.models import Metrics
from rebec.layers.weights import fold_in, name_hash
from rebec.trainer.task import SingleTask
from rebec.weights import inventory, nnx_modules

_NO_MESH = AbstractMesh((), ())

_log = logging.getLogger(__name__)


class FlatModel:
    def __init__(self, task: SingleTask, mesh: Mesh | AbstractMesh, abstract_batch: Any) -> None:
        self._task, self.mesh, self._abstract_batch = task, mesh, abstract_batch
        self._batch_axes = meshes.batch_axes(task.train.inputs_split_mapping, mesh.axis_names)
        self.kernels: Mapping[Case, str] = {}  # Attention's, for the layers that leave it to the trainer.
        self.inventory = self._take_inventory()
        self.weights = self.inventory.weights

    def apply(
        self, weights: Arrays, batch: Any, key: PRNGKeyArray, rows: Array | None, do_eval: bool
    ) -> tuple[Metrics, Arrays]:
        """The scalar metrics and summaries, and new values for the variables that are not trained.

        For a microbatch, `rows` gives its rows' places in the whole batch.
        """
        by_collection = {(self.weights[path].collection, *path.split("/")): value for path, value in weights.items()}
        variables = traverse_util.unflatten_dict(by_collection)
        mutable = [] if do_eval else [collection for collection in variables if collection != "params"]
        streams = _streams(key if rows is None else fold_in(key, rows[0]))
        verbosity = self._task.summary_verbosity
        mode = {"do_eval": do_eval, "is_scoring": do_eval}
        with (
            self._tracing(key=key, rows=rows, summary_verbosity=verbosity, **mode) as notes,
            contextlib.nullcontext() if do_eval else nnx_modules.refusing_bare_ones(),
        ):
            (metrics, _), updated = self._task.model.apply(variables, batch, rngs=streams, mutable=mutable)
        scalars = _scalars(metrics, notes.summaries)
        if notes.aux_losses and not do_eval:
            scalars = _with_aux_loss(scalars, str(self._task.train.learner.loss_name), notes.aux_losses)
        if not do_eval and (others := ", ".join(name for name in metrics if name not in scalars)):
            _log.warning("A metric must be a pair of scalars, a mean and its weight. So these are left out: %s", others)
        return scalars, _by_path(updated)

    def init(self, key: PRNGKeyArray) -> Arrays:
        """The values that Linen's own initializers give."""
        with self._tracing():
            return _by_path(self._linen_init(key, jax.tree.map(jnp.zeros_like, self._abstract_batch)))

    def _linen_init(self, key: PRNGKeyArray, batch: Any) -> Any:
        return self._task.model.init({"params": key, **_streams(key)}, batch)

    def _take_inventory(self) -> inventory.Inventory:
        take = functools.partial(inventory.take, self._linen_init, self._abstract_batch, self.mesh.abstract_mesh)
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

    @contextlib.contextmanager
    def _tracing(self, **changes: Any) -> Iterator[context.Notes]:
        with (
            jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh),
            nn.intercept_methods(_hide_mesh_from_dense_general),
            context.enter(batch_axes=self._batch_axes, kernels=self.kernels, **changes) as notes,
        ):
            yield notes


def _scalars(metrics: Mapping[str, Any], summaries: Mapping[str, Any]) -> Metrics:
    pairs = {name: pair for name, pair in metrics.items() if isinstance(pair, tuple | list) and jnp.size(pair[0]) == 1}
    pairs |= {f"summaries/{name}": (value, 1) for name, value in summaries.items()}
    return {name: (jnp.float32(value).sum(), jnp.float32(weight).sum()) for name, (value, weight) in pairs.items()}


def _with_aux_loss(metrics: Metrics, loss_name: str, aux_losses: list[Array]) -> Metrics:
    """Adds the auxiliary losses that the model has not summed itself, as a TransformerLm does with those within it."""
    if loss_name not in metrics:  # The program refuses that.
        return metrics
    aux_loss, (loss, weight) = sum(map(jnp.sum, aux_losses)), metrics[loss_name]
    earlier, aux_weight = metrics.get("aux_loss", (0, weight))
    return metrics | {"aux_loss": (earlier + aux_loss, aux_weight), loss_name: (loss + aux_loss, weight)}


def _streams(key: PRNGKeyArray) -> dict[str, PRNGKeyArray]:
    """For plain Linen modules, which know nothing of the context."""
    return {name: fold_in(key, name_hash(name)) for name in ("random", "dropout")}


def _by_path(variables: Mapping[str, Any]) -> Arrays:
    collections = nn.unbox(variables).values()
    return {path: x for tree in collections for path, x in traverse_util.flatten_dict(tree, sep="/").items()}


def _hide_mesh_from_dense_general(call: Any, args: Any, kwargs: Any, method: Any) -> Any:
    """Flax's DenseGeneral draws its kernel flattened, and under a mesh fails to split that by the right annotation."""
    hides = isinstance(method.module, nn.DenseGeneral)
    with jax.sharding.use_abstract_mesh(_NO_MESH) if hides else contextlib.nullcontext():
        return call(*args, **kwargs)

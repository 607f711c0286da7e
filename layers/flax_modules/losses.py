"""Scores a module's outputs against a batch: by cross-entropy, by squared error, or by the user's function."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from rebec.core.errors import ConfigError
from rebec.core.hints import Batch
from rebec.layers.models import Metrics

Loss = Literal["cross_entropy", "mse"] | Callable[..., Any]

_OWN = "For any other case, make LOSS a function of (outputs, labels)."


def metrics_of(loss: Loss, outputs: Any, batch: Batch, rows: int) -> Metrics:
    """Returns the mean loss as `total_loss`, and for cross-entropy the `accuracy`. The batch's `weights` apply."""
    weights = batch.get("weights")
    if callable(loss):
        return {"total_loss": _own_loss(loss, outputs, batch, rows)}
    if not isinstance(outputs, jax.Array):
        raise ConfigError(f"LOSS={loss} needs one array from the module, not a {type(outputs).__name__}. {_OWN}")
    outputs = outputs.astype(jnp.float32)
    labels = jnp.asarray(entry_of(batch, "labels"))
    if loss == "mse":
        return {"total_loss": _mean(_squared_error(outputs, labels), weights, rows)}
    losses, is_right = _cross_entropy(outputs, labels)
    return {"total_loss": _mean(losses, weights, rows), "accuracy": _mean(is_right, weights, rows)}


def entry_of(batch: Batch, name: str) -> Any:
    if name not in batch:
        raise ConfigError(f"The batch has no entry {name!r}, but only {', '.join(batch)}. Give the data that name.")
    return batch[name]


def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns each label's loss, and whether it was predicted. A label that is no class has an infinite loss."""
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise ConfigError(
            f"LOSS=cross_entropy needs a logit for each of two or more classes, and the outputs are "
            f"{list(logits.shape)}. For regression, set LOSS=mse."
        )
    if labels.shape == logits.shape:  # Each label is a distribution over the classes.
        is_known = (labels >= 0).all(axis=-1) & (abs(labels.sum(axis=-1) - 1) < 0.01)
        losses = optax.softmax_cross_entropy(logits, labels.astype(jnp.float32))
        classes = labels.argmax(axis=-1)
    elif labels.shape in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        labels = labels.reshape(logits.shape[:-1])
        classes = labels.astype(jnp.int32)
        is_known = (classes == labels) & (classes >= 0) & (classes < logits.shape[-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(is_known, classes, 0))
    else:
        raise _mismatch("cross_entropy", logits, labels)
    return jnp.where(is_known, losses, jnp.inf), logits.argmax(axis=-1) == classes


def _squared_error(outputs: Array, labels: Array) -> Array:
    if outputs.shape not in (labels.shape, (*labels.shape, 1), labels.shape[:-1]) or outputs.size != labels.size:
        raise _mismatch("mse", outputs, labels)
    return jnp.square(outputs.reshape(labels.shape) - labels)


def _mismatch(loss: str, outputs: Array, labels: Array) -> ConfigError:
    return ConfigError(
        f"LOSS={loss} cannot score outputs of shape {list(outputs.shape)} against labels of shape "
        f"{list(labels.shape)}. Change the module's last layer. {_OWN}"
    )


def _own_loss(function: Callable[..., Any], outputs: Any, batch: Batch, rows: int) -> tuple[Any, Any]:
    signature = inspect.signature(function)
    try:
        takes_batch = list(signature.bind("outputs", "labels").arguments)[-1] == "batch"
    except TypeError:
        raise ConfigError(f"LOSS must take (outputs, labels) or (outputs, batch), not {signature}.") from None
    targets = batch if takes_batch else entry_of(batch, "labels")
    _refuse_broadcast(function, outputs, targets, batch.get("labels"))
    losses = function(outputs, targets)
    if not isinstance(losses, jax.Array) or losses.shape[:1] not in ((), (rows,)):
        raise ConfigError(f"LOSS must return an array with the losses of the {rows} examples, or their mean.")
    if rows in losses.shape[1:] and _scores_pairs(function, outputs, targets, rows):
        raise ConfigError(
            f"LOSS returns the shape {list(losses.shape)}, which pairs each example with every other. Give the outputs "
            "and the labels the same shape in it, and return a loss for each example."
        )
    weights = batch.get("weights")
    if losses.ndim:
        return _mean(losses, weights, rows)
    if weights is not None and not takes_batch:
        raise ConfigError("The batch has weights, which a mean from LOSS would ignore. Return each example's loss.")
    return losses, rows if weights is None else weights.sum()


def _refuse_broadcast(function: Callable[..., Any], outputs: Any, targets: Any, labels: Any) -> None:
    """Refuses a loss that combines outputs [B, 1] with labels [B], or the reverse, even if it returns a mean."""
    shapes = [getattr(array, "shape", ()) for array in (outputs, labels)]
    shorter, longer = sorted(shapes, key=len)
    if not shorter or longer != (*shorter, 1):
        return
    try:
        with jax.numpy_rank_promotion("raise"):
            jax.eval_shape(function, outputs, targets)
    except ValueError as error:
        if "rank_promotion" in str(error) and all(str(shape) in str(error) for shape in shapes):
            raise ConfigError(
                f"LOSS broadcasts outputs of shape {list(shapes[0])} against labels of shape {list(shapes[1])}, which "
                "pairs each example with every other. Drop the last dimension with [..., 0], or write both out."
            ) from None


def _scores_pairs(function: Callable[..., Any], outputs: Any, targets: Any, rows: int) -> bool:
    """Returns whether a later dimension of the function's result follows the batch size too."""

    def with_one_more_row(array: Any) -> Any:
        has_rows = jnp.shape(array)[:1] == (rows,)
        return jax.ShapeDtypeStruct((rows + 1, *array.shape[1:]), array.dtype) if has_rows else array

    with contextlib.suppress(TypeError, ValueError):  # The function may work for one batch size only.
        larger = jax.eval_shape(function, *jax.tree.map(with_one_more_row, (outputs, targets)))
        return larger.shape[1:] != jax.eval_shape(function, outputs, targets).shape[1:]
    return False


def _mean(values: Array, weights: Any, rows: int) -> tuple[Any, Any]:
    """Returns the weighted mean and the total weight. What has the weight 0 adds nothing, even if it is infinite."""
    if weights is None:
        return values.mean(dtype=jnp.float32), rows
    if weights.shape != values.shape[: weights.ndim]:
        raise ConfigError(
            f"The batch's weights have the shape {list(weights.shape)}, and its losses {list(values.shape)}. Give one "
            "weight for each example or for each loss."
        )
    values = values.reshape(*weights.shape, -1).mean(axis=-1, dtype=jnp.float32)
    total = weights.sum(dtype=jnp.float32)
    return (jnp.where(weights != 0, values, 0) * weights).sum() / jnp.where(total > 0, total, 1), total

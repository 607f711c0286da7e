"""The balance loss and the load of dropless experts, from the routings that their layers report.

The loss is E·Σ F·P over the E experts, as in Transformers. F is the share of tokens that chose an expert, and P is its
mean probability. Both means are over all layers and unpadded tokens, so no layer or microbatch can compute it alone.
"""

import contextlib
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rebec.layers import context
from rebec.layers.context import Notes, Routings
from rebec.layers.weights import Weight

ROUTER_WITH_LOSS = "router_with_loss"  # The mark, in `WeightHParams.collections`, of a router that has a balance loss.


def is_in_loss(weights: Mapping[str, Weight]) -> bool:
    """Returns whether the model that has these weights has a balance loss."""
    return any(ROUTER_WITH_LOSS in (weight.hparams.collections or ()) for weight in weights.values())


@contextlib.contextmanager
def collecting() -> Iterator[Routings]:
    """Yields the routings of a model that runs in the body. The model then leaves the balance loss to the caller."""
    notes = Notes([], {}, {})
    with context.enter(trainer_notes=notes):
        yield notes.routings


def settle(notes: Notes, has_loss: bool = True) -> None:
    """Replaces the routings in `notes` with their balance loss, or passes them to the trainer if it collects them."""
    routings = dict(notes.routings)
    notes.routings.clear()
    if not has_loss:
        routings = {path: routing._replace(probabilities=None) for path, routing in routings.items()}
    trainer_notes = context.current().trainer_notes
    if trainer_notes is not None:
        trainer_notes.add_routings(routings)
    elif any(routing.probabilities is not None for routing in routings.values()):
        notes.aux_losses.append(loss(routings, routings))


def loss(part: Routings, whole: Routings) -> Float[Array, ""]:
    """Returns what the tokens of `part` add to the balance loss of a batch whose routings are `whole`.

    F has no gradient, so once it is known, the loss and its gradient are sums over the parts of the batch. Layers are
    pooled with those that have as many experts.
    """
    total = jnp.float32(0)
    for experts in sorted({routing.choices.shape[-1] for routing in whole.values()}):
        paths = [path for path, routing in whole.items() if routing.choices.shape[-1] == experts]
        tokens = jnp.maximum(sum(whole[path].tokens.sum() for path in paths), 1)
        share_E = sum(whole[path].choices.reshape(-1, experts).sum(axis=0) for path in paths) / tokens
        for probabilities in jax.tree.leaves([part[path].probabilities for path in paths]):
            total += experts * jnp.sum(share_E * probabilities) / tokens
    return total


def loads(routings: Routings, weights: Mapping[str, Weight]) -> dict[str, Float[Array, ""]]:
    """Returns the tokens of each layer's busiest and idlest expert, as multiples of an even share, by metric name.

    A layer has the name that it would have in an unrolled stack.
    """
    metrics = {}
    for path, routing in routings.items():
        choices = routing.choices.reshape(-1, routing.choices.shape[-1])
        load = choices / jnp.maximum(choices.mean(axis=1, keepdims=True), 1e-9)
        highest, lowest = load.max(axis=1), load.min(axis=1)
        for index, router in enumerate(weights[path].unrolled_paths):
            metrics[f"summaries/{router}/max_load"] = highest[index]
            metrics[f"summaries/{router}/min_load"] = lowest[index]
    return metrics

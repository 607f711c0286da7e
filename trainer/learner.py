"""The learner: from gradients to new weights, by way of clipping, the optimizer and a check for bad steps."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from rebec.layers.config import Configurable
from rebec.layers.errors import ConfigError
from rebec.layers.hints import Amount, Lacking
from rebec.layers.weights import Weight
from rebec.trainer.optimizers import BaseOptimizer

Arrays = dict[str, Array]  # By path.


class Learner(Configurable):
    optimizer: BaseOptimizer | None = None
    loss_name: str | None = None  # The model's metric to minimise.
    check_valid_step: bool = True
    enable_skip_step_on_gradient_anomalies: bool = True
    skip_step_gradient_norm_value: Amount = 0.0
    vectorize_on_repeat_prefix: bool = True  # Updates each layer of a stacked weight as if it stood alone.
    # Patterns for whole paths, such as "params/lm/softmax/.*": the weights to freeze, or the only ones to train.
    bprop_variable_exclusion: str | Sequence[str] = ()
    bprop_variable_inclusion: str | Sequence[str] = ()
    grad_norm_individual_vars: bool = False
    var_norm_individual_vars: Annotated[Any, Lacking("measure exported weights")] = False
    # In Pax these only shape its saved optimizer state and its summaries.
    repeat_prefix_sep: str = "#"
    force_repeat_prefix_structure: bool = False
    keep_optimizer_state_for_excluded_vars: bool = False
    grad_norm_summary: bool = True
    var_norm_summary: bool = True

    def __post_init__(self) -> None:
        if self.optimizer is None or self.loss_name is None:
            raise ConfigError("The learner needs an optimizer and a loss_name. set_default_adam(task, ...) sets both.")
        if not isinstance(self.optimizer, BaseOptimizer):
            raise ConfigError("The learner's optimizer must be a BaseOptimizer. Give one of Optax's in OPTIMIZER.")
        if self.bprop_variable_exclusion and self.bprop_variable_inclusion:
            raise ConfigError("Set only one of bprop_variable_exclusion and bprop_variable_inclusion.")

    def trained(self, weights: Mapping[str, Weight], freeze: str | Sequence[str] = ()) -> dict[str, Weight]:
        """The weights that are not frozen, either by Pax's two fields or by FREEZE."""
        patterns = self.bprop_variable_inclusion or self.bprop_variable_exclusion
        named = _matching(patterns, [f"params/{path}" for path in weights], re.fullmatch, "matches no whole path")
        trains_named, frozen = bool(self.bprop_variable_inclusion), _frozen(weights, freeze)
        return {
            path: weight
            for path, weight in weights.items()
            if weight.trainable and (f"params/{path}" in named) == trains_named and path not in frozen
        }

    def transformation(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        assert self.optimizer is not None
        optimizer = self.optimizer.transformation(weights)
        return _per_layer(optimizer, weights) if self.vectorize_on_repeat_prefix else optimizer

    def update(
        self, weights: Mapping[str, Weight], params: Arrays, grads: Arrays, state: optax.OptState
    ) -> tuple[Arrays, optax.OptState, Arrays]:
        """Returns the new weights, the new state, and figures to log. A skipped step changes neither of the first."""
        assert self.optimizer is not None
        grads = jax.tree.map(jnp.float32, grads)
        squares = {path: jnp.square(grad).sum() for path, grad in grads.items()}
        norm = jnp.sqrt(sum(squares.values()))
        if limit := self.optimizer.clip_gradient_norm_to_value:
            grads = {path: grad * jnp.minimum(1, limit / norm) for path, grad in grads.items()}
        if limit := self.optimizer.clip_gradient_single_norm_to_value:
            grads = {path: grad * jnp.minimum(1, limit / jnp.sqrt(squares[path])) for path, grad in grads.items()}
        updates, new_state = self.transformation(weights).update(grads, state, params)

        skips = self.check_valid_step and self.enable_skip_step_on_gradient_anomalies
        is_taken = norm < (self.skip_step_gradient_norm_value or jnp.inf) if skips else jnp.bool(True)
        params, state = optax.tree.where(is_taken, (optax.apply_updates(params, updates), new_state), (params, state))
        figures = {"grad_norm": norm, "skipped": ~is_taken}
        if self.grad_norm_individual_vars:
            figures |= {f"grad_norm/{path}": jnp.sqrt(square) for path, square in squares.items()}
        return params, state, figures


def _matching(patterns: str | Sequence[str], names: Sequence[str], match: Callable[..., Any], fault: str) -> set[str]:
    """The names that any of the patterns matches. Each must match some."""
    named: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) and patterns else patterns:
        try:
            matches = {name for name in names if match(pattern, name)}
        except re.error as error:
            raise ConfigError(
                f"The pattern {pattern!r} is not a regular expression: {error}. Any text is written .*"
            ) from None
        if not matches:
            raise ConfigError(f"The pattern {pattern!r} {fault}, such as {max(names)}. `rebec show` lists the weights.")
        named |= matches
    return named


def _frozen(weights: Mapping[str, Weight], patterns: str | Sequence[str]) -> set[str]:
    """A stacked weight goes by its own path, or by those that its layers would have in an unrolled model."""
    names = [name for path, weight in weights.items() for name in (path, *weight.unrolled_paths)]
    named = _matching(patterns, names, re.search, "in FREEZE is found in no weight's path")
    frozen = {path for path, weight in weights.items() if named.intersection(weight.unrolled_paths)}
    if partly := sorted(path for path in frozen if not named.issuperset(weights[path].unrolled_paths)):
        raise ConfigError(
            f"FREEZE names only some of the layers that are stacked in {partly[0]}. Name all or none of them, or "
            "unroll the model: USE_REPEATED_LAYER=False, and no pipeline."
        )
    return frozen | named.intersection(weights)


def _per_layer(optimizer: optax.GradientTransformation, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
    """Runs the optimizer on each slice of stacked weights, so that stacking layers does not change their updates."""
    groups: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        groups.setdefault("x".join(map(str, weight.stack_shape)) or "unstacked", {})[path] = weight

    def over_slices(fn: Any, group: dict[str, Weight]) -> Any:
        for _ in next(iter(group.values())).stack:
            fn = jax.vmap(fn)
        return fn

    def part(arrays: Any, group: dict[str, Weight]) -> Arrays:
        return {path: arrays[path] for path in group}

    def init(params: Any) -> Any:
        # In float32, whatever the weights are stored in.
        params = jax.tree.map(jnp.float32, params)
        return {name: over_slices(optimizer.init, group)(part(params, group)) for name, group in groups.items()}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, new_state = {}, {}
        for name, group in groups.items():
            run = over_slices(optimizer.update, group)
            some, new_state[name] = run(part(grads, group), state[name], part(params, group))
            updates.update(some)
        return updates, new_state

    return optax.GradientTransformation(init, update)

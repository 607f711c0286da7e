"""The learner: from gradients to new weights, by way of clipping, the optimizer and a check for bad steps."""

import re
from collections.abc import Mapping, Sequence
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
        if self.bprop_variable_exclusion and self.bprop_variable_inclusion:
            raise ConfigError("Set only one of bprop_variable_exclusion and bprop_variable_inclusion.")

    def trained(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """The weights that are not frozen."""
        patterns = self.bprop_variable_inclusion or self.bprop_variable_exclusion
        named: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) and patterns else patterns:
            try:
                matches = {path for path in weights if re.fullmatch(pattern, f"params/{path}")}
            except re.error as error:
                raise ConfigError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
            if not matches:
                raise ConfigError(f"The pattern {pattern!r} matches no whole path, such as params/{min(weights)}.")
            named |= matches
        trains_named = bool(self.bprop_variable_inclusion)
        return {path: w for path, w in weights.items() if w.trainable and (path in named) == trains_named}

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

"""Calls an NNX module in a mode, with its variables in Linen's form.

The module is built anew for each trace, and then given the stored values. The compiler drops its initializers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx, traverse_util
from flax.typing import VariableDict

from rebec.core.errors import ConfigError
from rebec.layers import variables as flat_variables
from rebec.layers.flax_modules.linen_calls import SOWN
from rebec.layers.flax_modules.modes import Mode
from rebec.layers.weights import fold_in, name_hash


def rngs(mode: Mode) -> nnx.Rngs:
    """Returns the `nnx.Rngs` for a module: a "dropout" stream, and a default stream for everything else."""
    return nnx.Rngs(mode.stream("params"), dropout=mode.stream("dropout"))


def call(
    module: Any, variables: VariableDict | None, inputs: Any, mode: Mode, held: Sequence[tuple[Any, str]]
) -> tuple[Any, VariableDict]:
    """Returns the module's outputs, and its new state and sown values.

    If `variables` is None, it returns the outputs and the initial variables instead. `held` has the modules that keep
    a flag as their config set it, each with that flag.
    """
    if not isinstance(module, nnx.Module):
        raise ConfigError(f"MODEL must be the config of a Linen or NNX module, and gives a {type(module).__name__}.")
    initial = {key: leaf for key, leaf in _variables(module).items() if key[0] not in SOWN}
    if variables is None:
        boxed = traverse_util.unflatten_dict({_as_text(key): _boxed(leaf) for key, leaf in initial.items()})
    else:
        stored = flat_variables.by_path(variables)
        values = {key: stored[flat_variables.path_of(key[1:])] for key in initial}
        for key, (layer, name) in _bare_arrays(module).items():
            object.__setattr__(layer, name, values.pop(key))
        nnx.update(module, traverse_util.unflatten_dict({key[1:]: value for key, value in values.items()}))
    _switch(module, mode, held)
    _enter(module, mode)
    call_time_rngs = rngs(mode._replace(key=fold_in(mode.key, name_hash("call"))))
    outputs = module(inputs, **mode.arguments_for(module, rngs=call_time_rngs))
    if variables is None:
        return outputs, boxed
    updated = {_as_text(key): _value(leaf) for key, leaf in _variables(module).items() if key[0] != "params"}
    return outputs, traverse_util.unflatten_dict(updated)


def _variables(module: nnx.Module) -> dict[tuple[Any, ...], Any]:
    """Returns the module's variables and bare arrays, by collection and names. Its random streams are left out."""
    leaves: dict[tuple[Any, ...], Any] = {}
    for names, leaf in nnx.to_flat_state(nnx.state(module)):
        if isinstance(leaf, nnx.Param):
            leaves["params", *names] = leaf
        elif isinstance(leaf, nnx.Intermediate):
            leaves["losses" if names[-1] == "losses" else "intermediates", *names] = leaf
        elif isinstance(leaf, nnx.Variable) and not isinstance(leaf, nnx.RngState):
            leaves[type(leaf).__name__, *names] = leaf
    for key, (layer, name) in _bare_arrays(module).items():
        leaves[key] = getattr(layer, name)
    return {key: leaf for key, leaf in leaves.items() if _value(leaf) is not None}


def _bare_arrays(module: nnx.Module) -> dict[tuple[Any, ...], tuple[nnx.Module, str]]:
    """Returns the module and attribute name of each JAX array that is not in an `nnx.Variable`, by path.

    In a trace, `nnx.state` misses those arrays.
    """
    return {
        ("arrays", *names, name): (layer, name)
        for names, layer in nnx.iter_modules(module)
        for name, value in vars(layer).items()
        if isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    }


def _as_text(key: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(str, key))


def _value(leaf: Any) -> Any:
    value = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
    return jnp.asarray(value) if isinstance(value, int | float | np.ndarray) else value


def _boxed(leaf: Any) -> Any:
    """Returns a variable's value with its sharding annotation, if it has one. Logical names stay as they are."""
    if not isinstance(leaf, nnx.Variable):
        return _value(leaf)
    with nn.logical_axis_rules(()):
        spec = nnx.get_partition_spec(leaf).get_value()
    return nn.Partitioned(_value(leaf), tuple(spec)) if spec else _value(leaf)


def _switch(module: nnx.Module, mode: Mode, held: Sequence[tuple[Any, str]]) -> None:
    """Calls the module's `train` or `eval`. In training, the flags that are `held` stay as they were built."""
    kept = [
        (layer, flag, vars(layer)[flag])
        for holder, flag in held
        if mode.is_training and isinstance(holder, nnx.Module)
        for _, layer in nnx.iter_modules(holder)
        if vars(layer).get(flag) is not None
    ]
    switch: Callable[[nnx.Module], None] = getattr(type(module), "train" if mode.is_training else "eval")
    switch(module)
    for layer, flag, value in kept:
        setattr(layer, flag, value)


def _enter(module: nnx.Module, mode: Mode) -> None:
    """Reseeds the module's streams, makes dropout use a key per row, and keeps an evaluation in its mode."""
    for names, leaf in nnx.iter_graph(module):
        if not isinstance(leaf, nnx.RngKey):
            continue
        key = fold_in(mode.stream(leaf.tag), name_hash(flat_variables.path_of(names)))
        leaf.set_value(jax.random.split(key, leaf.shape) if leaf.shape else key)

    class Dropout(nnx.Dropout):
        def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> jax.Array:
            source = self.rngs if rngs is None else rngs
            stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
            is_off = self.deterministic if deterministic is None else deterministic
            if self.rate:
                mode.layers_train.append(not is_off)
            if is_off or not mode.is_training:
                return inputs
            if not isinstance(stream, nnx.RngStream):
                return super().__call__(inputs, deterministic=deterministic, rngs=rngs)

            def drop(x: jax.Array, key: jax.Array) -> jax.Array:
                return nnx.Dropout.__call__(self, x, deterministic=False, rngs=key)

            return mode.drop_by_row(drop, inputs, stream(), self.broadcast_dims)

    class BatchNorm(nnx.BatchNorm):
        def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> jax.Array:
            is_off = self.use_running_average if use_running_average is None else use_running_average
            mode.layers_train.append(not is_off)
            return super().__call__(x, is_off or not mode.is_training, mask=mask)

    hooked: dict[type, type] = {nnx.Dropout: Dropout, nnx.BatchNorm: BatchNorm}
    for _, layer in nnx.iter_modules(module):
        if type(layer) in hooked:
            object.__setattr__(layer, "__class__", hooked[type(layer)])  # NNX has no hook for the calls of a layer.

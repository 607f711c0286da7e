"""Calls a Linen module for training or for evaluation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import errors
from flax import linen as nn
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict

from rebec.layers.flax_modules.modes import FLAGS, Mode

SOWN = ("losses", "metrics", "intermediates")  # The collections whose sown values are collected. They are never state.

_FLAG_OF_LAYER = {
    nn.Dropout: "deterministic",
    nn.MultiHeadDotProductAttention: "deterministic",
    nn.BatchNorm: "use_running_average",
    nn.SpectralNorm: "update_stats",
}


def call(module: nn.Module, variables: VariableDict | None, inputs: Any, mode: Mode) -> tuple[Any, VariableDict]:
    """Returns the module's outputs, and its new state and sown values.

    If `variables` is None, it returns the outputs and the initial variables instead.
    """
    arguments = mode.arguments_for(module)
    rngs = {name: mode.stream(name) for name in ("params", "dropout")}  # Linen takes other streams from "params".
    with nn.intercept_methods(functools.partial(_in_mode, mode)):
        if variables is None:
            return module.init_with_output(rngs, inputs, mutable=nn.DenyList((*SOWN, "perturbations")), **arguments)
        state = variables.keys() - {"params"}
        # Modules may tell their mode by what is mutable, so an evaluation opens only the collections that they write.
        mutable = {*SOWN, *state} if mode.is_training else set(SOWN)
        while True:
            try:
                return module.apply(variables, inputs, rngs=rngs, mutable=sorted(mutable), **arguments)
            except errors.ModifyScopeVariableError as error:
                written = {name for name in state - mutable if f'collection "{name}"' in str(error)}
                if not written:
                    raise
                mutable |= written


def _in_mode(
    mode: Mode, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], method: InterceptorContext
) -> Any:
    """Intercepts a Linen method to set flags such as `deterministic` on Flax's own layers, as `mode` asks.

    In training, a flag that the user gave is kept, and dropout gets a key for each row.
    """
    layer = method.module
    flag = next((flag for cls, flag in _FLAG_OF_LAYER.items() if isinstance(layer, cls)), None)
    if flag is None or method.method_name != "__call__":
        return call(*args, **kwargs)
    signature = inspect.signature(method.orig_method)
    if flag not in signature.parameters:
        return call(*args, **kwargs)
    bound = signature.bind_partial(*args, **kwargs)
    has_field = getattr(layer, flag, None) is not None
    if has_field and not mode.is_training:
        object.__setattr__(layer, flag, mode.flag(flag))
    if not has_field and (bound.arguments.get(flag) is None or not mode.is_training):
        bound.arguments[flag] = mode.flag(flag)

    value = getattr(layer, flag) if has_field else bound.arguments[flag]
    if getattr(layer, "rate", getattr(layer, "dropout_rate", 1)):  # At a rate of 0, the two modes are alike.
        mode.layers_train.append(bool(value) == FLAGS[flag])
    if type(layer) is not nn.Dropout or value or bound.arguments.get("rng") is not None:
        return call(*bound.args, **bound.kwargs)

    def drop(x: Any, key: Any) -> Any:
        return call(x, bound.arguments.get(flag), key)

    key = layer.make_rng(layer.rng_collection)
    return mode.drop_by_row(drop, bound.arguments["inputs"], key, layer.broadcast_dims)

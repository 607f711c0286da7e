"""Builds a Linen or NNX module from its config, with the arguments that the trainer supplies."""

import contextlib
import functools
import inspect
import sys
from typing import Any, NamedTuple, TypeVar

import jax

from rebec.core.config import Config, adopted, build_in_place
from rebec.core.config_trees import configs_in
from rebec.core.errors import ConfigError
from rebec.layers.flax_modules.modes import FLAGS, Mode

T = TypeVar("T")

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Built(NamedTuple):
    """A module, and what its config says about its mode."""

    module: Any
    held: list[tuple[Any, str]]  # Each module whose config sets a flag such as `deterministic`, with that flag.
    has_flag: bool  # Whether a config sets a flag, or the outermost module takes one.


def build(template: Config[Any], mode: Mode) -> Built:
    """Builds a Flax module from its config, passing `rngs` and flags such as `train` to constructors with them."""
    root = adopted(template)
    given = [(config, flag) for config in _configs(root) for flag in FLAGS.keys() & config.__arguments__.keys()]
    for index, config in enumerate(_configs(root)):
        name = config.cls.__name__
        unset = _unset_parameters(config)
        for flag in FLAGS.keys() & {*unset, *config.__arguments__}:
            is_left_to_parent = config is not root and flag in unset and unset[flag].default is None
            if not is_left_to_parent and (flag in unset or not mode.is_training):
                setattr(config, flag, mode.flag(flag))
        if "rngs" in config.__arguments__:
            raise ConfigError(f"Leave rngs out of the config of {name}. They come from SEED.")
        if "rngs" in unset:
            from rebec.layers.flax_modules import nnx_calls  # Only a model that uses NNX waits for its import.

            config.rngs = nnx_calls.rngs(mode._replace(key=jax.random.fold_in(mode.key, index)))
        for field, parameter in _unset_parameters(config).items():
            if parameter.default is parameter.empty:
                raise ConfigError(f"{name} needs a value for {field}. Give it one in MODEL's config.")
    nnx = sys.modules.get("flax.nnx")
    built: dict[int, object] = {}
    with nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext():  # The trainer shards the weights.
        module = built[id(root)] = build_in_place(root, built)
    parameters = inspect.signature(module.__call__).parameters if callable(module) else {}
    has_flag = bool(given or FLAGS.keys() & {*root.__arguments__, *parameters})
    return Built(module, [(built[id(config)], flag) for config, flag in given if id(config) in built], has_flag)


def with_visible_defaults(model: T) -> T:
    """Returns a copy of a model's config in which NNX modules' plain default arguments are set explicitly.

    Fiddle cannot see those defaults, so flags could not otherwise change them, nor a run record them.
    """
    model = adopted(model)
    for config in filter(_hides_its_signature, _configs(model)):
        for field, parameter in _unset_parameters(config).items():
            if field not in (*FLAGS, "rngs") and isinstance(parameter.default, int | float | str | tuple | None):
                setattr(config, field, parameter.default)
    return model


def _configs(root: object) -> list[Config[Any]]:
    """Returns the configs within `root`, without Partials, whose other arguments come from their caller."""
    return [config for config in configs_in(root) if isinstance(config, Config)]


def _hides_its_signature(config: Config[Any]) -> bool:
    """Returns whether Fiddle sees `**kwargs` in the class's constructor, as it does for every NNX module."""
    return inspect.isclass(config.cls) and config.__signature_info__.has_var_keyword


def _unset_parameters(config: Config[Any]) -> dict[str, inspect.Parameter]:
    """Returns the named parameters for which the config has no value, and refuses arguments that fit none."""
    signature = config.__signature_info__.signature
    given = set(config.__arguments__)
    if _hides_its_signature(config):
        signature = inspect.signature(functools.partial(config.cls.__init__, None))
        args = [key for key in given if isinstance(key, int)]
        kwargs = dict.fromkeys(key for key in given if isinstance(key, str))
        try:
            given = set(signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            raise ConfigError(f"{config.cls.__name__} {error}. It takes {', '.join(signature.parameters)}.") from None
    return {name: each for name, each in signature.parameters.items() if each.kind in _NAMED and name not in given}

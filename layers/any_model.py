"""A task's model may be a BaseModel or a plain Linen module. This is the one place that tells them apart."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import fiddle as fdl
from flax import linen as nn

from rebec.core.config import Config, config_fields
from rebec.layers.models import BaseModel

# What `task.model` holds before the task is built: a config, or a module that the user has built already.
ModelConfig: TypeAlias = fdl.Config[Any] | nn.Module


class LinenModel(BaseModel):
    """Gives a plain Linen module the interface of a model. It adds nothing to the paths of the module's weights."""

    module: nn.Module

    @property
    def linen_module(self) -> nn.Module:
        return self.module


class MeshFields(NamedTuple):
    """The mesh that a model's config asks for. A field is None if the config does not set it."""

    axis_names: Sequence[str] | None
    ici_shape: Sequence[int] | None
    dcn_shape: Sequence[int] | None


def as_model(module: nn.Module) -> BaseModel:
    """Returns a BaseModel as it is, and wraps any other Linen module."""
    return module if isinstance(module, BaseModel) else LinenModel(module=module)


def language_model(model: ModelConfig) -> Config[Any] | None:
    """Returns the config of the language model within a model, or None if there is none."""
    cls = fdl.get_callable(model) if isinstance(model, fdl.Config) else type(model)
    if not (isinstance(cls, type) and issubclass(cls, BaseModel)):
        cls = LinenModel
    return cls.language_model_in(_fields(model))


def mesh_fields(model: ModelConfig) -> MeshFields:
    """Returns the names and sizes of the mesh axes that a model asks for."""
    fields = _fields(model)
    return MeshFields(fields.get("mesh_axis_names"), fields.get("ici_mesh_shape"), fields.get("dcn_mesh_shape"))


def leaves_dtype_open(model: ModelConfig) -> bool:
    """Returns whether the model has the field `fprop_dtype` and nobody has set it."""
    fields = _fields(model)
    return "fprop_dtype" in fields and fields["fprop_dtype"] is None


def _fields(model: ModelConfig) -> Mapping[str, Any]:
    if isinstance(model, fdl.Buildable):
        return config_fields(model)
    if isinstance(model, nn.Module):
        return vars(model)
    return {}  # The task refuses anything else when it is built.

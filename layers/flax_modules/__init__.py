"""Makes a model of any Linen or NNX module, as `FlaxExperiment` does."""

from rebec.layers.flax_modules.model import FlaxModel

__all__ = ["FlaxModel"]

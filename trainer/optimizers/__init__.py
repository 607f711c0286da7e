"""Optimizers: from clipped gradients to changes of the weights."""

from rebec.trainer.optimizers.adafactor import ShardedAdafactor
from rebec.trainer.optimizers.adam import Adam
from rebec.trainer.optimizers.base import BaseOptimizer
from rebec.trainer.optimizers.from_optax import FromOptax
from rebec.trainer.optimizers.muon import Muon

__all__ = ["Adam", "BaseOptimizer", "FromOptax", "Muon", "ShardedAdafactor"]

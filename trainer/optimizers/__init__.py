"""The optimizers, which turn gradients into updates of the weights: Pax's own, Muon, and any of Optax's."""

from rebec.trainer.optimizers.adafactor import ShardedAdafactor
from rebec.trainer.optimizers.adam import Adam
from rebec.trainer.optimizers.base import BaseOptimizer
from rebec.trainer.optimizers.from_optax import FromOptax
from rebec.trainer.optimizers.muon import Muon
from rebec.trainer.optimizers.sgd import ShardedSgd

__all__ = ["Adam", "BaseOptimizer", "FromOptax", "Muon", "ShardedAdafactor", "ShardedSgd"]

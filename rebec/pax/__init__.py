"""What only Pax's files need: its module names, its catalogue of classes, its private methods, and a patch of JAX."""

from rebec.layers.base import CLASS_CHECKS
from rebec.pax import honoured, refused  # noqa: F401  # Importing `honoured` adds Pax's private methods.
from rebec.pax.aliases import ALIASES
from rebec.pax.importer import install

__all__ = ["ALIASES", "install"]

CLASS_CHECKS.append(refused.check_layer)

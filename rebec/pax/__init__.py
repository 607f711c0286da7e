"""What only Pax's files need: Pax's module names, its catalogue of classes, and a patch of JAX's device counts."""

from rebec.pax.aliases import ALIASES
from rebec.pax.importer import install

__all__ = ["ALIASES", "install"]

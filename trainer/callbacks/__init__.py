"""Code that watches a run and may stop it: the interface, and one file for each callback that Rebec ships."""

from rebec.trainer.callbacks.base import Callback, Metrics, Run

__all__ = ["Callback", "Metrics", "Run"]

"""Changes that can be applied to any of the lab's experiments."""

from fiddle import selectors

from rebec import layers


def cap_logits(task, cap=30.0):
    """Caps the logits of every attention layer."""
    selectors.select(task, layers.DotProductAttention).set(atten_logit_cap=cap)

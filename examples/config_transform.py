"""Your own config transform: it gives the layers of any transformer RMSNorm and a cap on their attention logits.

rebec --exp=TinyLm --fiddler='examples/config_transform.py:modernize(logit_cap=30)'
"""

from fiddle import selectors

from rebec import Config, layers


def modernize(task, logit_cap=50.0):
    """Edits the task in place. A selector finds each config of a class, however the layers are stacked."""
    selectors.select(task, layers.Transformer).set(ln_tpl=Config(layers.RmsNorm))
    selectors.select(task, layers.TransformerFeedForward).set(ln_tpl=Config(layers.RmsNorm))
    selectors.select(task, layers.DotProductAttention).set(atten_logit_cap=logit_cap)

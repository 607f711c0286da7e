"""The families of open models that Rebec imports and exports. Each has one file here, and one entry in the table."""

from rebec.experiments.families import bert, distilbert, gpt2, llama, roberta, xlm_roberta

FAMILIES = (
    gpt2.FAMILY,
    llama.FAMILY,
    bert.FAMILY,
    roberta.FAMILY,
    xlm_roberta.FAMILY,
    distilbert.FAMILY,
)

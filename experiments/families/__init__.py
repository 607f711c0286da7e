"""The families of open models that Rebec imports and exports. Each has one file here, and one entry in the table."""

from rebec.experiments.families import gpt2, llama

FAMILIES = (
    gpt2.FAMILY,
    llama.FAMILY,
)

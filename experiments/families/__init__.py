"""The families of open models that Rebec imports and exports. Each has one file here, and one entry in the table."""

from rebec.experiments.families import (
    bert,
    distilbert,
    gemma2,
    gemma3,
    gpt2,
    llama,
    mistral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    roberta,
    smollm3,
    xlm_roberta,
)

FAMILIES = (
    gpt2.FAMILY,
    llama.FAMILY,
    mistral.FAMILY,
    mistral.MINISTRAL,
    qwen2.FAMILY,
    qwen3.FAMILY,
    olmo2.FAMILY,
    olmo3.FAMILY,
    gemma2.FAMILY,
    gemma3.FAMILY,
    phi3.FAMILY,
    smollm3.FAMILY,
    bert.FAMILY,
    roberta.FAMILY,
    xlm_roberta.FAMILY,
    distilbert.FAMILY,
)

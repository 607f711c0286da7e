"""Saves a tiny random Llama with the byte tokenizer, for rehearsals that need no Hub.

python benchmarks/toy_model.py FOLDER
"""

import sys
from pathlib import Path

import transformers

from rebec.data import tokenizers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def main(folder):
    tokenizer = tokenizers.load("bytes")
    ids = {"vocab_size": tokenizer.vocab_size, "bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **ids, initializer_range=0.2)).save_pretrained(
        folder
    )
    for name, content in tokenizer.files_for_export("llama").items():
        Path(folder, name).write_bytes(content)


if __name__ == "__main__":
    main(sys.argv[1])

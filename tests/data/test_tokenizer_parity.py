"""For each layout of a tokenizer's files, Rebec gives Transformers' ids, and so do a run's copy and an export."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from data_files import CHATML, sentencepiece_model, tokens_of, write

from rebec.data import chat, tokenizers
from rebec.inference import prompts
from rebec.layers.models import DecodingTask

pytestmark = pytest.mark.slow

CORPUS = "".join(f"{n} Times {n % 7} is {n * (n % 7)}, said the user's café.\n\n" for n in range(80))
TEXTS = [CORPUS[:99], "  two  spaces\r\n\tand 日本語 ", "<|im_start|>user\nHi<|im_end|> the</s>user <s> is", ""]
CHAT = [{"role": "user", "content": "3 Times 4"}, {"role": "assistant", "content": "is 12."}]
MARKERS = ["<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def auto_tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer


def save(name, content):
    write(f"t/{name}", json.dumps(content))


def save_merges():
    """Writes a vocab.json and its merges, and returns the number of ids."""
    import tokenizers as library

    tokenizer = library.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    tokenizer.train_from_iterator([CORPUS], vocab_size=300, special_tokens=special, show_progress=False)
    tokenizer.save_model("t")
    return tokenizer.get_vocab_size()


def save_words():
    letters = sorted(set(CORPUS.lower() + "T") - set(" \n"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "times", "the", *letters, *(f"##{x}" for x in letters)]
    write("t/vocab.txt", "\n".join(words) + "\n")
    return len(words)


def save_bpe_model():
    options = {"byte_fallback": True, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    sentencepiece_model("t/tokenizer.model", CORPUS, vocab_size=310, **options)
    return 310


def save_unigram_model():
    sentencepiece_model("t/sentencepiece.bpe.model", CORPUS, model_type="unigram", vocab_size=36)
    return 38


def as_json(save_vocabulary):
    """Returns a function that saves the same vocabulary as a tokenizer.json."""

    def converted():
        from transformers import GPT2Tokenizer, LlamaTokenizer

        size = save_vocabulary()
        cls = GPT2Tokenizer if save_vocabulary is save_merges else LlamaTokenizer
        description = cls.from_pretrained("t", legacy=True).backend_tokenizer.to_str()
        for file in Path("t").iterdir():
            file.unlink()
        write("t/tokenizer.json", description)
        return size

    return converted


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
# For each layout: what writes the vocabulary, the model's type, and the tokenizer's settings.
LAYOUTS = {
    "vocab_txt": (save_words, "bert", {}),
    "cased_vocab_txt": (save_words, "distilbert", {"do_lower_case": False}),
    "merges": (save_merges, "gpt2", {}),
    "merges_with_a_space": (save_merges, "roberta", {"add_prefix_space": True}),
    "merges_of_qwen": (save_merges, "qwen2", {}),
    "json": (as_json(save_merges), "llama", {"tokenizer_class": "GPT2Tokenizer"}),
    "json_not_legacy": (as_json(save_bpe_model), "llama", LLAMA | {"legacy": False}),
    "json_as_it_is": (as_json(save_bpe_model), "mistral", LLAMA | {"eos_token": "</s>"}),
    "sentencepiece": (save_bpe_model, "llama", LLAMA | {"legacy": True}),
    "sentencepiece_not_legacy": (save_bpe_model, "llama", LLAMA | {"legacy": False}),
    "unigram": (save_unigram_model, "xlm-roberta", {}),
}


def lay_out(layout, listed_in="added_tokens_decoder"):
    """Writes the folder `t`, with two tokens that only the settings list, and returns the model's type."""
    os.mkdir("t")
    save_vocabulary, model_type, settings = LAYOUTS[layout]
    added = dict(enumerate(MARKERS, save_vocabulary()))
    templates = [{"name": "tool_use", "template": "Tools"}, {"name": "default", "template": CHATML}]
    if listed_in == "added_tokens.json":
        save(listed_in, {text: index for index, text in added.items()})
    else:
        settings = settings | {listed_in: {index: {"content": text, "special": True} for index, text in added.items()}}
    save("tokenizer_config.json", settings | {"chat_template": templates})
    save("config.json", {"model_type": model_type})
    return model_type


def their_ids(tokenizer):
    texts = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
    chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return (
        texts,
        chat_ids,
        tokenizer(TEXTS[0]).input_ids,
        tokenizer(*TEXTS[:2], truncation=True, max_length=19).input_ids,
    )


def our_ids(tokenizer):
    texts = [tokenizer.encode(text).tolist() for text in TEXTS]
    framed = tokenizer.for_encoder(TEXTS[0]), tokenizer.for_encoder(*TEXTS[:2], max_length=19)
    return texts, chat.encode_prompt(tokenizer, CHAT).tolist(), *(each.ids.tolist() for each in framed)


@pytest.mark.parametrize("listed_in", ["added_tokens_decoder", "added_tokens.json"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ids_are_transformers(auto_tokenizer, layout, listed_in):
    model_type = lay_out(layout, listed_in)
    expected = their_ids(auto_tokenizer.from_pretrained("t"))
    tokenizer = tokenizers.load("t")
    assert our_ids(tokenizer) == expected

    for name, content in tokenizer.files.items():
        write(f"copy/{name}", content)
    copy = tokenizers.load(f"copy/{tokenizer.main_file}")
    assert (our_ids(copy), copy.fingerprint) == (expected, tokenizer.fingerprint)

    for exported_as in {model_type, "qwen2"}:  # For Qwen2, Transformers tries to choose the class itself.
        for name, content in copy.files_for_export(exported_as).items():
            write(f"out/{name}", content)
        write("out/config.json", json.dumps({"model_type": exported_as}))
        assert their_ids(auto_tokenizer.from_pretrained("out")) == our_ids(tokenizers.load("out")) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_reads_a_long_document_as_transformers_does(auto_tokenizer, layout):
    lay_out(layout)
    text = CORPUS * 22 + "".join(CORPUS.split()) * 28
    expected = auto_tokenizer.from_pretrained("t")(text, add_special_tokens=False).input_ids
    assert tokens_of(write("a.txt", text), tokenizer="t")[:-1] == expected


@pytest.mark.parametrize("layout", ["vocab_txt", "merges", "sentencepiece_not_legacy"])
def test_extra_tokens_get_the_ids_of_add_tokens(auto_tokenizer, layout):
    lay_out(layout)
    theirs = auto_tokenizer.from_pretrained("t")
    theirs.add_tokens(extra := ["<tool>", "Zebra", "</tool>"])
    ours = tokenizers.load(tokenizers.amended("t", extra))
    text = "the<tool> Zebra is zebra</tool> 4"
    assert ours.encode(text).tolist() == theirs(text, add_special_tokens=False).input_ids
    assert ours.vocab_size == len(theirs)


@pytest.mark.parametrize("layout", ["vocab_txt", "merges_with_a_space", "unigram"])
def test_a_prompt_with_masks_has_the_ids_of_transformers(auto_tokenizer, layout):
    lay_out(layout)
    theirs, ours = auto_tokenizer.from_pretrained("t"), tokenizers.load("t")
    model = SimpleNamespace(
        decoding_task=DecodingTask.FILL_MASKS, mask_token_id=ours.mask_id, reads_frames=True, vocab_limit=None
    )
    prompt = "3 [MASK] 4 is[MASK]."
    own_prompt = prompt.replace("[MASK]", theirs.mask_token)
    for text in (prompt, own_prompt):
        assert prompts.Prompter(model, ours, 99).encode(text, "The prompt").ids == theirs(own_prompt).input_ids

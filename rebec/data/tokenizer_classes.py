"""Transformers' classes of tokenizers, and how each of them splits text.

Such a class takes only the pieces and their merges from a tokenizer's files. The rest is fixed in the class, or follows
tokenizer_config.json, whatever the tokenizer.json says. Only the class `PLAIN` takes a tokenizer.json as it is.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rebec.data import framing, sentencepieces
from rebec.data.added_tokens import Description, pieces_of

PLAIN = "PreTrainedTokenizer"  # Names of classes are compared without their ending "Fast".


class Source(NamedTuple):
    """What a class is built from."""

    file: Description  # The tokenizer.json, or as much of one as the older files give.
    settings: Mapping[str, Any]  # The content of tokenizer_config.json.
    tokens: Mapping[str, str]  # The special token for each role.

    def bpe(self, **options: object) -> dict[str, object]:
        model = self.file["model"]
        return {"type": "BPE", "vocab": pieces_of(self.file), "merges": model.get("merges", []), **options}


class Class(NamedTuple):
    """One class of Transformers."""

    build: Callable[[Source], Description]
    tokens: Mapping[str, str]  # The special token for each role that the settings do not give.
    # Makes the frame from the ids of `frame_roles`. With None, the files give the frame.
    frame: Callable[..., framing.Frame] | None = None
    frame_roles: tuple[str, ...] = ()


def _byte_level(source: Source, **options: bool) -> dict[str, object]:
    adds_a_space = bool(source.settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": adds_a_space, "trim_offsets": True, "use_regex": True, **options}


def _gpt2(source: Source) -> Description:
    return {"model": source.bpe(), "pre_tokenizer": _byte_level(source), "decoder": _byte_level(source)}


def _gpt_neox(source: Source) -> Description:
    return _gpt2(source) | {"normalizer": {"type": "NFC"}}


def _qwen(source: Source, has_marks_in_words: bool = False) -> Description:
    letter = r"[\p{L}\p{M}]" if has_marks_in_words else r"\p{L}"
    symbol = r"[^\s\p{L}\p{M}\p{N}]" if has_marks_in_words else r"[^\s\p{L}\p{N}]"
    suffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    kinds = (suffix, rf"[^\r\n\p{{L}}\p{{N}}]?{letter}+", r"\p{N}", rf" ?{symbol}+[\r\n]*")
    pattern = "|".join((*kinds, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [words, _byte_level(source, use_regex=False)]
    return _gpt_neox(source) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(source: Source) -> Description:
    adds_a_space = source.settings.get("add_prefix_space") is not False
    where = "always" if source.settings.get("legacy") else "first"
    return {
        "model": source.bpe(fuse_unk=True, byte_fallback=True),
        "pre_tokenizer": sentencepieces.metaspace(where if adds_a_space else "never", splits=False),
        "decoder": sentencepieces.decoder(adds_a_space),
    }


def _gemma(source: Source) -> Description:
    words = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    return {
        "model": source.bpe(fuse_unk=True, byte_fallback=True, unk_token=source.tokens["unk_token"]),
        "normalizer": sentencepieces.replace({"String": " "}, sentencepieces.SPACE),
        "pre_tokenizer": words,
        "decoder": sentencepieces.decoder(strips_a_space=False),
    }


def _bert(source: Source) -> Description:
    options = {"unk_token": source.tokens["unk_token"], "max_input_chars_per_word": 100}
    return {
        "model": {"type": "WordPiece", "vocab": pieces_of(source.file), "continuing_subword_prefix": "##", **options},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": source.settings.get("tokenize_chinese_chars", True),
            "strip_accents": source.settings.get("strip_accents"),
            "lowercase": source.settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(source: Source, unknown_id: int, adds_a_space: bool) -> Description:
    normalizer = source.file.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    spaces = sentencepieces.metaspace("always" if adds_a_space else "never")
    return {
        "model": {"type": "Unigram", "vocab": source.file["model"]["vocab"], "unk_id": unknown_id},
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "decoder": spaces,
    }


def _xlm_roberta(source: Source) -> Description:
    return _unigram(source, unknown_id=3, adds_a_space=source.settings.get("add_prefix_space", True))


def _t5(source: Source) -> Description:
    return _unigram(source, unknown_id=2, adds_a_space=True)


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": text for role, text in tokens.items()}


_END = "<|endoftext|>"
_QWEN_TOKENS = _roles(eos=_END, unk=_END, pad=_END)
_ROBERTA_TOKENS = _roles(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_BERT_TOKENS = _roles(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")

CLASSES = {
    "BertTokenizer": Class(_bert, _BERT_TOKENS, framing.bert, ("cls_token", "sep_token")),
    "GemmaTokenizer": Class(_gemma, _roles(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")),
    "GPT2Tokenizer": Class(_gpt2, _roles(bos=_END, eos=_END, unk=_END)),
    "GPTNeoXTokenizer": Class(_gpt_neox, _roles(bos=_END, eos=_END, unk=_END, pad="<|padding|>")),
    "LlamaTokenizer": Class(_llama, _roles(bos="<s>", eos="</s>", unk="<unk>")),
    "Qwen2Tokenizer": Class(_qwen, _QWEN_TOKENS),
    "Qwen3_5Tokenizer": Class(functools.partial(_qwen, has_marks_in_words=True), _QWEN_TOKENS),
    "RobertaTokenizer": Class(_gpt2, _ROBERTA_TOKENS, framing.roberta, ("cls_token", "sep_token")),
    "T5Tokenizer": Class(_t5, _roles(eos="</s>", unk="<unk>", pad="<pad>"), framing.t5, ("eos_token",)),
    "XLMRobertaTokenizer": Class(_xlm_roberta, _ROBERTA_TOKENS, framing.roberta, ("bos_token", "eos_token")),
}

_SAME_AS = {
    "TokenizersBackend": PLAIN,
    "PythonBackend": PLAIN,
    "BloomTokenizer": PLAIN,
    "DistilBertTokenizer": "BertTokenizer",
    "ElectraTokenizer": "BertTokenizer",
    "MobileBertTokenizer": "BertTokenizer",
    "BartTokenizer": "RobertaTokenizer",
    "LongformerTokenizer": "RobertaTokenizer",
    "CodeGenTokenizer": "GPT2Tokenizer",
    "MT5Tokenizer": "T5Tokenizer",
}

# The class for each `model_type` of config.json, which serves if the settings name no class.
_MODEL_TYPES = {
    "AlbertTokenizer": "albert",
    "BertTokenizer": "bert distilbert electra ernie megatron-bert mobilebert nomic_bert",
    "CamembertTokenizer": "camembert",
    "DebertaTokenizer": "deberta",
    "DebertaV2Tokenizer": "deberta-v2",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv",
    "MPNetTokenizer": "mpnet",
    "Qwen2Tokenizer": "qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
    "RobertaTokenizer": "bart longformer roberta",
    "T5Tokenizer": "mt5 t5",
    "XLMRobertaTokenizer": "xlm-roberta",
    "XLNetTokenizer": "xlnet",
    PLAIN: "ernie4_5 ernie4_5_moe glm glm4 glm4_moe gpt_bigcode granite granitemoe granitemoehybrid internlm2 jamba "
    "minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert nemotron olmo2 olmo3 phi3 phimoe stablelm",
}
_CLASS_OF_MODEL = {kind: name for name, kinds in _MODEL_TYPES.items() for kind in kinds.split()}
# For these, as for all whose class is PLAIN, Transformers overrules the class that the settings name.
_OVERRULING = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def chosen(settings: Mapping[str, Any], model: Mapping[str, Any], is_byte_level: bool) -> str | None:
    """Returns the class that AutoTokenizer takes, or None if neither the settings nor config.json bear on that."""
    named = (settings.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    model_type = model.get("model_type", "")
    of_model = _CLASS_OF_MODEL.get(model_type)
    is_overruled = of_model == PLAIN or model_type in _OVERRULING
    if is_overruled and not (named and "auto_map" in settings):
        return of_model
    if named == "LlamaTokenizer" and is_byte_level:
        return PLAIN
    return _SAME_AS.get(named, named) or of_model or (PLAIN if model_type else None)


def as_it_is(own_class: str | None, model_type: str) -> dict[str, object]:
    """Returns settings with which AutoTokenizer keeps the ids of a tokenizer.json that `own_class` has built."""
    settings: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if model_type in _OVERRULING and own_class != _CLASS_OF_MODEL[model_type]:
        settings["auto_map"] = {"AutoTokenizer": []}  # Only this entry stops Transformers from overruling the class.
    return settings

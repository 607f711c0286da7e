"""What the families that descend from Llama share: most entries of config.json, and most tensors."""

from collections.abc import Callable
from typing import Any

from rebec.experiments.open_models import rotary, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs, activation_name
from rebec.experiments.open_models.rotary import FULL, SLIDING
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.layers import patterns

_MOST_LAYERS = 9_999  # NUM_LAYERS has the same limit.


def with_defaults(config: ConfigJson, **defaults: object) -> ConfigJson:
    """Returns the config with a family's defaults for the entries that are missing.

    An entry that is null stays null, which may mean something else, such as no window.
    """
    return ConfigJson(config.source, {**defaults, **config.entries})


def read_sizes(config: ConfigJson, activation_key: str = "hidden_act", default_activation: str = "silu") -> Knobs:
    """Returns the knobs for the sizes, the activation, the norms' epsilon and the tying of embeddings.

    The defaults are Llama's. A family with others passes its config through `with_defaults` first.
    """
    return {
        "VOCAB_SIZE": config.count("vocab_size", 32000),
        "CONTEXT_LEN": config.count("max_position_embeddings", 2048),
        "MODEL_DIMS": config.count("hidden_size", 4096),
        "HIDDEN_DIMS": config.count("intermediate_size", 11008),
        "NUM_LAYERS": num_layers(config),
        "NUM_HEADS": config.count("num_attention_heads", 32),
        "NUM_KV_HEADS": config.count("num_key_value_heads", None),
        "DIMS_PER_HEAD": config.count("head_dim", None),
        "ACTIVATION_CLS": config.activation(activation_key, default_activation),
        "NORM_EPSILON": config.number("rms_norm_eps", 1e-6),
        "SEPARATE_EMBEDDING": not config.flag("tie_word_embeddings", False),
    }


def read_config(config: ConfigJson, default_base: float = 10_000.0) -> Knobs:
    """Returns the knobs of `read_sizes`, and those of rotary positions that are alike in all layers."""
    return read_sizes(config) | rotary.read_config(config, default_base)


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json that `read_config` reads."""
    return {
        "vocab_size": knobs["VOCAB_SIZE"],
        "max_position_embeddings": knobs["CONTEXT_LEN"],
        "hidden_size": knobs["MODEL_DIMS"],
        "intermediate_size": knobs["HIDDEN_DIMS"],
        "num_hidden_layers": knobs["NUM_LAYERS"],
        "num_attention_heads": knobs["NUM_HEADS"],
        "num_key_value_heads": knobs["NUM_KV_HEADS"],
        "head_dim": knobs["DIMS_PER_HEAD"],
        "hidden_act": activation_name(knobs["ACTIVATION_CLS"]),
        "rms_norm_eps": knobs["NORM_EPSILON"],
        **rotary.write_config(knobs),
        "tie_word_embeddings": not knobs["SEPARATE_EMBEDDING"],
        "pad_token_id": None,  # Some families' defaults lie beyond a small vocabulary, and the model would not load.
    }


def num_layers(config: ConfigJson) -> int:
    """Returns the number of layers. It is checked here, since lists with an entry for each layer are built from it."""
    count = config.count("num_hidden_layers", 32)
    if count > _MOST_LAYERS:
        config.refuse("num_hidden_layers", f"It builds at most {_MOST_LAYERS:,} layers.")
    return count


def optional_number(config: ConfigJson, key: str) -> float | None:
    """Returns an entry that is either a positive number or null."""
    return None if config.get(key) is None else config.number(key, None)


def read_windows(config: ConfigJson, window: int | None, slides: Callable[[int], bool]) -> Knobs:
    """Returns SLIDING_WINDOW, with `window` in the layers that `layer_types` names.

    Without that entry, `slides` says from a layer's index whether the layer has the window.
    """
    depths = range(num_layers(config))
    types = config.get("layer_types")
    if types is None:
        types = [SLIDING if window and slides(depth) else FULL for depth in depths]
    if not isinstance(types, list) or len(types) != len(depths) or any(kind not in (FULL, SLIDING) for kind in types):
        config.refuse("layer_types", f"It must give {FULL} or {SLIDING} for each of the {len(depths)} layers.")
    if SLIDING in types and window is None:
        config.refuse("layer_types", "Its sliding layers need a sliding_window, and use_sliding_window if it has that.")
    return {"SLIDING_WINDOW": patterns.shortest([window if kind == SLIDING else None for kind in types])}


def window_of(knobs: Knobs) -> int | None:
    """Returns the first window that any layer has, or None. A config.json has room for only one."""
    return next(filter(None, patterns.as_pattern(knobs["SLIDING_WINDOW"])), None)


def write_windows(knobs: Knobs) -> dict[str, Any]:
    """Returns `sliding_window` and `layer_types`."""
    windows = patterns.by_layer(knobs["SLIDING_WINDOW"], knobs["NUM_LAYERS"])
    return {
        # Transformers builds some families' sliding masks even if no layer uses one, so there is always a number.
        "sliding_window": window_of(knobs) or knobs["CONTEXT_LEN"],
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


BLOCK = "model.layers.{}"  # What Transformers calls a layer.

EMBEDDINGS = {
    "model.embed_tokens.weight": Tensor((tensors.EMBEDDING,)),
    **tensors.norm("model.norm", "lm/final_ln"),
    "lm_head.weight": Tensor((tensors.OUTPUT,), is_transposed=True),
}
ATTENTION = {
    **tensors.attention(f"{BLOCK}.self_attn.q_proj", "query", is_transposed=True),
    **tensors.attention(f"{BLOCK}.self_attn.k_proj", "key", is_transposed=True),
    **tensors.attention(f"{BLOCK}.self_attn.v_proj", "value", is_transposed=True),
    **tensors.attention(f"{BLOCK}.self_attn.o_proj", "post"),
    **tensors.norm(f"{BLOCK}.self_attn.q_norm", f"{LAYER}/self_attention/query_norm"),
    **tensors.norm(f"{BLOCK}.self_attn.k_norm", f"{LAYER}/self_attention/key_norm"),
}
FEED_FORWARD = {
    **tensors.feed_forward(f"{BLOCK}.mlp.gate_proj", "ffn_layer1_gate", is_transposed=True),
    **tensors.feed_forward(f"{BLOCK}.mlp.up_proj", "ffn_layer1", is_transposed=True),
    **tensors.feed_forward(f"{BLOCK}.mlp.down_proj", "ffn_layer2", is_transposed=True),
}
PRE_NORMS = {
    **tensors.norm(f"{BLOCK}.input_layernorm", f"{LAYER}/layer_norm"),
    **tensors.norm(f"{BLOCK}.post_attention_layernorm", f"{LAYER}/ff_layer/layer_norm"),
}
TENSORS = EMBEDDINGS | PRE_NORMS | ATTENTION | FEED_FORWARD

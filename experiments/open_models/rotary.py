"""The entries of config.json that describe rotary positions, which many families share."""

from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.layers.embeddings import ROTARY_SCALING_KEYS

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ADVICE = (
    f"Its only rope_scaling is llama3, with {', '.join(ROTARY_SCALING_KEYS)}. Choose a model with that, or with none."
)


def read_config(config: ConfigJson, default_base: float) -> Knobs:
    """Returns ROTARY_BASE and ROTARY_SCALING from a config.json.

    Transformers 4 has `rope_theta` beside `rope_scaling`, and Transformers 5 keeps both in `rope_parameters`.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, dict):
        config.refuse(key, _ADVICE)
    merged = ConfigJson(config.source, {**config.entries, **nested})
    merged.allow_only(partial_rotary_factor=1, rope_interleaved=False)

    kind = nested.get("rope_type", nested.get("type", "default"))
    if kind == "default":
        scaling = None
    elif kind == "llama3" and nested.keys() >= set(ROTARY_SCALING_KEYS):
        scaling = {name: merged.number(name, None) for name in ROTARY_SCALING_KEYS}
    else:
        config.refuse(key, _ADVICE)
    return {"ROTARY_BASE": merged.number("rope_theta", default_base), "ROTARY_SCALING": scaling}


def write_config(knobs: Knobs) -> dict[str, object]:
    """Returns the rotary entries of config.json, under the keys of Transformers 4, which Transformers 5 also reads."""
    scaling = knobs["ROTARY_SCALING"]
    if scaling:
        scaling = {"rope_type": "llama3", **scaling, _ORIGINAL_LENGTH: int(scaling[_ORIGINAL_LENGTH])}
    return {"rope_theta": knobs["ROTARY_BASE"], "rope_scaling": scaling}

"""The entries of config.json that describe rotary positions, which many families share.

Transformers 4 has `rope_theta` beside `rope_scaling`. Transformers 5 keeps both in `rope_parameters`, and also reads
the older keys, so an export has those.
"""

import math
from collections.abc import Mapping
from typing import Any

from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.layers import rotary_scaling
from rebec.layers.rotary_scaling import KEYS, LENGTH

FULL, SLIDING = "full_attention", "sliding_attention"  # Transformers' names for the two kinds of layer.


def read_config(config: ConfigJson, default_base: float) -> Knobs:
    """Returns ROTARY_BASE and ROTARY_SCALING, for a family whose layers rotate alike, and with whole heads."""
    key = key_in(config)
    parameters = dict_at(config, key)
    if parameters.keys() & {FULL, SLIDING}:
        config.refuse(key, "All layers of this family rotate alike.")
    return _knobs(config, key, parameters, default_base)


def read_by_layer_type(config: ConfigJson, default_base: float, window_base: float) -> Knobs:
    """Returns the rotary knobs of a family whose layers with a window have a base of their own, and no scaling.

    `window_base` is that base, unless `rope_parameters` has another.
    """
    parameters = dict_at(config, "rope_parameters")
    if parameters.keys() - {FULL, SLIDING}:
        config.refuse("rope_parameters", f"In this family, it must have only {FULL} and {SLIDING}.")
    by_type = ConfigJson(config.source, parameters)
    full = dict_at(by_type, FULL) | dict_at(config, "rope_scaling")
    sliding = {"rope_theta": window_base} | dict_at(by_type, SLIDING)
    local = _knobs(config, "rope_parameters", sliding, window_base)
    if local["ROTARY_SCALING"]:
        config.refuse("rope_parameters", "Choose a model that scales only the layers without a window.")
    return _knobs(config, key_in(config), full, default_base) | {"WINDOW_ROTARY_BASE": local["ROTARY_BASE"]}


def key_in(config: ConfigJson) -> str:
    """Returns the key under which a config.json has its rotary scaling."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the rotary entries of config.json."""
    entries = {"rope_theta": knobs["ROTARY_BASE"], "rope_scaling": None}
    if not knobs["ROTARY_SCALING"]:
        return entries
    scaling = {"rope_type": "llama3"} | knobs["ROTARY_SCALING"]
    if LENGTH in scaling:
        scaling[LENGTH] = int(scaling[LENGTH])
    if scaling["rope_type"] == "longrope":
        # Transformers 4 reads this length only at the top level, and derives the gain from the context's length.
        entries[LENGTH] = length = scaling.pop(LENGTH)
        implied = {"rope_type": "longrope", "factor": knobs["CONTEXT_LEN"] / length, LENGTH: length}
        if scaling["attention_factor"] == rotary_scaling.gain(implied):
            del scaling["attention_factor"]
    return entries | {"rope_scaling": scaling}


def standard_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns a scaling in the form that the import gives it, so that equal scalings compare equal."""
    if not scaling:
        return None
    standard = {key: list(value) if isinstance(value, tuple) else value for key, value in scaling.items()}
    standard = {key: value for key, value in standard.items() if key not in rotary_scaling.TYPE_KEYS}
    if rotary_scaling.type_of(scaling) != "llama3":
        standard = {"rope_type": rotary_scaling.type_of(scaling)} | standard
    if rotary_scaling.type_of(scaling) == "longrope":
        standard["attention_factor"] = rotary_scaling.gain(scaling)
        standard.pop("factor", None)
    return standard


def dict_at(config: ConfigJson, key: str) -> dict[str, Any]:
    """Returns an entry that must be an object, without its nulls."""
    value = config.get(key) or {}
    if not isinstance(value, dict):
        config.refuse(key, "It must be a JSON object.")
    return {name: entry for name, entry in value.items() if entry is not None}


def _knobs(config: ConfigJson, key: str, parameters: dict[str, Any], default_base: float) -> Knobs:
    """Returns the base and the scaling that `parameters` describe. They come from the entry `key` of config.json."""
    merged = ConfigJson(config.source, {**config.entries, **parameters})
    merged.allow_only(partial_rotary_factor=1, rope_interleaved=False)
    knobs = {"ROTARY_BASE": merged.number("rope_theta", default_base), "ROTARY_SCALING": None}
    rope_type = str(parameters.get("rope_type", parameters.get("type", "default")))
    if rope_type == "default":
        return knobs
    if rope_type not in KEYS:
        config.refuse(key, f"Its types of rotary scaling are {', '.join(KEYS)}.")

    context = config.count("max_position_embeddings", 2048)
    length = config.count(LENGTH, None) or merged.count(LENGTH, context)  # The top level wins, as in Transformers.
    given = parameters | {LENGTH: length}
    if rope_type in ("yarn", "longrope"):
        given.setdefault("factor", context / length)
    if rope_type == "yarn" and given.get("mscale") and given.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(merged.number("factor", context / length), 1))
        gains = [1 + growth * merged.number(name, None) for name in ("mscale", "mscale_all_dim")]
        given.setdefault("attention_factor", gains[0] / gains[1])
    required, optional = KEYS[rope_type]
    scaling = {"rope_type": rope_type} | {name: given[name] for name in required + optional if name in given}
    if words := rotary_scaling.problem(scaling):
        config.refuse(key, f"It must {words}.")
    return knobs | {"ROTARY_SCALING": standard_scaling(scaling)}

"""Phi-3 and Phi-4: their experiment, their config.json and their tensors."""

from typing import Any

from rebec.experiments.decoders import FineTuning
from rebec.experiments.families.llama import Llama
from rebec.experiments.open_models import llama_like, rotary, tensors
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.llama_like import BLOCK
from rebec.experiments.open_models.tensors import LAYER, Tensor
from rebec.experiments.registry import register
from rebec.layers import rotary_scaling
from rebec.layers.rotary_scaling import LENGTH


@register
class Phi3(Llama):
    """A Llama that exports as a Phi-3, and so may have ROTARY_FRACTION and LongRoPE."""


class OpenPhi3(FineTuning, Phi3):
    """Fine-tunes a pretrained Phi-3 or Phi-4."""


DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    LENGTH: 4096,
    "rms_norm_eps": 1e-5,
}


def read_config(config: ConfigJson) -> Knobs:
    """Returns the knobs that build the Phi-3 of a config.json."""
    config = llama_like.with_defaults(config, **DEFAULTS)
    key = rotary.key_in(config)
    parameters = rotary.dict_at(config, key)
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type in ("su", "yarn"):  # Early files have these names for LongRoPE.
        rope_type = "longrope"
    if rope_type not in ("default", "longrope"):
        config.refuse(key, "A Phi-3's only rotary scaling is longrope.")
    fraction = ConfigJson(config.source, {**config.entries, **parameters}).number("partial_rotary_factor", 1.0)
    whole_heads = parameters | {"rope_type": rope_type, "partial_rotary_factor": 1}
    return {
        **llama_like.read_config(ConfigJson(config.source, {**config.entries, key: whole_heads})),
        "ROTARY_FRACTION": fraction,
        "SLIDING_WINDOW": config.count("sliding_window", None),
    }


def write_config(knobs: Knobs) -> dict[str, Any]:
    """Returns the entries of config.json for a Phi-3 with these knobs."""
    if rotary_scaling.type_of(knobs["ROTARY_SCALING"]) != "longrope":
        knobs = knobs | {"ROTARY_SCALING": None}
    entries = {LENGTH: knobs["CONTEXT_LEN"], **llama_like.write_config(knobs)}
    if scaling := entries["rope_scaling"]:  # Transformers 4 accepts only this spelling in a Phi-3.
        scaling["type"] = scaling.pop("rope_type")
    return entries | {"partial_rotary_factor": knobs["ROTARY_FRACTION"], "sliding_window": llama_like.window_of(knobs)}


_GATE_AND_UP = (f"{LAYER}/ff_layer/ffn_layer1_gate/linear/w", f"{LAYER}/ff_layer/ffn_layer1/linear/w")
TENSORS = {
    **llama_like.EMBEDDINGS,
    **llama_like.PRE_NORMS,
    **tensors.attention(f"{BLOCK}.self_attn.qkv_proj", "query", "key", "value", is_transposed=True),
    **tensors.attention(f"{BLOCK}.self_attn.o_proj", "post"),
    f"{BLOCK}.mlp.gate_up_proj.weight": Tensor(_GATE_AND_UP, is_transposed=True),
    **tensors.feed_forward(f"{BLOCK}.mlp.down_proj", "ffn_layer2", is_transposed=True),
}


FAMILY = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    experiment=OpenPhi3,
    read_config=read_config,
    write_config=write_config,
    tensors=TENSORS,
    base_prefix="model.",
    adopted_code=("modeling_phi3",),
)

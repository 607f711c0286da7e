"""What the families with experts share: the entries of config.json about routing, and the experts' tensors."""

from typing import Any

from rebec.experiments.open_models import llama_like
from rebec.experiments.open_models.config_json import ConfigJson, Knobs
from rebec.experiments.open_models.llama_like import BLOCK
from rebec.experiments.open_models.tensors import LAYER, Tensor

_COUNT_KEYS = ("num_local_experts", "num_experts")  # Transformers reads either name in each family.
_GATE, _UP, _DOWN = (f"{LAYER}/ff_layer/{child}/w" for child in ("ffn_layer1_gate", "ffn_layer1", "ffn_layer2"))


def read_config(config: ConfigJson, experts: int, per_token: int, loss_weight: float) -> Knobs:
    """Returns the numbers of experts and the weight of the balance loss. The other arguments are their defaults."""
    counts = {config.count(key, None) for key in _COUNT_KEYS} - {None}
    if len(counts) > 1:
        config.refuse("num_experts", "It differs from num_local_experts, which means the same. Remove the wrong one.")
    has_loss = config.flag("output_router_logits", False) and config.get("router_aux_loss_coef") != 0
    return {
        "NUM_EXPERTS": counts.pop() if counts else experts,
        "EXPERTS_PER_TOKEN": config.count("num_experts_per_tok", per_token),
        "BALANCE_LOSS_WEIGHT": config.number("router_aux_loss_coef", loss_weight) if has_loss else 0.0,
    }


def write_config(knobs: Knobs, count_key: str) -> dict[str, Any]:
    """Returns the entries that `read_config` reads. `count_key` is the family's own name for the number of experts.

    Like a published model, an export does not set `output_router_logits`, since that is only for training.
    """
    entries = {count_key: knobs["NUM_EXPERTS"] or None, "num_experts_per_tok": knobs["EXPERTS_PER_TOKEN"]}
    if knobs["BALANCE_LOSS_WEIGHT"]:
        entries["router_aux_loss_coef"] = knobs["BALANCE_LOSS_WEIGHT"]
    return entries


def expert_width(knobs: Knobs) -> int:
    """Returns the width within each expert."""
    return knobs.get("EXPERT_HIDDEN_DIMS") or knobs["HIDDEN_DIMS"]


def block(name: str, gate: str, up: str, down: str) -> dict[str, Tensor]:
    """Returns the Tensors of a block that Transformers calls `name`, with these names for each expert's matrices."""
    prefix = f"{BLOCK}.{name}"
    return {
        f"{prefix}.gate.weight": Tensor((f"{LAYER}/ff_layer/router",), is_transposed=True),
        f"{prefix}.experts.{{}}.{gate}.weight": Tensor((_GATE,), is_transposed=True),
        f"{prefix}.experts.{{}}.{up}.weight": Tensor((_UP,), is_transposed=True),
        f"{prefix}.experts.{{}}.{down}.weight": Tensor((_DOWN,), is_transposed=True),
    }


TENSORS = {
    **llama_like.TENSORS,
    **block("mlp", "gate_proj", "up_proj", "down_proj"),
    # Transformers 5 can also save all of a layer's experts in two tensors.
    f"{BLOCK}.mlp.experts.gate_up_proj": Tensor((_GATE, _UP), is_transposed=True),
    f"{BLOCK}.mlp.experts.down_proj": Tensor((_DOWN,), is_transposed=True),
}

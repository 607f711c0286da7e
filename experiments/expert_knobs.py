"""The knobs that replace a decoder's feed-forward blocks with mixtures of experts."""

import copy
from collections.abc import Sequence
from typing import Any

from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Natural, Size
from rebec.layers import Config
from rebec.layers.dropless import DroplessMoe, ExpertsPerToken

_COPIED_FROM_DENSE = ("ln_tpl", "activation_tpl", "use_gated_activation", "has_bias")


class ExpertKnobs:
    """The part of DecoderExperiment that adds experts."""

    NUM_EXPERTS: Natural | None = None  # The number of experts in each layer. None or 0 keeps the blocks dense.
    EXPERTS_PER_TOKEN: ExpertsPerToken = 2  # The number of experts that each token passes through.
    EXPERT_HIDDEN_DIMS: Size | None = None  # The width within each expert. None takes HIDDEN_DIMS.
    DENSE_LAYERS: Sequence[Natural] = ()  # The layers, counted from 0, that keep a dense block in place of experts.
    NORMALIZE_GATES: bool = True  # Whether the router's probabilities of a token's experts are rescaled to add up to 1.
    BALANCE_LOSS_WEIGHT: Amount = 0.01  # The weight of the loss that spreads tokens evenly over the experts.
    # Whether the knobs set up experts, with the model's own gate, norm, biases and activation. False leaves the stack's
    # `moe_layer_tpl` at Pax's defaults, as in runs of release 1.0.0.
    SET_UP_EXPERTS: bool = True

    def _add_experts(self, stack: Config[Any]) -> None:
        """Gives an unrolled stack the experts that the knobs ask for. Its dense block must be complete."""
        if not self.SET_UP_EXPERTS:
            return
        if self.NUM_EXPERTS:
            stack.set(num_experts=self.NUM_EXPERTS, moe_layers=self._expert_layers(stack.num_layers))
            stack.moe_layer_tpl = Config(
                DroplessMoe,
                experts_per_token=self.EXPERTS_PER_TOKEN,
                hidden_dims=self.EXPERT_HIDDEN_DIMS or 0,
                normalize_gates=self.NORMALIZE_GATES,
                balance_loss_weight=self.BALANCE_LOSS_WEIGHT,
            )
        # Without NUM_EXPERTS, this prepares Pax's layer, in case the user lists some `moe_layers`.
        dense = stack.transformer_layer_params_tpl.tr_fflayer_tpl
        stack.moe_layer_tpl.set(**{name: copy.deepcopy(getattr(dense, name)) for name in _COPIED_FROM_DENSE})

    def _expert_layers(self, num_layers: int) -> list[int]:
        dense = set(self.DENSE_LAYERS)
        if not dense < set(range(num_layers)):
            raise ConfigError(
                f"DENSE_LAYERS={sorted(dense)} must count from 0 within NUM_LAYERS={num_layers}, and leave at least "
                "one layer for the experts. For a model without experts, set NUM_EXPERTS=0."
            )
        return [index for index in range(num_layers) if index not in dense]

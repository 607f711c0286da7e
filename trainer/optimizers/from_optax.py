"""Any of Optax's optimizers, under Rebec's learning rate, schedule, clipping and weight decay."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rebec.layers.config import Config, instantiate, template_field
from rebec.layers.errors import ConfigError
from rebec.layers.hints import Amount
from rebec.trainer.optimizers.base import BaseOptimizer

FILLED_IN = ("learning_rate", "weight_decay")  # The arguments of a rule that the optimizer's own fields give.


class FromOptax(BaseOptimizer):
    """`rule` is a config of a function from `learning_rate` to a transformation, such as `Config(optax.lion)`."""

    rule: Config[Any] = template_field(None)
    weight_decay: Amount | None = 0.0  # The rule's own if it has one, else times the learning rate as in AdamW.

    def __post_init__(self) -> None:
        super().__post_init__()
        name = getattr(self.rule.cls, "__name__", self.rule.cls)
        self._arguments = inspect.signature(self.rule.cls).parameters
        if "learning_rate" not in self._arguments:
            raise ConfigError(
                f"{name} takes no learning_rate. Give a config of an optimizer such as optax.lion, or of a function "
                "of your own from learning_rate to an Optax transformation."
            )
        for field in FILLED_IN:
            if self.rule.__arguments__.get(field) is not None:
                raise ConfigError(f"The optimizer fills in its rule's {field}. Set {field.upper()} instead.")
        try:
            _, state = jax.eval_shape(self._trial_step)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{name} cannot make an update from the gradients and the weights alone: {str(error).rstrip('.')}. "
                "Give its config the arguments that it lacks, or choose another OPTIMIZER."
            ) from None
        if any(x.size == 0 or jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state)):
            raise ConfigError(f"{name} keeps a random key or an empty array, which cannot be saved. Choose another.")

    def descent(self) -> optax.GradientTransformation:
        # Injected, because some rules take only a number for their rate.
        scheduled = optax.inject_hyperparams(self._rule_at)(self.get_learning_rate)
        strength = None if "weight_decay" in self._arguments else self.weight_decay
        return optax.chain(scheduled, optax.scale(-1), self.decay(lambda path: strength))

    def _rule_at(self, learning_rate: Any) -> optax.GradientTransformation:
        decay = {"weight_decay": self.weight_decay or 0.0} if "weight_decay" in self._arguments else {}
        return instantiate(self.rule, learning_rate=learning_rate, **decay)

    def _trial_step(self) -> Any:
        rule, weights = self._rule_at(self.learning_rate), {"matrix": jnp.ones((2, 2)), "vector": jnp.ones(2)}
        return rule.update(weights, rule.init(weights), weights)

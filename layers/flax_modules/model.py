"""The model that calls a Linen or NNX module on a batch's inputs, and scores its outputs."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from flax.typing import VariableDict
from jaxtyping import PRNGKeyArray

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Batch
from rebec.core.tags import TrainingOnly
from rebec.layers import context
from rebec.layers import variables as flat_variables
from rebec.layers.flax_modules import building, linen_calls, losses
from rebec.layers.flax_modules.modes import Mode
from rebec.layers.models import BaseModel, Metrics


class FlaxModel(BaseModel):
    """Trains any Linen or NNX module. The weights have the module's own paths.

    It replaces Linen's `init` and `apply`, since an NNX module cannot be the child of a Linen module. Outside the
    trainer's step, the module is always in its evaluation mode.
    """

    scored_unit: ClassVar[str] = "example"

    module: Config[Any] = template_field(None)
    loss: Annotated[losses.Loss | None, TrainingOnly] = "cross_entropy"  # None is for a model that only predicts.

    @nn.nowrap
    def predict(self, params: Mapping[str, Any], inputs: Any) -> Any:
        """Returns the module's outputs for a batch of inputs.

        >>> task, params = rebec.load("runs/digits")
        >>> logits = task.model.predict(params, images)
        """
        return self._outputs({"params": params}, inputs)

    @nn.nowrap
    def init(self, rngs: Any, batch: Batch) -> VariableDict:  # type: ignore[override]
        """Returns the module's initial variables, and refuses outputs that the loss cannot score."""
        inputs = losses.entry_of(batch, "inputs")
        outputs, variables = self._call(None, inputs, True, rngs["params"] if isinstance(rngs, Mapping) else rngs)
        self._metrics(outputs, batch)
        return variables

    @nn.nowrap
    def apply(  # type: ignore[override]
        self, variables: VariableDict, batch: Batch, *, rngs: object = None, mutable: object = False
    ) -> Any:
        """Returns the metrics and `{"outputs": ...}`. With `mutable`, it returns those and the module's new state."""
        inputs = losses.entry_of(batch, "inputs")
        current = context.current()
        updated: VariableDict = {}
        if current.key is None:
            outputs = self._outputs(variables, inputs)
        else:
            outputs, updated = self._call(variables, inputs, not current.do_eval, current.key)
            _report_sown(updated)
        only_predicts = current.key is None and ("labels" not in batch or self.loss is None)
        result = {} if only_predicts else self._metrics(outputs, batch), {"outputs": outputs}
        return result if mutable is False else (result, updated)

    @nn.nowrap
    def _outputs(self, variables: VariableDict, inputs: Any) -> Any:
        """Evaluates the module. Its state may be among the "params", as it is in the tree from `rebec.load`."""
        key = jax.random.key(0)
        inputs = jax.tree.map(jnp.asarray, inputs)
        variables = flat_variables.in_collections(variables, lambda: self._call(None, inputs, True, key)[1])
        return self._call(variables, inputs, False, key)[0]

    @nn.nowrap
    def _metrics(self, outputs: Any, batch: Batch) -> Metrics:
        if self.loss is None:
            raise ConfigError("The model has no loss. A run cannot keep a LOSS that has no name to import.")
        return losses.metrics_of(self.loss, outputs, batch, _num_rows(batch["inputs"]))

    @nn.nowrap
    def _call(
        self, variables: VariableDict | None, inputs: Any, is_training: bool, key: PRNGKeyArray
    ) -> tuple[Any, VariableDict]:
        rows = context.current().rows
        mode = Mode(is_training, key, jnp.arange(_num_rows(inputs)) if rows is None else rows, [])
        # Once there are variables, whatever else a constructor draws must be the same in every step.
        fixed = Mode(is_training, jax.random.key(0), jnp.zeros(1, int), [])
        module, held, has_flag = building.build(self.module, mode if variables is None else fixed)
        if isinstance(module, nn.Module):
            result = linen_calls.call(module, variables, inputs, mode)
        else:
            from rebec.layers.flax_modules import nnx_calls  # Only a model that uses NNX waits for its import.

            result = nnx_calls.call(module, variables, inputs, mode, held)
        never_trains = mode.layers_train and not any(mode.layers_train)
        if is_training and variables is not None and never_trains and not has_flag:
            raise ConfigError(
                f"{type(module).__name__} would train with every Dropout and BatchNorm in evaluation mode. Give its "
                "__call__ an argument named train, and pass that on to them, or ignore it to keep them as they are."
            )
        return result


def _num_rows(inputs: Any) -> int:
    return max(len(entry) for entry in jax.tree.leaves(inputs) if entry.ndim)


def _report_sown(updated: VariableDict) -> None:
    """Adds what was sown in "losses" to the training loss, and logs the other scalars that were sown."""
    notes = context.current().notes
    sown = {collection: updated[collection] for collection in linen_calls.SOWN if collection in updated}
    for (collection, *names), value in traverse_util.flatten_dict(sown).items():
        arrays = jax.tree.leaves(value)
        if collection == "losses":
            notes.aux_losses.extend(arrays)
        elif arrays and all(jnp.ndim(array) == 0 and not isinstance(array, str) for array in arrays):
            notes.summaries[flat_variables.path_of(names)] = jnp.mean(jnp.float32(jnp.stack(arrays)))

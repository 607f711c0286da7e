"""Any of Optax's optimizers, under Rebec's learning rate, schedule, clipping and weight decay."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from rebec.core.config import Config, adopted, build_in_place, instantiate, template_field
from rebec.core.config_trees import configs_in
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount
from rebec.layers.weights import Weight
from rebec.trainer.optimizers import trees, trial
from rebec.trainer.optimizers.base import BaseOptimizer

FILLED_IN = ("learning_rate", "weight_decay")  # The arguments of a rule that the optimizer's own fields give.
PLAIN_RULES = (optax.adamw, optax.sgd, optax.lion, optax.lamb, optax.adagrad, optax.rmsprop)  # These need no trial.
_DECAY_MASKS = ("mask", "weight_decay_mask")

Masks = Mapping[str, Mapping[str, bool]]  # The keys are the rule's argument, and then the weight's path.


def link_with_rate(rule: Config[Any]) -> Config[Any]:
    """Returns the part of an Optax optimizer's config that takes `learning_rate`, or all of it if none does."""
    links = [link for link in configs_in(rule) if "learning_rate" in link.__signature_info__.parameters]
    if len(links) > 1 and links[0] is not rule:
        raise ConfigError("Several parts of the optimizer take a learning_rate. Write a function that passes it on.")
    return links[0] if links and isinstance(links[0], Config) else rule


class FromOptax(BaseOptimizer):
    """An optimizer that runs an Optax rule, as in `FromOptax.config(rule=Config(optax.lion), ...)`.

    `rule` is the config of a function that returns a gradient transformation. That function takes `learning_rate`, or
    else one config within it does, as in a config of `optax.chain`.
    """

    rule: Config[Any] = template_field(None)
    # This is passed to a rule that takes a weight_decay. For other rules, the decay is applied as in AdamW.
    weight_decay: Amount | None = 0.0
    # Runs of 1.0.0 have False: their rule gets flat dicts and no trial, and their weights are never averaged.
    follows_optax: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._link = link_with_rate(self.rule)
        self._name = getattr(self._link.cls, "__name__", self._link.cls)
        self._arguments = inspect.signature(self._link.cls).parameters
        self._behaviours: dict[tuple[str, ...], trial.Behaviour] = {}
        if "learning_rate" not in self._arguments:
            raise ConfigError(
                f"{self._name} takes no learning_rate. Give a config of an optimizer such as optax.lion, or of a "
                "function of your own from learning_rate to an Optax transformation."
            )
        for field in FILLED_IN:
            if self._link.__arguments__.get(field) is not None:
                raise ConfigError(f"The optimizer fills in its rule's {field}. Set {field.upper()} instead.")

    def check(self, weights: Mapping[str, Weight]) -> None:
        self._check_state(weights)
        behaviour = self._behaviour(weights)
        if behaviour.follows_schedule and behaviour.starts_from_zero:
            return
        assert self.lr_schedule is not None
        factors = self.lr_schedule.sample()
        if not behaviour.follows_schedule and factors.min() != factors.max():
            raise ConfigError(
                f"{self._name} reads only its first learning rate, so it cannot follow a warm-up or a decay. "
                "Set LR_SCHEDULE=constant and WARMUP_STEPS=0."
            )
        if not behaviour.starts_from_zero and factors[0] == 0:
            raise ConfigError(
                f"{self._name} gives NaN if its first learning rate is 0, as it is in a warm-up. Set WARMUP_STEPS=0, "
                "or choose an LR_SCHEDULE that starts above 0."
            )

    def couples(self, weights: Mapping[str, Weight]) -> bool:
        return self._behaviour(weights).couples_weights

    def gradient_point(self, params: dict[str, Array], state: optax.OptState) -> dict[str, Array]:
        return self._against_base_iterate(params, state, lambda average, z, b1: b1 * average + (1 - b1) * z)

    def evaluation_point(self, params: dict[str, Array], state: optax.OptState) -> dict[str, Array]:
        return self._against_base_iterate(params, state, lambda point, z, b1: (point - (1 - b1) * z) / b1)

    def descent_of(self, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
        masks = self._masks(weights)

        def rule_at(learning_rate: ArrayLike) -> optax.GradientTransformation:
            return self._rule_at(learning_rate, masks)

        # The rate is injected, because some rules accept only a number and not a schedule.
        scheduled = optax.inject_hyperparams(rule_at)(self.get_learning_rate)
        strength = None if "weight_decay" in self._arguments else self.weight_decay
        user_mask = next((masks[name] for name in _DECAY_MASKS if name in masks), None)
        if user_mask:
            decay = self.exempting(()).decay(lambda path: strength if user_mask[path] else None)
        else:
            decay = self.decay(lambda path: strength)
        return optax.chain(scheduled, optax.scale(-1), decay)

    def _rule_at(self, learning_rate: ArrayLike, masks: Masks) -> optax.GradientTransformation:
        """Builds the Optax optimizer with a fixed learning rate, as a transformation of flat dicts of weights.

        `masks` holds the user's mask arguments. A decay mask among them overrides the exemptions from weight decay.
        """
        mask_arguments = {name: _mask_function(mask.__getitem__) for name, mask in masks.items()}

        def build(**arguments: object) -> optax.GradientTransformation:
            config = adopted(self.rule)
            link_with_rate(config).set(learning_rate=learning_rate, **mask_arguments, **arguments)
            rule = build_in_place(config)
            return trees.on_trees(rule) if self.follows_optax else rule

        if "weight_decay" not in self._arguments:
            return build()
        strength = self.weight_decay or 0.0
        mask_name = next((name for name in _DECAY_MASKS if name in self._arguments), None)
        if not self._undecayed or mask_name in masks:
            return build(weight_decay=strength)
        if mask_name is None and self._link is not self.rule:  # Two copies of the chain would each see only a part.
            raise ConfigError(
                f"Within a chain, {self._name} cannot spare any weights. Set DECAY_NORMS_AND_BIASES=True."
            )
        if mask_name:
            decay_mask = _mask_function(lambda path: path not in self._undecayed)
            return build(weight_decay=strength, **{mask_name: decay_mask})
        return trees.except_for(self._undecayed, build(weight_decay=strength), build(weight_decay=0.0))

    def _masks(self, weights: Mapping[str, Weight]) -> Masks:
        """Returns each mask argument of the Optax optimizer as a flag for each weight's path.

        Masks are evaluated once on the whole tree, since each call of the optimizer may see only a part of it.
        """
        if not self.follows_optax:
            return {}
        tree = trees.as_tree(_shapes(weights))
        masks = {}
        for name, mask in self._link.__arguments__.items():
            if not str(name).endswith("mask") or mask is None:
                continue
            try:
                masks[str(name)] = _evaluate_mask(instantiate(mask) if isinstance(mask, Config) else mask, tree)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise ConfigError(
                    f"The {name} of {self._name} does not fit the tree of trained weights, which has paths such as "
                    f"{next(iter(weights))}: {error!r:.200}. Give a function from that tree to a tree of booleans."
                ) from None
        return masks

    def _check_state(self, weights: Mapping[str, Weight]) -> None:
        """Raises if the Optax optimizer needs more than gradients and weights, or has state that cannot be saved."""
        masks = self._masks(weights)

        def first_step(params: PyTree) -> tuple[PyTree, PyTree]:
            rule = self._rule_at(self.learning_rate, masks)
            return rule.update(params, rule.init(params), params)

        try:
            _, state = jax.eval_shape(first_step, _shapes(weights))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{self._name} cannot make an update from the gradients and the weights alone: "
                f"{str(error).rstrip('.')}. Give its config the arguments that it lacks, or choose another OPTIMIZER."
            ) from None
        for leaf in jax.tree.leaves(state):
            if leaf.size == 0 or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                kind = "a random key" if leaf.size else "an empty array"
                raise ConfigError(
                    f"{self._name} keeps {kind}, which a checkpoint cannot hold. Choose another OPTIMIZER."
                )

    def _behaviour(self, weights: Mapping[str, Weight]) -> trial.Behaviour:
        if self.rule.cls in PLAIN_RULES or not self.follows_optax:
            return trial.Behaviour()
        paths = tuple(weights)
        if paths not in self._behaviours:
            rule_at = functools.partial(self._rule_at, masks=self._masks(weights))
            with jax.core.eval_context():  # A caller may be tracing a step.
                self._behaviours[paths] = trial.behaviour_of(rule_at, weights)
        return self._behaviours[paths]

    def _against_base_iterate(
        self, params: dict[str, Array], state: optax.OptState, convert: Callable[[Array, Array, Array], Array]
    ) -> dict[str, Array]:
        """Returns `convert(weight, z, b1)` for each weight of a schedule-free optimizer, and others unchanged.

        Such an optimizer keeps a base iterate z, and takes its gradient at b1 · average + (1 - b1) · z. The run stores
        the average as its weights, so it converts to that point and back in each step.
        """

        def is_schedule_free(node: object) -> bool:
            return isinstance(node, optax.contrib.ScheduleFreeState)

        converted = dict(params)
        if not self.follows_optax:
            return converted
        for node in filter(is_schedule_free, jax.tree.leaves(state, is_schedule_free)):
            for path, z in trees.by_path(node.z).items():
                converted[path] = convert(params[path], z, jnp.ravel(node.b1)[0]).astype(params[path].dtype)
        return converted


def _shapes(weights: Mapping[str, Weight]) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns each weight's shape in one layer, so that a mask by rank treats stacked and unrolled layers alike."""
    return {path: jax.ShapeDtypeStruct(tuple(weight.hparams.shape), jnp.float32) for path, weight in weights.items()}


def _evaluate_mask(mask: PyTree, shapes: PyTree) -> dict[str, bool]:
    """Returns a mask's flag for each weight's path.

    As in Optax, a mask is a tree of booleans, a prefix of such a tree, or a function that returns either.
    """
    flags: dict[str, bool] = {}

    def evaluate(tree: PyTree) -> None:
        mask_tree = mask(tree) if callable(mask) else mask
        for path in trees.by_path(tree):
            node = mask_tree
            for name in path.split("/"):
                node = node[name] if isinstance(node, Mapping) else node
            flags[path] = bool(node)

    jax.eval_shape(evaluate, shapes)
    return flags


def _mask_function(is_on: Callable[[str], bool]) -> Callable[[PyTree], PyTree]:
    """Returns an Optax mask function that marks each leaf with `is_on(path)`."""
    return lambda tree: jax.tree.map_with_path(lambda keys, _: is_on(trees.path_of(keys)), tree)

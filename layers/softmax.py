"""Output layers: logits, and their cross-entropy. B: batch, T: length, D: model width, V: classes."""

import math
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PyTree, Real

from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Fraction, Natural
from rebec.core.tags import Layout, Shape, TrainingOnly
from rebec.layers import context
from rebec.layers.activations import Identity
from rebec.layers.base import BaseLayer
from rebec.layers.embeddings import EmbeddingSharding, LookupStyle, look_up
from rebec.layers.initializers import WeightInit
from rebec.layers.kernels import chunks, cross_entropy
from rebec.layers.kernels.plain import soft_cap
from rebec.layers.linears import FeedForward
from rebec.layers.nested_map import NestedMap
from rebec.layers.weights import WeightHParams

Method = TypeVar("Method", bound=Callable[..., Array])


def position_wise(get_logits: Method) -> Method:
    """Marks a `get_logits` that treats each position alone and uses no randomness, so that it can run in chunks.

    Use it as a decorator. A method that overrides a marked method does not inherit the mark.
    """
    vars(get_logits)["is_position_wise"] = True
    return get_logits


class BaseSoftmax(BaseLayer):
    """Turns logits into a cross-entropy loss. Subclasses implement `get_logits` and `smoothed_off_label`."""

    input_dims: Annotated[Natural, Shape] = 0
    num_classes: Annotated[Natural, Shape] = 0
    soft_cap_logits: float | None = 0.0
    label_smoothing_prob: Annotated[Fraction, TrainingOnly] = 0.0
    z_loss_weight: Annotated[Amount, TrainingOnly] = 0.0
    # How many positions of each row have their logits in memory at once. None chooses a size that suits the device.
    chunk_size: Annotated[Count | None, Layout] = None

    def get_logits(self, inputs: Float[Array, "... D"]) -> Float[Array, "... V"]:
        raise NotImplementedError

    def _logits_and_cap(self, inputs: Float[Array, "... D"]) -> tuple[Float[Array, "... V"], float | None]:
        """Returns the logits, and the soft cap that the caller must still apply to them, or None if there is none."""
        return self.get_logits(inputs), None

    def smoothed_off_label(self) -> float:
        """Returns the target probability that label smoothing gives to each class other than the label."""
        raise NotImplementedError

    def denominator(self, weights: Array) -> tuple[Array, float]:
        """Returns the count that turns summed losses into means, and an epsilon that the cross-entropy adds to it."""
        return weights.sum(), 1e-6

    def token_logprobs(self, inputs: Float[Array, "B T D"], ids: Int[Array, "B T"]) -> Float[Array, "B T"]:
        """Returns the log-probability of each id in float32, or -inf for an id outside the vocabulary.

        Neither the forward nor the backward pass holds the logits of more than one chunk of positions.
        """

        def logprobs(uncapped: Array, cap: float | None, ids: Array) -> Array:
            is_class = (ids >= 0) & (ids < uncapped.shape[-1])
            return jnp.where(is_class, -cross_entropy.cross_entropy(uncapped, ids, 0.0, cap), -jnp.inf)

        chunk_length = self._chunk_length(inputs)
        if chunk_length is None or self.is_initializing():  # Weights cannot be created within a loop.
            return logprobs(*self._logits_and_cap(inputs), ids)
        layer, variables = self.unbind()

        def chunk_logprobs(inputs: Array, ids: Array) -> Array:
            with context.enter():  # This discards summaries and auxiliary losses, which could not leave the loop.
                uncapped, cap = layer.bind(variables)._logits_and_cap(inputs)
            return logprobs(uncapped, cap, ids)

        return chunks.map_in_chunks(chunk_logprobs, inputs, ids, max_length=chunk_length)

    def __call__(
        self,
        inputs: Float[Array, "... D"],
        class_weights: Real[Array, "... 1"],
        class_ids: Int[Array, "... 1"] | None = None,
        class_probabilities: Float[Array, "... V"] | None = None,
    ) -> NestedMap:
        """Returns the logits, and the cross-entropy of each position and of the batch.

        The sums, `per_example_argmax`, and `per_example_xent` for labels that are not smoothed come from chunks. So a
        compiled step that uses nothing else never holds all logits.
        """
        if (class_ids is None) == (class_probabilities is None):
            raise ConfigError(f"{self.label} needs either class_ids or class_probabilities.")
        weights = jnp.reshape(class_weights, inputs.shape[:-1]).astype(jnp.float32)
        labels = None if class_ids is None else jnp.reshape(class_ids, inputs.shape[:-1])
        is_scoring = context.current().is_scoring
        off_label = 0.0 if is_scoring else self.smoothed_off_label()
        uncapped, cap = self._logits_and_cap(inputs)

        def xent(uncapped: Array, labels: Array | None, targets: Array | None) -> Array:
            if targets is None:
                return cross_entropy.cross_entropy(uncapped, labels, off_label, cap)
            return -jnp.sum(targets * jax.nn.log_softmax(jnp.float32(soft_cap(uncapped, cap))), axis=-1)

        def z_loss(uncapped: Array, *_: object) -> Array:
            return jnp.square(jax.nn.logsumexp(jnp.float32(soft_cap(uncapped, cap)), axis=-1))

        if labels is not None and not off_label and self._chunk_length(inputs):
            is_class = (labels >= 0) & (labels < uncapped.shape[-1])
            per_example_xent = jnp.where(is_class, -self.token_logprobs(inputs, labels), 0)
        else:
            per_example_xent = xent(uncapped, labels, class_probabilities)
        total_xent, argmax = self._weighted_sum(xent, inputs, uncapped, weights, labels, class_probabilities)
        if labels is not None:
            # A label outside the vocabulary has probability 0. The trainer stops at the infinite loss.
            is_unknown = (weights != 0) & ((labels < 0) | (labels >= uncapped.shape[-1]))
            per_example_xent += jnp.where(is_unknown, jnp.inf, 0)
            total_xent += jnp.where(is_unknown.any(), jnp.inf, 0)
        count, epsilon = (weights.sum(), 0.0) if is_scoring else self.denominator(weights)
        if self.z_loss_weight:
            total_z, _ = self._weighted_sum(z_loss, inputs, uncapped, weights, None, None)
            self.add_aux_loss("z_loss", self.z_loss_weight * total_z / jnp.where(count > 0, count, 1))
        logits = soft_cap(uncapped, cap)
        return NestedMap(
            logits=logits,
            log_probs=jax.nn.log_softmax(logits.astype(jnp.float32)).astype(inputs.dtype),
            per_example_xent=per_example_xent,
            per_example_argmax=argmax,
            total_xent=total_xent,
            total_weight=weights.sum(),
            avg_xent=total_xent / jnp.where(count + epsilon > 0, count + epsilon, 1),
            avg_xent_weight=count,
        )

    @nn.nowrap
    def _chunk_length(self, inputs: Float[Array, "... D"]) -> int | None:
        """Returns how many positions of each row go into one chunk, or None if the logits are computed whole."""
        if inputs.ndim < 3 or not getattr(self.get_logits, "is_position_wise", False):
            return None
        length = inputs.shape[1]
        rows = math.prod(inputs.shape[:-1]) // length
        chunk_length = self.chunk_size or chunks.chunk_length(rows, self.num_classes, inputs.shape[-1])
        return chunk_length if chunk_length < length else None

    @nn.nowrap
    def _weighted_sum(
        self,
        loss: Callable[..., Array],
        inputs: Array,
        logits: Array,
        weights: Array,
        labels: Array | None,
        targets: Array | None,
    ) -> tuple[Array, Array]:
        """Returns Σ weights · loss(logits, labels, targets), and the likeliest class at each position.

        In chunks, the logits are recomputed from `inputs`, so that the compiler can drop the whole `logits`.
        """

        def summed(logits: Array, weights: Array, labels: Array | None, targets: Array | None) -> tuple[Array, Array]:
            return jnp.sum(weights * loss(logits, labels, targets)), cross_entropy.argmax(logits)

        chunk_length = self._chunk_length(inputs)
        if chunk_length is None:
            return summed(logits, weights, labels, targets)
        layer, variables = self.unbind()

        def summand(params: PyTree, chunk: PyTree, labels: Array | None) -> tuple[Array, Array]:
            inputs, weights, targets = chunk
            with context.enter():  # Summaries and auxiliary losses were already reported with the whole logits.
                logits, _ = layer.apply({**variables, "params": params}, inputs, method="_logits_and_cap")
            return summed(logits, weights, labels, targets)

        return chunks.sum_in_chunks(summand, variables["params"], (inputs, weights, targets), labels, chunk_length)


class FullSoftmax(BaseSoftmax):
    """A softmax over the logits x·w + b."""

    label_smoothing_apply_for_eval: Annotated[bool, TrainingOnly] = True
    bias_init: Annotated[float, TrainingOnly] = 0.0
    scale_before_logits: bool = False
    feed_forward_tpl: Config[Any] = template_field(FeedForward)

    supports_cache = True

    def setup(self) -> None:
        self.create_child(
            "logits_ffn",
            self.feed_forward_tpl,
            input_dims=self.input_dims,
            output_dims=self.num_classes,
            activation_tpl=Config(Identity),
            bias_init=self.bias_init,
            wt=self.weight_split_dims_mapping.wt,
            out=self.activation_split_dims_mapping.out,
        )

    @position_wise
    def get_logits(self, inputs: Float[Array, "... D"]) -> Float[Array, "... V"]:
        return soft_cap(self._uncapped_logits(inputs), self.soft_cap_logits)

    def _logits_and_cap(self, inputs: Float[Array, "... D"]) -> tuple[Float[Array, "... V"], float | None]:
        if type(self).get_logits is not FullSoftmax.get_logits:
            return self.get_logits(inputs), None
        return self._uncapped_logits(inputs), self.soft_cap_logits

    def _uncapped_logits(self, inputs: Float[Array, "... D"]) -> Float[Array, "... V"]:
        if self.scale_before_logits:
            inputs = inputs * self.input_dims**-0.5
        return self.logits_ffn(inputs)

    def smoothed_off_label(self) -> float:
        smooths = self.label_smoothing_prob and (self.label_smoothing_apply_for_eval or not self.do_eval)
        return self.label_smoothing_prob / (self.num_classes - 1) if smooths else 0.0


class SharedEmbeddingSoftmax(FullSoftmax):
    """A softmax with tied embeddings: the embedding of id i is column i of the output weight."""

    class ActivationSharding(EmbeddingSharding):
        pass

    lookup_style: Annotated[LookupStyle, Layout] = "index"
    scale_sqrt_depth: bool = False

    supports_cache = True

    def emb_lookup(self, ids: Int[Array, "..."]) -> Float[Array, "... D"]:
        x = look_up(self, self.logits_ffn.linear.theta.stored("w"), ids, self.lookup_style, vocab_axis=1)
        return x * self.input_dims**0.5 if self.scale_sqrt_depth else x


class _GShardTable(BaseLayer):
    shape: tuple[int, ...] = ()

    def setup(self) -> None:
        init = WeightInit.Gaussian(1.0)
        wt = self.weight_split_dims_mapping.wt
        self.create_variable(
            "w", WeightHParams(self.shape, init, tensor_split_dims_mapping=wt, dim_names=("id", "model"))
        )


class GShardSharedEmbeddingSoftmax(BaseSoftmax):
    """GShard's tied embeddings: one table [V, D] of unit variance, with logits scaled by 1/√D and no bias."""

    class ActivationSharding(EmbeddingSharding):
        pass

    logits_abs_max: float | None = 0.0
    use_tgt_labels_size_as_loss_denominator: bool = True

    supports_cache = True

    def setup(self) -> None:
        table = Config(_GShardTable, shape=(self.num_classes, self.input_dims))
        self.create_child("embedding", table, wt=self.weight_split_dims_mapping.wt)

    def emb_lookup(self, ids: Int[Array, "..."]) -> Float[Array, "... D"]:
        return look_up(self, self.embedding.theta.stored("w"), ids, "matmul")

    @position_wise
    def get_logits(self, inputs: Float[Array, "... D"]) -> Float[Array, "... V"]:
        wt, out = self.weight_split_dims_mapping.wt, self.activation_split_dims_mapping.out
        logits = self.project(inputs * self.input_dims**-0.5, self.embedding.theta.w, wt, out, flip=True)
        logits = soft_cap(logits, self.soft_cap_logits)
        return jnp.clip(logits, -self.logits_abs_max, self.logits_abs_max) if self.logits_abs_max else logits

    def smoothed_off_label(self) -> float:
        return 0.0 if self.do_eval else self.label_smoothing_prob / self.num_classes

    def denominator(self, weights: Array) -> tuple[Array, float]:
        if self.use_tgt_labels_size_as_loss_denominator:
            return jnp.float32(weights.size), 0.0
        return weights.sum(), 0.0

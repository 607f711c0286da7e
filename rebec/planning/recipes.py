"""Recipes: the checkpoint policy and the microbatches, which change a step's memory and speed but not its result."""

import functools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rebec.layers.checkpoint_policy import AutodiffCheckpointType as Policy
from rebec.layers.checkpoint_policy import custom_policy
from rebec.planning.workload import Workload

# The checkpoint policies to try, from the fastest to the one that needs the least memory.
_POLICIES = (
    Policy.SAVE_DOT_EXCEPT_LOGITS,
    Policy.SAVE_DOT_WITH_NO_BATCH_DIM,
    Policy.SAVE_DOT_EXCEPT_LOGITS_FFN1,
    Policy.SAVE_NOTHING,
)


class Recipe(NamedTuple):
    """The settings that trade a step's memory against its speed: the checkpoint policy and the microbatches."""

    policy: Policy | None  # With None, nothing is recomputed.
    accumulation: int  # The number of parts of a batch, which run in turn.
    microbatches: int  # The number of microbatches that a pipeline makes of each part.


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def own(work: Workload, accumulation: int | None = None) -> Recipe:
    """Returns the checkpoint policy and microbatches that the experiment sets, with another `accumulation` if given."""
    pipeline = work.stack.pipeline
    accumulation = accumulation or work.accumulation
    microbatches = 1
    if pipeline:
        microbatches = pipeline.num_microbatches or max(1, work.rows // accumulation // (pipeline.microbatch_size or 1))
    return Recipe(work.stack.policy, accumulation, microbatches)


def policies(work: Workload, free: Collection[str]) -> list[Policy | None]:
    """Returns the checkpoint policies to try, which are only the experiment's unless "policy" is in `free`.

    The experiment's comes first, and so wins a tie. The last needs the least memory. None means no recomputation.
    """
    if "policy" not in free:
        return [work.stack.policy]
    if work.stack.is_a_loop:
        return [work.stack.policy, *_POLICIES]
    return [work.stack.policy, None, *_POLICIES]


def microbatchings(work: Workload, free: Collection[str], ways: int) -> Iterator[list[tuple[int, int]]]:
    """Yields the (accumulation, microbatches) pairs that would run with the rows sharded `ways` ways.

    Each list holds the pairs of one accumulation, in rising order of accumulation. Either number stays the experiment's
    own unless `free` names it.
    """
    pipeline = work.stack.pipeline
    least = pipeline.num_stages if pipeline and pipeline.circular_repeat > 1 else 1
    unit = pipeline.num_stages if pipeline and pipeline.stream_io else 1
    accumulations = divisors(work.rows // ways) if "accumulation" in free else [work.accumulation]
    for accumulation in accumulations:
        rows = work.rows / accumulation
        counts = [own(work, accumulation).microbatches]
        if pipeline and rows % (pipeline.microbatch_size or 1):
            continue
        if "microbatches" in free:
            counts += divisors(int(rows) // ways)
        counts = [n for n in dict.fromkeys(counts) if n >= least and n % unit == 0 and rows % (n * ways) == 0]
        if counts:
            yield [(accumulation, count) for count in counts]


@functools.cache
def keeps(policy: Policy | None, names: tuple[str, ...], is_batched: bool) -> bool:
    """Returns whether the policy keeps the output of a matmul with these checkpoint names for the backward pass.

    `is_batched` says whether the matmul has a batch dimension. A policy of None keeps everything. For any other, this
    asks JAX by tracing a tiny matmul.
    """
    if policy is None:
        return True

    @functools.partial(jax.checkpoint, policy=custom_policy(policy))
    def block(x: jax.Array) -> jax.Array:
        output = jnp.einsum("bij,bkj->bik" if is_batched else "bij,ckj->bik", x, x)
        return jnp.sin(functools.reduce(checkpoint_name, names, output))

    saved = jax.eval_shape(lambda x: jax.vjp(block, x)[1], jax.ShapeDtypeStruct((1, 2, 3), jnp.float32))
    return any(leaf.shape == (1, 2, 2) for leaf in jax.tree.leaves(saved))

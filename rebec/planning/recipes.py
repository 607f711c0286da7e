"""What is chosen beside the mesh, and leaves the run the same: what is recomputed, and the microbatches."""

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

# From the fastest to the smallest.
_POLICIES = (
    Policy.SAVE_DOT_EXCEPT_LOGITS,
    Policy.SAVE_DOT_WITH_NO_BATCH_DIM,
    Policy.SAVE_DOT_EXCEPT_LOGITS_FFN1,
    Policy.SAVE_NOTHING,
)


class Recipe(NamedTuple):
    policy: Policy | None  # None: nothing is recomputed.
    accumulation: int  # Parts of a batch, which are taken in turn.
    microbatches: int  # Of each part, in a pipeline.


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def own(work: Workload, accumulation: int | None = None) -> Recipe:
    """As the experiment has it, perhaps with another accumulation."""
    pipeline, accumulation = work.stack.pipeline, accumulation or work.accumulation
    microbatches = 1
    if pipeline:
        microbatches = pipeline.num_microbatches or max(1, work.rows // accumulation // (pipeline.microbatch_size or 1))
    return Recipe(work.stack.policy, accumulation, microbatches)


def policies(work: Workload, free: Collection[str]) -> list[Policy | None]:
    """The experiment's own comes first, and so wins a tie. The last needs the least memory."""
    if "policy" not in free:
        return [work.stack.policy]
    return [work.stack.policy, *([] if work.stack.is_a_loop else [None]), *_POLICIES]


def microbatchings(work: Workload, free: Collection[str], ways: int) -> Iterator[list[tuple[int, int]]]:
    """Pairs of accumulation and microbatches that would run with rows split `ways` ways, by rising accumulation."""
    pipeline = work.stack.pipeline
    least = pipeline.num_stages if pipeline and pipeline.circular_repeat > 1 else 1
    unit = pipeline.num_stages if pipeline and pipeline.stream_io else 1
    for accumulation in divisors(work.rows // ways) if "accumulation" in free else [work.accumulation]:
        rows, counts = work.rows / accumulation, [own(work, accumulation).microbatches]
        if pipeline and rows % (pipeline.microbatch_size or 1):
            continue
        if "microbatches" in free:
            counts += divisors(int(rows) // ways)
        counts = [n for n in dict.fromkeys(counts) if n >= least and n % unit == 0 and rows % (n * ways) == 0]
        if counts:
            yield [(accumulation, count) for count in counts]


@functools.cache
def keeps(policy: Policy | None, names: tuple[str, ...], is_batched: bool) -> bool:
    """Whether a product with these checkpoint names is kept for the backward pass. JAX is asked, with a tiny one."""
    if policy is None:
        return True

    @functools.partial(jax.checkpoint, policy=custom_policy(policy))
    def block(x: jax.Array) -> jax.Array:
        product = jnp.einsum("bij,bkj->bik" if is_batched else "bij,ckj->bik", x, x)
        return jnp.sin(functools.reduce(checkpoint_name, names, product))

    saved = jax.eval_shape(lambda x: jax.vjp(block, x)[1], jax.ShapeDtypeStruct((1, 2, 3), jnp.float32))
    return any(leaf.shape == (1, 2, 2) for leaf in jax.tree.leaves(saved))

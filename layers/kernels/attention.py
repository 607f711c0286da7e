"""The one attention function: it picks a kernel, and splits its operands over the mesh.

B: batch, T: queries, S: keys, N: query heads, K: key and value heads, H: head width.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from rebec.core import hardware, sharding
from rebec.layers import context
from rebec.layers.kernels import choice
from rebec.layers.kernels.choice import KernelName
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.kernels.plain import repeat_heads


def attend(
    operands: Operands,
    *,
    kernel: KernelName = "auto",
    cap: float | None = None,
    extra_logit: float | None = None,
    batch_axes: Any = None,
    head_axes: Any = None,
) -> Float[Array, "B T N H"]:
    """Attention by the kernel that suits these operands. Each device gets whole rows and whole heads."""
    case = Case.of(operands, cap, extra_logit)
    name = _choose(kernel, case)

    def call(operands: Operands) -> Array:
        run = functools.partial(choice.load(name).attend, case=case)
        return _with_named_results(run)(operands) if name in choice.FUSED else run(operands)  # The others name theirs.

    run = _with_stages_as_rows(call) if context.current().runs_stages_at_once and name != "plain" else call
    if sharding.current_mesh().size <= 1:
        return run(operands)
    operands, specs = _split(operands, batch_axes, head_axes)
    return jax.shard_map(run, in_specs=(specs,), out_specs=specs.query, check_vma=False)(operands)


def _choose(asked: KernelName, case: Case) -> str:
    """A fused kernel runs only by name, or once the trainer has proved it. It refuses a name that cannot serve."""
    current, device = context.current(), hardware.current()
    if current.is_decoding:
        return "plain"
    current.report.attention_cases.add((case, asked))
    if asked != "auto" and not choice.obstacle_here(asked, case, device):
        return asked
    return current.kernels.get(case) or choice.portable(case, device)


def _with_named_results(run: Callable[[Operands], Array]) -> Callable[[Operands], Array]:
    """Lets a checkpoint policy keep all that a library's backward pass needs, so that its forward pass runs once."""
    named = jax.custom_vjp(lambda operands: run(operands))

    def forward(operands: Operands) -> tuple[Array, Any]:
        output, backward = jax.vjp(run, operands)
        kept = jax.tree.map(lambda x: checkpoint_name(x, "attention_residuals"), backward)
        return checkpoint_name(output, "context"), kept

    named.defvjp(forward, lambda backward, d_output: backward(d_output))
    return named


def _with_stages_as_rows(run: Callable[[Operands], Array]) -> Callable[[Operands], Array]:
    """Makes a pipeline's `vmap` lengthen the batch, so that a kernel still skips work, and runs as it was proved."""
    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def _(stages: int, is_mapped: list[Operands], operands: Operands) -> tuple[Array, bool]:
        rows = operands.query.shape[-4]

        def as_rows(x: Array, has_stages: bool) -> Array:
            x = x if has_stages else x[None]
            return jax.lax.collapse(jnp.broadcast_to(x, (stages, rows, *x.shape[2:])), 0, 2)

        output = run(jax.tree.map(as_rows, operands, is_mapped[0]))
        return output.reshape(stages, rows, *output.shape[1:]), True

    return mappable


def _split(operands: Operands, batch_axes: Any, head_axes: Any) -> tuple[Operands, Any]:
    """The sharding rule: batch and heads are split alike on every operand, and nothing else is."""
    mesh = sharding.current_mesh()
    rows, _, heads, _ = operands.query.shape
    b, n = sharding.fit_spec(PartitionSpec(batch_axes, head_axes), (rows, heads), mesh)
    shards, wanted = sharding.num_shards(n, mesh), sharding.num_shards(head_axes, mesh)
    if shards < wanted:
        context.current().report.notes.add(f"{heads} heads do not split {wanted} ways, so devices repeat that work.")

    # Left whole beside split query heads, several key heads would be paired with the wrong ones.
    shared = operands.key.shape[2] == 1
    kv_heads = 1 if shared else math.lcm(operands.key.shape[2], shards)
    key, value = repeat_heads(operands.key, kv_heads), repeat_heads(operands.value, kv_heads)
    kv_spec = PartitionSpec(b, None, None if shared else n)

    def pairwise(x: Array) -> PartitionSpec:
        """For [B, T] and [B, N, T, S], whose leading sizes may be 1 and are never broadcast first."""
        return PartitionSpec(b if x.shape[0] > 1 else None, n if x.ndim == 4 and x.shape[1] > 1 else None)

    others = jax.tree.map(pairwise, (operands.mask, operands.bias, operands.dropout))
    specs: Any = (PartitionSpec(b, None, n), kv_spec, kv_spec, *others)
    return operands._replace(key=key, value=value), Operands(*specs)

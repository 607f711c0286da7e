"""Times causal attention, forward and backward in bfloat16: ours beside FlexAttention and cuDNN.

Run `python benchmarks/attention.py` on a Hopper GPU, with PyTorch installed. cuDNN has no logit cap, so it does
less work wherever ours has one.
"""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax._src.cudnn import fused_attention_stablehlo as cudnn  # The public function cannot take packed rows.
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rebec.layers.kernels.flash import flash_attention


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    head_dims: int
    cap: float | None
    mean_segment: float


CASES = [Case(8, 2048, 16, 128, 50.0, 1024), Case(2, 8192, 16, 128, 50.0, 1024), Case(32, 1024, 12, 64, None, np.inf)]


def milliseconds(step: Callable[[], Any], wait: Callable[[Any], Any], steps: int = 30) -> float:
    def timed() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        wait(result)
        return (time.perf_counter() - start) * 1e3 / steps

    wait(step())
    time.sleep(0.5)  # The card slows as it heats, which would favour whoever went first.
    return statistics.median(timed() for _ in range(5))


def time_jax(attend: Callable[..., jax.Array], operands: np.ndarray, **packing: np.ndarray) -> float:
    @jax.jit
    def step(qkv: list[jax.Array], d_output: jax.Array, packing: dict[str, jax.Array]) -> Any:
        output, backward = jax.vjp(functools.partial(attend, **packing), *qkv)
        return output, backward(d_output)

    *qkv, d_output = (jnp.asarray(x).astype(jnp.bfloat16) for x in operands)
    return milliseconds(functools.partial(step, qkv, d_output, jax.device_put(packing)), jax.block_until_ready)


def time_ours(case: Case, operands: np.ndarray, ids: np.ndarray) -> float:
    return time_jax(functools.partial(flash_attention, causal=True, cap=case.cap), operands, segment_ids=ids)


def time_cudnn(case: Case, operands: np.ndarray, ids: np.ndarray) -> float:
    attend = functools.partial(cudnn.dot_product_attention, mask_type=cudnn.MaskType.CAUSAL)
    if ids.max() == 1:
        return time_jax(attend, operands)
    # cuDNN wants each segment's size and start, padded with -1. An offset for the row's end gives wrong results.
    sizes = np.stack([np.bincount(row, minlength=ids.max() + 2)[1:] for row in ids])
    starts, sizes = np.where(sizes > 0, sizes.cumsum(1) - sizes, -1), np.where(sizes > 0, sizes, -1)[:, :-1]
    return time_jax(attend, operands, q_seqlen=sizes, kv_seqlen=sizes, q_offsets=starts, kv_offsets=starts)


def time_flex(case: Case, operands: np.ndarray, ids: np.ndarray) -> float:
    *qkv, d_output = (torch.from_numpy(x).cuda().bfloat16().transpose(1, 2).requires_grad_() for x in operands)
    segments = torch.from_numpy(ids).cuda()
    mask = create_block_mask(
        lambda b, _, t, s: (t >= s) & (segments[b, t] == segments[b, s]), case.batch, None, case.length, case.length
    )
    cap = case.cap
    capped = (lambda logit, *_: cap * torch.tanh(logit / cap)) if cap else None
    attend = functools.partial(torch.compile(flex_attention, dynamic=False), score_mod=capped, block_mask=mask, scale=1)
    return milliseconds(lambda: torch.autograd.grad(attend(*qkv), qkv, d_output), lambda _: torch.cuda.synchronize())


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the card.
    print(jax.devices()[0].device_kind)
    for case in CASES:
        rng = np.random.default_rng(0)
        starts = rng.random((case.batch, case.length)) < 1 / case.mean_segment
        starts[:, 0] = True
        ids = starts.cumsum(1, dtype=np.int32)
        operands = rng.standard_normal((4, *case[:4]), np.float32)
        operands[0] *= case.head_dims**-0.5
        ours = time_ours(case, operands, ids)
        print(f"{case}\n  {'ours':14}{ours:.3f} ms", flush=True)
        for name, time_other in (("cuDNN, no cap", time_cudnn), ("FlexAttention", time_flex)):
            other = time_other(case, operands, ids)
            print(f"  {name:14}{other:.3f} ms, {other / ours:.2f} times ours", flush=True)


if __name__ == "__main__":
    main()

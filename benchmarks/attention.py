"""Times causal attention alone, forward and backward in bfloat16: each of Rebec's kernels beside FlexAttention."""

import argparse
import functools
import os
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch_parts

from rebec.core import hardware
from rebec.layers import AttentionMask
from rebec.layers.kernels import choice
from rebec.layers.kernels.operands import Case, Operands

# Rows, the mean length of a document, and the rest: the default model at two lengths, and GPT-2.
WORK = [
    (8, 1024, Case("bfloat16", 2048, 16, 16, 128, causal=True, cap=50.0)),
    (2, 1024, Case("bfloat16", 8192, 16, 16, 128, causal=True, cap=50.0)),
    (32, np.inf, Case("bfloat16", 1024, 12, 12, 64, causal=True)),
]
TOY = [(2, 32, Case("bfloat16", 64, 2, 2, 32, causal=True, cap=50.0))]


def milliseconds(step, wait, steps=20):
    def timed():
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        wait(result)
        return (time.perf_counter() - start) * 1e3 / steps

    wait(step())
    time.sleep(0.5)  # The card slows as it heats, which would favour whoever went first.
    return statistics.median(timed() for _ in range(5))


def time_kernel(name, case, arrays, ids):
    @jax.jit
    def step(query, key, value, d_output, ids):
        mask = AttentionMask(ids, causal=True)
        output, backward = jax.vjp(lambda *qkv: choice.load(name).attend(Operands(*qkv, mask), case), query, key, value)
        return output, backward(d_output)

    query, *others = (jnp.asarray(x).astype(case.dtype) for x in arrays)
    inputs = query * case.head_dims**-0.5, *others, jnp.asarray(ids)
    return milliseconds(functools.partial(step, *inputs), jax.block_until_ready)


def time_flex(case, arrays, ids):
    *qkv, d_output = (torch.tensor(x).to(torch_parts.DEVICE, torch.bfloat16).transpose(1, 2) for x in arrays)
    qkv = [x.requires_grad_() for x in qkv]
    mask = torch_parts.packed_mask(torch.tensor(ids, device=torch_parts.DEVICE))
    attend = torch.compile(torch_parts.attend, dynamic=False)
    return milliseconds(
        lambda: torch.autograd.grad(attend(*qkv, mask, case.cap), qkv, d_output), lambda _: torch_parts.wait()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the card.
    for rows, mean_document, case in TOY if parser.parse_args().toy else WORK:
        random = np.random.default_rng(0)
        ids = 1 + (random.random((rows, case.length)) < 1 / mean_document).cumsum(1, dtype=np.int32)
        arrays = random.standard_normal((4, rows, case.length, case.heads, case.head_dims), np.float32)
        peer = time_flex(case, arrays, ids)
        print(f"{rows} rows ({case})\n  {'FlexAttention':15}{peer:.3f} ms", flush=True)
        for name in ("blockwise", *choice.FUSED):
            if not choice.obstacle_here(name, case, hardware.current()):
                ours = time_kernel(name, case, arrays, ids)
                print(f"  {name:15}{ours:.3f} ms, {peer / ours:.2f}x as fast", flush=True)


if __name__ == "__main__":
    main()

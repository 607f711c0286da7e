"""Sets the planner's estimates beside measured H100 runs, times it on GPT-3 175B, and compiles its first choice.

python benchmarks/planner.py
"""

import json
import math
import subprocess
import sys
import time
from typing import NamedTuple


class Run(NamedTuple):
    name: str
    flags: str  # The model, its batch and its mesh. The planner chooses what is recomputed, and the microbatches.
    step_s: float
    gib: float | None = None


def knobs(**values):
    return "".join(f" --fdl.{name}={value}" for name, value in values.items())


DEFAULT = "--exp=TransformerLmSpmdAdafactor --devices=1" + knobs(OPTIMIZER="adam", BATCH_SIZE=8, MAX_SEQ_LEN=2048)
PLAIN = DEFAULT + knobs(ATTENTION_KERNEL="plain")
GPT2 = "--exp=Gpt2 --devices=1" + knobs(VOCAB_SIZE=50304, BATCH_SIZE=32, MAX_SEQ_LEN=1024)
GPT2_XL = "--exp=Gpt2Small --devices=8 --mesh=8,1,1"
GPT2_XL += knobs(NUM_LAYERS=48, MODEL_DIMS=1600, HIDDEN_DIMS=6400, NUM_HEADS=25, BATCH_SIZE=1024)
GPT_5B = "--exp=Gpt3_6p7B --devices=256 --mesh=1,256,1" + knobs(NUM_LAYERS=24, BATCH_SIZE=2048)
LLAMA = "--exp=Llama --devices=8 --mesh=1,8,1" + knobs(USE_REPEATED_LAYER=True, BATCH_SIZE=16, MAX_SEQ_LEN=4096)
LLAMA += knobs(NUM_LAYERS=32, MODEL_DIMS=4096, HIDDEN_DIMS=11008, NUM_HEADS=32, NUM_KV_HEADS=32)

# docs/planning.md says who measured each.
RUNS = [
    Run("569M, JAX with cuDNN's attention", DEFAULT, 0.108, 20.6),
    Run("569M, PyTorch with FlexAttention", DEFAULT, 0.122, 18.0),
    Run("569M, JAX with plain attention", PLAIN, 0.199, 51),
    Run("GPT-2 124M", GPT2, 0.068),
    Run("GPT-2 1558M", GPT2_XL, 2.80),
    Run("Llama 2 7B", LLAMA, 0.721),
    Run("GPT 5B", GPT_5B, 1.24),
    Run("GPT 175B", "--exp=Gpt3_175B --devices=256 --mesh=1,256,1", 30.1),
]


def first_choice(flags):
    line = [sys.executable, "-m", "rebec", "plan", "--device=h100", "--json", *flags.split()]
    return json.loads(subprocess.check_output(line))["candidates"][0]


def compiled_state_bytes(flags, devices):
    """Of GPT-3 175B's train step, compiled for virtual CPU devices. The state is what the step overwrites."""
    import jax

    from rebec.cli.invocation import parse
    from rebec.resolving.target import open_target

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    with open_target(parse(["--exp=Gpt3_175B", *flags]).request) as ((_, job), _, _):
        program = job.program(job.sample_batch())
    step = program.train_step.lower(program.abstract_state, program.abstract_batch).compile()
    return step.memory_analysis().alias_size_in_bytes


def plan_and_compile_175b():
    start = time.perf_counter()
    best = first_choice("--exp=Gpt3_175B --devices=1024")
    print(f"Planning 175B parameters for 1,024 H100s: {time.perf_counter() - start:.1f} s, {' '.join(best['flags'])}")
    ratio = best["state_bytes"] / compiled_state_bytes(best["flags"], math.prod(best["mesh"]))
    print(f"That compiles, and the planned state is {ratio:.4f}x the compiled program's")


if __name__ == "__main__":
    plan_and_compile_175b()
    for run in RUNS:
        estimate = first_choice(run.flags)
        step_s, gib = estimate["step_s"], estimate["total_bytes"] / 2**30
        memory = f"; {gib:.1f} GiB, {gib / run.gib:.2f}x" if run.gib else ""
        print(f"{run.name}: {step_s:.3g} s, {step_s / run.step_s:.2f}x{memory}; keeps {estimate['checkpoint_policy']}")

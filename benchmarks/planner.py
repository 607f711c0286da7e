"""Sets the planner's estimates beside measured H100 runs, times it on GPT-3 175B, and compiles its first choice.

Some of the planner's constants were chosen with those runs in view. So each run is also estimated with constants that
are fitted afresh to the runs of the other models only.

python benchmarks/planner.py
"""

import contextlib
import functools
import json
import math
import subprocess
import sys
import time
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from scipy import optimize

from rebec.cli.invocation import parse
from rebec.planning import costs, placement, search
from rebec.resolving import plans
from rebec.resolving.target import open_target


class Run(NamedTuple):
    name: str
    flags: str  # The model, its batch and its mesh. The planner chooses what is recomputed, and the microbatches.
    step_s: float
    gib: float | None = None

    @property
    def model(self):
        """Runs of one model are so alike that they are held out together."""
        return self.name.partition(",")[0]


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


# The constants that no separate measurement stands behind, each with the range in which a fit looks for it.
# A fit starts in the middle of each range, and never sees the values that the planner has.
FITTED = {
    (costs, "_ACTIVATION_TRIPS"): (0, 6),
    (costs, "_LAUNCH_S"): (0, 30e-6),
    (placement, "_LINK_SHARE"): (0.2, 1),
    (placement, "_HIDDEN_SHARE"): (0, 0.8),
    (placement, "_START_S"): (0, 50e-6),
    (placement, "_NETWORK_HOP_S"): (0, 50e-6),
}


@functools.cache
def ranking_arguments(flags):
    """What `rebec plan` ranks meshes from. With these, a run can be planned again without tracing its model."""
    invocation = parse(["plan", *flags.split()])
    with mock.patch.object(search, "rank", wraps=search.rank) as rank:
        plans.plan(invocation.request, invocation.flags.devices, "h100")
    return rank.call_args.args


def estimate(run):
    return search.rank(*ranking_arguments(run.flags))[0]


@contextlib.contextmanager
def constants(shares):
    """Within it, each fitted constant lies at this share of its range."""
    with contextlib.ExitStack() as stack:
        for ((module, name), (low, high)), share in zip(FITTED.items(), shares, strict=True):
            stack.enter_context(mock.patch.object(module, name, low + share * (high - low)))
        yield


@functools.cache
def fit_without(model):
    """Least squares on the logarithms of the other models' step times, each with the recipe that is best at first."""
    start = np.full(len(FITTED), 0.5)
    with constants(start):
        planned = {run: estimate(run) for run in RUNS if run.model != model}

    def error(run):
        work, kind, devices, *_ = ranking_arguments(run.flags)
        mesh = placement.Placement(planned[run].mesh, work.axis_names, devices.nodes)
        return math.log(costs.estimate(work, kind, mesh, planned[run].recipe).step_s / run.step_s)

    def errors(shares):
        with constants(shares):
            return list(map(error, planned))

    return optimize.least_squares(errors, start, bounds=(0, 1), ftol=1e-3).x


def held_out_estimate(run):
    with constants(fit_without(run.model)):
        return estimate(run)


def first_choice(flags):
    line = [sys.executable, "-m", "rebec", "plan", "--device=h100", "--json", *flags.split()]
    return json.loads(subprocess.check_output(line))["candidates"][0]


def compiled_state_bytes(flags, devices):
    """Of GPT-3 175B's train step, compiled for virtual CPU devices. The state is what the step overwrites."""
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
        shipped, held_out = estimate(run), held_out_estimate(run)
        line = (
            f"{run.name}: {shipped.step_s / run.step_s:.2f}x the step, and {held_out.step_s / run.step_s:.2f}x held out"
        )
        if run.gib:
            line += f"; {shipped.total_bytes / 2**30 / run.gib:.2f}x the memory"
        print(line)

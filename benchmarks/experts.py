"""Times a step of a Llama with 32 experts and one with 4, without the optimizer. Each token takes 2 experts.

python benchmarks/experts.py
"""

import argparse
import time

import jax
import measuring
import numpy as np

import rebec
from rebec import experiments
from rebec.core import heap, runtime
from rebec.resolving.resolve import resolve

MODEL = {"NUM_LAYERS": 2, "MODEL_DIMS": 256, "HIDDEN_DIMS": 512, "NUM_HEADS": 4, "VOCAB_SIZE": 512}
MODEL |= {"MAX_SEQ_LEN": 256, "FPROP_DTYPE": "float32", "ICI_MESH_SHAPE": [1, 1, 1]}


def timed_step(clock, **knobs):
    """Returns a function that computes the gradients of a batch of random tokens, and returns the seconds it took."""
    job = resolve(experiments.Llama(**MODEL | knobs)).job
    shape = (knobs["BATCH_SIZE"], MODEL["MAX_SEQ_LEN"])
    ids, labels = np.random.default_rng(0).integers(MODEL["VOCAB_SIZE"], size=(2, *shape), dtype=np.int32)
    batch = rebec.NestedMap(ids=ids, labels=labels, weights=np.ones(shape, "f4"), paddings=np.zeros(shape, "f4"))
    batch.update(segment_ids=np.ones(shape, "i4"), segment_pos=np.indices(shape, "i4")[1])
    program = job.program(batch)
    state, batch = program.initial_state(), program.model.put(batch)
    gradients = jax.jit(program.gradients, compiler_options=runtime.compiler_options(deterministic=False))
    jax.block_until_ready(gradients(state, batch))

    def run():
        start = clock()
        jax.block_until_ready(gradients(state, batch))
        return clock() - start

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16, help="The rows of 256 tokens in a batch.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--repeated", action="store_true", help="Loop over one compiled layer.")
    parser.add_argument("--cpu_time", action="store_true", help="Count CPU time, which suits a busy machine.")
    args = parser.parse_args()
    heap.keep_freed_memory()  # As the `rebec` command does.
    clock = time.process_time if args.cpu_time else time.perf_counter
    knobs = {"BATCH_SIZE": args.rows, "USE_REPEATED_LAYER": args.repeated}
    few, many = (timed_step(clock, NUM_EXPERTS=count, EXPERTS_PER_TOKEN=2, **knobs) for count in (4, 32))
    dense = timed_step(clock, HIDDEN_DIMS=2 * MODEL["HIDDEN_DIMS"], **knobs)
    rounds = np.array([(dense(), few(), many()) for _ in range(args.rounds)])
    print("Dense, 4 and 32 experts:", ", ".join(f"{1000 * s:,.0f} ms" for s in np.median(rounds, axis=0)))
    print("Time with 32 experts, over 4:", measuring.ratio(rounds[:, 2] / rounds[:, 1]))
    print("Time with 4 experts, over a dense block as wide as two:", measuring.ratio(rounds[:, 1] / rounds[:, 0]))


if __name__ == "__main__":
    main()

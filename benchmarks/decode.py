"""The time of a decoded token, early and late in a text, with random weights, in float32.

python benchmarks/decode.py [--positions=1024] [EXPERIMENT ...]
"""

import argparse
import itertools
import statistics
import time

from rebec.core import heap
from rebec.inference.decoder import Decoder
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lookup
from rebec.weights.initial_values import initial_weights

TIMED = 30  # Tokens at each place. Their median counts.


def milliseconds(read, ids, ends):
    read(ids[: ends[0] - 1])
    times = [time.perf_counter()]
    for end in ends:
        read(ids[:end])
        times.append(time.perf_counter())
    return 1000 * statistics.median(after - before for before, after in itertools.pairwise(times))


def measure(name, positions, repeated):
    knobs = {"USE_REPEATED_LAYER": str(repeated), "FPROP_DTYPE": "float32"}
    job = resolve(lookup.find(name)(), Overrides(knobs), refit=True).job
    model = job.bound_model(job.sample_batch())
    decoder, ids = Decoder(model, initial_weights(model, seed=0)), [2 + index % 256 for index in range(positions)]
    early, late = range(2, 2 + TIMED), range(positions - TIMED, positions)
    short, long = decoder.reader(1, early.stop), decoder.reader(1, positions)
    return [
        milliseconds(short, ids, early),
        milliseconds(long, ids, early),
        milliseconds(long, ids, late),
        milliseconds(lambda ids: decoder.logits(ids, [len(ids) - 1]), ids, late[:3]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", default=["TinyLm"])
    parser.add_argument("--positions", type=int, default=1024)
    arguments = parser.parse_args()
    heap.keep_freed_memory()  # As the command does.
    print(f"ms per token: in a short text; at the start and at the end of {arguments.positions}; there, with no cache")
    for name, repeated in itertools.product(arguments.experiments, (False, True)):
        figures = "".join(f"{ms:10.2f}" for ms in measure(name, arguments.positions, repeated))
        print(f"{name + ', repeated' * repeated:<28}{figures}", flush=True)


if __name__ == "__main__":
    main()

"""Times `rebec golden` on 100 experiments beside one `rebec show`, each as a whole command.

python benchmarks/golden.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAB = """
import rebec
from rebec.experiments import Llama, TinyBert, TinyLm, TinyPipelineLm

for index in range(100):
    base = (TinyLm, TinyBert, TinyPipelineLm, Llama)[index % 4]
    knobs = {"HIDDEN_DIMS": 128 + 8 * index, "LEARNING_RATE": 1e-3 / (1 + index), "NUM_TRAIN_STEPS": 1000 + index}
    rebec.register(type(f"Rung{index}", (base,), knobs))
"""


def seconds(folder, *arguments):
    command = [sys.executable, "-m", "rebec", *arguments, "--module=ladder"]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ladder.py").write_text(LAB)
        seconds(folder, "golden", "golden", "--update")
        rounds = [(seconds(folder, "show", "--exp=Rung0"), seconds(folder, "golden", "golden")) for _ in range(3)]
    show, golden = map(statistics.median, zip(*rounds, strict=True))
    print(f"show {show:.1f} s, golden on 100 experiments {golden:.1f} s: {golden / show:.2f}x")

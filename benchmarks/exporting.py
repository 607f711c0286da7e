"""Measures the peak memory of exporting a Llama of 2 GB, from a run and from a folder of Transformers."""

import sys
import tempfile
import time
from pathlib import Path

from measuring import run

KNOBS = {"NUM_LAYERS": 24, "MODEL_DIMS": 1280, "HIDDEN_DIMS": 3456, "NUM_HEADS": 20, "NUM_KV_HEADS": 20}
KNOBS |= {"VOCAB_SIZE": 32_000, "SEPARATE_EMBEDDING": False, "USE_REPEATED_LAYER": True}
KNOBS |= {"OPTIMIZER": "sgd", "NUM_TRAIN_STEPS": 1, "BATCH_SIZE": 1, "MAX_SEQ_LEN": 8, "EVAL_INTERVAL_STEPS": 0}
WITH_SHARD_SIZE = """
import sys
from rebec import cli
from rebec.experiments.open_models import shards
shards.SHARD_BYTES = int(sys.argv[1])
sys.exit(cli.main(sys.argv[2:]))
"""


def export(title, shard_bytes, to, *flags):
    began = time.monotonic()
    _, peak_gib = run([sys.executable, "-c", WITH_SHARD_SIZE, str(shard_bytes), "export", f"--to={to}", *flags])
    sizes = [file.stat().st_size / 1e9 for file in to.glob("*.safetensors")]
    print(
        f"{title}: {sum(sizes):.2f} GB, the largest file {max(sizes):.2f} GB. "
        f"Peak memory {peak_gib * 2**30 / 1e9:.2f} GB, in {time.monotonic() - began:.0f} s"
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "text.txt").write_text("A few words to train on. " * 100)
        trained = f"--job_log_dir={scratch / 'run'}"
        knobs = [f"--fdl.{name}={value}" for name, value in (KNOBS | {"TRAIN_DATA": scratch / "text.txt"}).items()]
        run([sys.executable, "-m", "rebec", "--exp=Llama", trained, *knobs])
        export("A run, in small shards", 10**8, scratch / "small", trained, "--format=hf")
        export("A run, as one file", 10**8, scratch / "file", trained)
        export("hf:FOLDER, in one shard", 5 * 10**9, scratch / "again", f"--exp=hf:{scratch / 'small'}", "--format=hf")


if __name__ == "__main__":
    main()

"""Trains ShakespeareLm on the first 90% of a text file, and prints its loss on the last 10%.

python benchmarks/shakespeare.py tiny-shakespeare.txt [--fdl.KNOB=VALUE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def rebec(*arguments: str) -> Any:
    line = [sys.executable, "-m", "rebec", *arguments, "--json"]
    if (done := subprocess.run(line, stdout=subprocess.PIPE)).returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main(path: Path, flags: list[str]) -> None:
    text = path.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        first, last, run = Path(folder, "first.txt"), Path(folder, "last.txt"), f"--job_log_dir={folder}/run"
        first.write_text(text[: len(text) * 9 // 10], encoding="utf-8")
        last.write_text(text[len(text) * 9 // 10 :], encoding="utf-8")
        cache = f"--cache_dir={folder}/cache"
        rebec(
            "train", "--exp=ShakespeareLm", f"--fdl.TRAIN_DATA={first}", f"--fdl.EVAL_DATA={last}", run, cache, *flags
        )
        parameters, score = rebec("show", run)["parameters"], rebec("eval", run, cache)
    print(
        f"{parameters:,} parameters, {score['step']:,} steps: "
        f"{score['loss']:.4f} nats per byte, over {score['tokens']:,} held-out tokens"
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])

"""What each release has stored still opens, and trains on as it would have then."""

import json
import shutil
from pathlib import Path

import pytest

from support import command, rows

RUNS = sorted(Path(__file__).parent.glob("stored/*/runs/*"))


def chunks():
    return {file: file.stat().st_mtime_ns for file in Path("copy/cache").glob("tokens/*/chunks/*")}


def test_there_is_something_to_open():
    assert {"1.0.0"} <= {run.parents[1].name for run in RUNS}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_a_stored_run_resumes_from_its_stored_tokens(run):
    shutil.copytree(run.parents[1], "copy")
    folder, before = f"copy/runs/{run.name}", chunks()
    losses = json.loads(Path("copy/losses.json").read_text())[run.name]
    data = "copy/sums.jsonl" if run.name == "Examples" else "copy/sums.txt"
    flags = [f"--fdl.TRAIN_DATA={data}", f"--fdl.NUM_TRAIN_STEPS={len(losses)}", "--cache_dir=copy/cache"]
    outcome = command(f"--job_log_dir={folder}", *flags)
    assert outcome.status == 0 and "Resuming from step 3" in outcome.err, outcome.err
    assert [row["loss"] for row in rows(folder)] == pytest.approx(losses, rel=1e-4)
    assert chunks() == before != {}

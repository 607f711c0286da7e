"""The processes of a job compare their data before they train."""

from pathlib import Path

import pytest

from support import free_port, small_flags, start_process


@pytest.mark.slow
def test_two_processes_that_hold_different_files_are_refused(text_file):
    flags = [*small_flags({"a.txt": 1, "b.txt": 1}), "--mesh=1,2,1", f"--job_log_dir={Path('run').absolute()}"]
    flags += ["--multiprocess_gpu", f"--server_addr=127.0.0.1:{free_port()}", "--num_hosts=2"]
    pair = []
    for index in "01":
        Path(index).mkdir()
        Path(index, "a.txt").write_text(text_file.read_text())
        Path(index, "b.txt").write_text(text_file.read_text().replace("times", index))
        pair.append(start_process(*flags, f"--host_idx={index}", cwd=index))
    errors = "".join(each.communicate(timeout=300)[1] for each in pair)
    assert [each.returncode for each in pair] == [2, 2], errors
    assert "Processes 0 and 1 have different data for the input train: the tokens of b.txt differ" in errors
    assert not Path("run").exists()

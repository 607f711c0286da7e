"""Publishing and locking, which runs, exports and caches share."""

import itertools
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from rebec.core import locks, publishing

OLD = {"config": b"old", "deep/weights": b"old", "stale": b"old"}
NEW = {"config": b"new", "deep/weights": b"new", "added": b"new"}


def visible(folder):
    return {name: Path(folder, name).read_bytes() for name in {*OLD, *NEW, "notes"} if Path(folder, name).exists()}


def publish(folder):
    with publishing.replacing(Path(folder), stale=OLD) as draft:
        (draft / "deep").mkdir()
        for name, content in NEW.items():
            (draft / name).write_bytes(content)


def test_a_kill_at_any_moment_leaves_all_old_files_or_all_new_ones(monkeypatch):
    publishing.write_together(Path("out"), OLD | {"notes": b"mine"})
    old, new, moments = visible("out"), NEW | {"notes": b"mine"}, itertools.count()

    def after_a_copy(action):
        def acting(*arguments, **options):
            subprocess.run(["cp", "-a", "out", f"killed_{next(moments)}"], check=True)
            return action(*arguments, **options)

        return acting

    with monkeypatch.context() as patch:
        for name in ("replace", "symlink", "link", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        publish("out")
    killed = sorted(Path().glob("killed_*"), key=lambda path: int(path.name.split("_")[1]))
    assert [state for state, _ in itertools.groupby(map(visible, killed))] == [old, new]
    for folder in [*killed, Path("out")]:
        publish(folder)
        assert visible(folder) == new and not any(path.is_symlink() for path in folder.rglob("*"))
        assert sorted(os.listdir(folder)) == ["added", "config", "deep", "notes"]


@pytest.mark.parametrize("lacking", ["symlink", "link"])
def test_a_file_system_without_links_is_served_too(monkeypatch, lacking):
    def refuse(*_):
        raise PermissionError

    publishing.write_together(Path("out"), OLD)
    monkeypatch.setattr(os, lacking, refuse)
    publish("out")
    assert visible("out") == NEW


@pytest.fixture
def _brief_locks(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_EVERY_S", 0.05)


def refuse():
    raise BlockingIOError


@pytest.mark.usefixtures("_brief_locks")
def test_a_second_writer_is_refused_or_waits_for_its_turn():
    is_waiting, order = threading.Event(), []

    def second():
        with locks.Lock(Path("lock")).held(is_waiting.set):
            order.append("second")

    with locks.Lock(Path("lock")).held(refuse):
        with pytest.raises(BlockingIOError), locks.Lock(Path("lock")).held(refuse):
            pass
        (thread := threading.Thread(target=second)).start()
        assert is_waiting.wait(60)
        order.append("first")
    thread.join()
    assert order == ["first", "second"] and not os.listdir()


def test_the_lock_of_a_dead_process_is_taken_at_once(monkeypatch):
    monkeypatch.setattr(locks, "_POLL_S", None)  # Any wait would raise.
    with locks.Lock(Path("lock")).held(refuse):
        shutil.copy("lock", "left")
    ended = subprocess.Popen(["true"])
    os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
    for _ in ("before its parent has waited for it", "and after"):
        Path("lock").write_text(json.dumps(json.loads(Path("left").read_text()) | {"pid": ended.pid}))
        with (lock := locks.Lock(Path("lock"))).held(refuse):
            assert not lock.is_lost()
        ended.wait()


def test_a_lock_that_is_not_renewed_lapses_and_its_holder_finds_out(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_EVERY_S", 1000)
    monkeypatch.setattr(locks, "STALE_AFTER_S", 0.1)
    frozen, second = locks.Lock(Path("lock")), locks.Lock(Path("lock"))
    with frozen.held(refuse), second.held(refuse):
        assert frozen.is_lost() and not second.is_lost()

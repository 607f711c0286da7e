"""Decides whether the code that a run has stored may be executed."""

import contextlib
import os
import tempfile
import uuid
from pathlib import Path

import platformdirs

from rebec.core import storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.runs.directory import RunDirectory

ACCOUNT_VARIABLE = "REBEC_ACCOUNT"  # A launcher passes its account to the job, whose home folder may differ.


def account() -> str | None:
    """Returns a random ID for this user account, which runs record, or None if it cannot be stored."""
    if inherited := os.environ.get(ACCOUNT_VARIABLE):
        return inherited
    file = platformdirs.user_config_path("rebec") / "account"
    with contextlib.suppress(OSError):
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                print(uuid.uuid4().hex, file=draft, flush=True)
                os.link(draft.name, file)  # Of several processes, only the first succeeds.
    with contextlib.suppress(OSError):
        return file.read_text().strip() or None
    return None


def check(run: RunDirectory) -> None:
    """Refuses a run that another account wrote. File ownership is not enough, as a download belongs to its receiver."""
    accounts = {start.get("account") for start in run.starts}
    if storage.is_remote(run.path):
        is_own = None not in accounts and accounts == {account()}
    else:
        is_own = accounts <= {None, account()} and _owns(run.kept)
    if not is_own:
        raise ConfigError(
            f"{run.path} holds code that this account is not known to have written, and opening the run would execute "
            f"it. Read {run.path / 'experiment' / 'source'}, and if you trust it, pass "
            f"{option('--trust_remote_code')}. `rebec report`, `rebec export` without --format=hf, and INIT_FROM "
            "run no code."
        )


def _owns(folder: Path) -> bool:
    """Returns whether the current user owns the run's records and code, both the links and their targets."""
    paths = [folder, folder / "run.json", folder / "spare.json", *folder.glob("source"), *folder.glob("source/**/*")]
    return all(path.lstat().st_uid == os.geteuid() == path.stat().st_uid for path in paths if path.exists())

"""`hf:NAME` and `hf:NAME@REVISION`: a model on the Hugging Face Hub, or a folder that is laid out like one."""

import functools
import re
from pathlib import Path

from rebec.core.errors import ConfigError, require

PREFIX = "hf:"

_COMMIT = re.compile("[0-9a-f]{40}")
_LONGEST_CAUSE = 300
_SMALL_FILES = ("config.json", "tokenizer_config.json")  # Every model or tokenizer has one, and we read it anyway.


def is_on_hub(source: object) -> bool:
    """Whether this is `hf:NAME`, for a name that is no path."""
    if not isinstance(source, str) or not source.startswith(PREFIX):
        return False
    name = source.removeprefix(PREFIX)
    return not (name.startswith(("/", ".", "~")) or "://" in name or Path(name).exists())


def without_revision(source: str) -> str:
    return source.partition("@")[0] if is_on_hub(source) else source


def pinned(source: str) -> str:
    """`hf:NAME@COMMIT`, with the commit at which the branch or tag stood when it was first asked for."""
    if not is_on_hub(source) or _COMMIT.fullmatch(source.partition("@")[2]):
        return source
    return f"{without_revision(source)}@{_fetched(source, _SMALL_FILES).name}"  # A snapshot is named by its commit.


def folder(source: str, patterns: tuple[str, ...]) -> Path:
    """A local folder with the model's files that match the patterns, which are fetched if need be."""
    if is_on_hub(source):
        return _fetched(pinned(source), patterns)
    name = source.removeprefix(PREFIX)
    if "://" in name or not (local := Path(name).expanduser()).is_dir():
        raise ConfigError(f"{name} is no folder. After {PREFIX}, give a model's folder, or its OWNER/NAME on the Hub.")
    return local


def forget_commits() -> None:
    """Lets the next command of this process ask the Hub again."""
    _fetched.cache_clear()


@functools.cache  # Each part of a job asks again, and all must get the same answer.
def _fetched(source: str, patterns: tuple[str, ...]) -> Path:
    name, has_revision, revision = source.removeprefix(PREFIX).partition("@")
    if has_revision and not revision:
        raise ConfigError(f"{source} needs a branch, a tag or a commit after the @.")
    hub, tqdm = require("huggingface_hub", "hf"), require("huggingface_hub.utils", "hf").tqdm
    late = functools.partialmethod(tqdm.__init__, delay=1)  # No bars for files that are already here.
    bar = type("LateBar", (tqdm,), {"__init__": late})
    try:
        found = hub.snapshot_download(name, revision=revision or None, allow_patterns=list(patterns), tqdm_class=bar)
    except Exception as error:  # The errors of its HTTP client and its Xet client share no other base class.
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:_LONGEST_CAUSE].rstrip(".") or type(error).__name__
        raise ConfigError(
            f"{source.removeprefix(PREFIX)!r} is no folder, and could not be fetched from the Hub ({cause}). Check the "
            "name and the network; a gated or private model needs `hf auth login`. For a machine without a network, "
            "run `rebec prepare` first on one that shares its Hugging Face cache."
        ) from None
    return Path(found)

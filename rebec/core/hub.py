"""Resolves `hf:NAME` and `hf:NAME@REVISION`, which name a Hugging Face Hub model or a folder with its layout."""

import functools
import re
from pathlib import Path

from rebec.core.errors import ConfigError, require

PREFIX = "hf:"

_COMMIT = re.compile("[0-9a-f]{40}")
_LONGEST_CAUSE = 300
# Fetching these files reveals the commit. Every model or tokenizer has one of them, which is needed anyway.
_SMALL_FILES = ("config.json", "tokenizer_config.json")


def is_on_hub(source: object) -> bool:
    """Returns whether `source` is `hf:NAME` with a name on the Hub, rather than a path."""
    if not isinstance(source, str) or not source.startswith(PREFIX):
        return False
    name = source.removeprefix(PREFIX)
    return not (name.startswith(("/", ".", "~")) or "://" in name or Path(name).exists())


def without_revision(source: str) -> str:
    return source.partition("@")[0] if is_on_hub(source) else source


def pinned(source: str) -> str:
    """Returns `hf:NAME` or `hf:NAME@REVISION` as `hf:NAME@COMMIT`. A local path is returned unchanged.

    The Hub is asked only once, so later calls give the same commit even if the branch has moved.
    """
    if not is_on_hub(source) or _COMMIT.fullmatch(source.partition("@")[2]):
        return source
    return f"{without_revision(source)}@{_fetched(source, _SMALL_FILES).name}"  # A snapshot is named by its commit.


def folder(source: str, patterns: tuple[str, ...]) -> Path:
    """Returns a local folder with the model's files that match the glob `patterns`, downloading them if necessary."""
    if is_on_hub(source):
        return _fetched(pinned(source), patterns)
    name = source.removeprefix(PREFIX)
    if "://" in name or not Path(name).expanduser().is_dir():
        raise ConfigError(f"{name} is no folder. After {PREFIX}, give a model's folder, or its OWNER/NAME on the Hub.")
    return Path(name).expanduser()


def forget_commits() -> None:
    """Clears the cached answers of the Hub, so that the next command in this process resolves revisions anew."""
    _fetched.cache_clear()


@functools.cache  # Each part of a job asks again, and all must get the same answer.
def _fetched(source: str, patterns: tuple[str, ...]) -> Path:
    name, has_revision, revision = source.removeprefix(PREFIX).partition("@")
    if has_revision and not revision:
        raise ConfigError(f"{source} needs a branch, a tag or a commit after the @.")
    hub = require("huggingface_hub", "hf")
    tqdm = require("huggingface_hub.utils", "hf").tqdm
    # The progress bar appears only after a second, so that files that are already cached show none.
    bar = type("DelayedBar", (tqdm,), {"__init__": functools.partialmethod(tqdm.__init__, delay=1)})
    try:
        path = hub.snapshot_download(name, revision=revision or None, allow_patterns=list(patterns), tqdm_class=bar)
    except Exception as error:  # The errors of its HTTP client and its Xet client share no other base class.
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:_LONGEST_CAUSE].rstrip(".") or type(error).__name__
        raise ConfigError(
            f"{source.removeprefix(PREFIX)!r} is no folder, and could not be fetched from the Hub ({cause}). Check the "
            "name and the network; a gated or private model needs `hf auth login`. For a machine without a network, "
            "run `rebec prepare` first on one that shares its Hugging Face cache."
        ) from None
    return Path(path)

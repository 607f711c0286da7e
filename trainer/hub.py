"""`hf:NAME`: a model on the Hugging Face Hub, or a folder that is laid out like one."""

from collections.abc import Sequence
from pathlib import Path

from rebec.layers.errors import ConfigError, require

PREFIX = "hf:"


def folder(name: str, patterns: Sequence[str]) -> Path:
    """A local folder with the model's files that match the patterns, which are fetched if need be."""
    name = name.removeprefix(PREFIX)
    if (local := Path(name).expanduser()).is_dir():
        return local
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no folder {name}. After {PREFIX}, name a model's folder or its name on the Hub.")
    hub = require("huggingface_hub", "hf")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"{name!r} is no folder, and could not be fetched from the Hub: {cause}") from None

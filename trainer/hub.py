"""`hf:NAME`: a model on the Hugging Face Hub, or a folder that is laid out like one."""

import functools
from pathlib import Path

from rebec.layers.errors import ConfigError, require

PREFIX = "hf:"


def folder(name: str, patterns: tuple[str, ...]) -> Path:
    """A local folder with the model's files that match the patterns, which are fetched if need be."""
    name = name.removeprefix(PREFIX)
    if (local := Path(name).expanduser()).is_dir():
        return local
    if local.exists() or name.startswith(("/", ".", "~")) or "://" in name:
        raise ConfigError(f"{name} is no folder. After {PREFIX}, give a model's folder, or its OWNER/NAME on the Hub.")
    return _fetched(name, patterns)


@functools.cache  # Each part of a job asks again, and the Hub would be asked each time.
def _fetched(name: str, patterns: tuple[str, ...]) -> Path:
    hub, tqdm = require("huggingface_hub", "hf"), require("huggingface_hub.utils", "hf").tqdm
    late = functools.partialmethod(tqdm.__init__, delay=1)  # No bars for files that are already here.
    bar = type("LateBar", (tqdm,), {"__init__": late})
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=bar))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise ConfigError(
            f"{name!r} is no folder, and could not be fetched from the Hub ({cause}). Check the name and the network; "
            "a gated or private model needs `hf auth login`."
        ) from None

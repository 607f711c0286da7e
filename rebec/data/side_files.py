"""Tells data from the files that other programs save beside it, such as indexes and descriptions."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from rebec.core.errors import ConfigError

# `datasets` saves these two beside the shards of a dataset, and the third beside the folders of its splits.
_STATE = "state.json"
_INFO = "dataset_info.json"
_SPLITS = "dataset_dict.json"


def data_among(found: Sequence[Path]) -> list[Path]:
    """Returns the data files for which the files that a folder or a glob has given stand, in their order."""
    present = set(found)
    shards_in = functools.cache(_shards_in)

    def data_of(file: Path) -> list[Path]:
        if file.name == _SPLITS:
            _refuse_several_splits(file)
            return []
        if file.name == _STATE and (shards := shards_in(file.parent)) is not None:
            return shards
        if file.name == _INFO and shards_in(file.parent) is not None:
            return []
        # `Dataset.map` and `Dataset.shuffle` leave their results among the shards.
        if file.match("cache-*.arrow") and len(found) > 1 and shards_in(file.parent) is not None:
            return []
        if file.suffix == ".idx" and file.with_suffix(".bin").is_file():
            return [file.with_suffix(".bin")]
        # Dolma lists the source of each document in a table that is named after the tokens' file.
        if file.name.endswith(".csv.gz") and file.with_suffix("").with_suffix(".npy") in present:
            return []
        return [file]

    return list(dict.fromkeys(data for file in found for data in data_of(file)))


def _listed(file: Path, key: str) -> list[object] | None:
    try:
        return list(json.loads(file.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _shards_in(folder: Path) -> list[Path] | None:
    """Returns the shards of the dataset that `datasets` has saved in a folder, or None if it has saved none there."""
    entries = _listed(folder / _STATE, "_data_files")
    if entries is None:
        return None
    shards = [folder / Path(str(entry.get("filename"))).name for entry in entries if isinstance(entry, dict)]
    for shard in shards:
        if not shard.is_file():
            raise ConfigError(f"{shard} is missing, and {_STATE} lists it. Save or copy the dataset again.")
    return shards


def _refuse_several_splits(file: Path) -> None:
    splits = list(map(str, _listed(file, "splits") or ()))
    if len(splits) != 1:
        example = "train" if "train" in splits or not splits else splits[0]
        raise ConfigError(
            f"{file.parent} holds the splits of a dataset ({', '.join(splits):.200}), which must not be mixed. Name "
            f"one split's folder, such as {file.parent / example}, and another for evaluation in EVAL_DATA."
        )

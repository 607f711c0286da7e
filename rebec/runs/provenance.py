"""What travels with weights: the settings, the tokenizer and the positions that they were trained with.

A run has these in its records, and an exported file in its metadata. Shapes show none of them.
"""

import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rebec.core import hub, storage, tags, tensor_files
from rebec.core.errors import ConfigError
from rebec.data import tokenizers
from rebec.data.tokenizers import Tokenizer
from rebec.runs import settings
from rebec.runs.directory import RunDirectory, holds_a_run
from rebec.runs.settings import Change
from rebec.weights import checkpoints

RATE, ROW_LENGTH = "train.learner.optimizer.learning_rate", "train_input.seq_len"  # A fine-tune starts from these.
SOURCE = "train.init_from"

_METADATA_KEY = "provenance"
_EXPERTS = ".moe_layer_tpl"
_INNER_STACKS = {"pipeline_stage": "num_pipeline_stages", "block": "x_times"}  # Each with a field that is beside it.


class Provenance(NamedTuple):
    source: str
    settings: Mapping[str, Any] = {}  # As a run stores them. A Pax checkpoint or another program's file has none.
    tokenizer: str | None = None  # As TOKENIZER takes it. None: nothing says what the ids stand for.
    positions: int | None = None  # The trained rows of a table of positions. None: all that there are.
    code: Mapping[str, Any] | None = None  # Checksums of the user's code that trained them, if those were recorded.
    is_lost: bool = False  # Whether they are a run's, whose records are missing or damaged.


def read(source: str) -> Provenance | None:
    """That of the weights at a path, as INIT_FROM takes it; None if nothing is there. No stored code is run."""
    path = storage.as_path(source)
    if holds_a_run(path):
        return of_checkpoint(_remote_run(source) if storage.is_remote(source) else RunDirectory(path), None)
    if storage.is_remote(source) or not path.exists():
        return None
    if (file := path / tensor_files.WHOLE if path.is_dir() else path).is_file():
        return _of_file(source, file)
    folders = path.resolve().parents if (path / "manifest").is_dir() else ()  # A checkpoint lies within its run.
    run = next(filter(holds_a_run, folders), None)
    return of_checkpoint(RunDirectory(run), checkpoints.Checkpoint(path.resolve()).step) if run else Provenance(source)


@functools.cache
def _remote_run(source: str) -> RunDirectory:
    """The local copy of its tokenizer lasts only as long as this object."""
    return RunDirectory(source)


def of_run(run: RunDirectory) -> Provenance:
    """As of the run's latest start."""
    return _before(run, math.inf)


def of_checkpoint(run: RunDirectory, step: int | None) -> Provenance:
    """That of this step, or of the newest one. A later start may have been allowed other settings."""
    newest = max((checkpoint.step for checkpoint in checkpoints.saved(run.checkpoints)), default=math.inf)
    return _before(run, newest if step is None else step)


def _before(run: RunDirectory, step: float) -> Provenance:
    """As of the latest start that began before this step, and so trained it."""
    try:
        table, tokenizer, starts = dict(run.settings), run.tokenizer, run.starts
    except ConfigError:  # The weights outlive damaged records.
        kept = run.kept / "tokenizer"
        return Provenance(str(run.path), tokenizer=os.path.abspath(kept) if kept.is_dir() else None, is_lost=True)
    while len(starts) > 1 and starts[-1]["step"] >= step:
        replaced = run.kept / f"before_start_{len(starts)}" / "tokenizer"
        *starts, later = starts
        table |= later["replaced"]
        if (earlier := starts[-1]["tokenizer"]) != later["tokenizer"]:
            folder = replaced if (replaced / str(earlier["file"])).exists() else run.kept / "tokenizer"
            tokenizer = os.path.abspath(folder / earlier["file"]) if earlier["file"] else tokenizers.BYTES
    has_read_bytes = table.get("train_input.tokenizer") is not None and not starts[-1]["raw_ids"]
    is_known = tokenizer != tokenizers.BYTES or has_read_bytes
    positions = starts[-1]["positions"] or (None if table.get(SOURCE) else table.get(ROW_LENGTH))
    return Provenance(str(run.path), table, tokenizer if is_known else None, positions, starts[-1].get("code"))


def _of_file(source: str, file: Path) -> Provenance:
    if _METADATA_KEY not in (metadata := tensor_files.metadata(file)):
        return Provenance(source)
    try:
        content = json.loads(metadata[_METADATA_KEY])
        tokenizer = {None: None, "bytes": tokenizers.BYTES, "packed": os.path.abspath(file)}[content["tokenizer"]]
        return Provenance(source, dict(content["settings"]), tokenizer, content["positions"], content.get("code"))
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"The metadata of {file} is damaged. Export the weights again.") from None


def as_metadata(provenance: Provenance) -> dict[str, str]:
    """For a safetensors file, which then needs no file beside it."""
    table = {
        path: x for path, x in provenance.settings.items() if path.startswith("model") or path in (RATE, ROW_LENGTH)
    }
    if hub.is_on_hub(source := provenance.settings.get(SOURCE)):  # A path would mean nothing elsewhere.
        table[SOURCE] = source
    content: dict[str, Any] = {"settings": table, "tokenizer": provenance.tokenizer, "positions": provenance.positions}
    content |= {"code": provenance.code}
    if provenance.tokenizer in (None, tokenizers.BYTES):
        return {_METADATA_KEY: json.dumps(content)}
    packed = tokenizers.as_metadata(tokenizers.load(str(provenance.tokenizer)))
    return {_METADATA_KEY: json.dumps(content | {"tokenizer": "packed"}), **packed}


def changes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[Change]:
    """The settings under which the same weights would predict something else."""
    theirs, ours = unrolled(theirs), unrolled(ours)
    if "model.lm_tpl" in theirs and "model.lm_tpl" in ours:  # Another model around it brings another loss or a head.
        del theirs["model"]
    has_experts = any(path.endswith(".moe_layers") and layers for path, layers in ours.items())

    def matters(change: Change) -> bool:
        path, old, new = change
        if _EXPERTS in path and not has_experts:
            return False
        if settings.is_named_like_tagged(ours, path, tags.Shape):  # Loading the weights checks their shapes.
            return False
        return (old or None) != (new or None) and settings.bears_on_predictions(ours, path)

    shared = {path: value for path, value in theirs.items() if path in ours}
    return list(filter(matters, settings.material_changes(shared, ours)))


def unrolled(table: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings, with the innermost stack in place of each loop and pipeline."""
    table = {path: value for path, value in table.items() if path.partition(".")[0] == "model"}
    for inner, count in _INNER_STACKS.items():
        for outer in [path for path in table if f"{path}.{inner}" in table and f"{path}.{count}" in table]:
            prefix = f"{outer}.{inner}"
            moved = {outer + path.removeprefix(prefix): x for path, x in table.items() if _is_under(path, prefix)}
            table = {path: value for path, value in table.items() if not _is_under(path, outer)} | moved
    return table


def _is_under(path: str, prefix: str) -> bool:
    return f"{path}.".startswith(f"{prefix}.")


def reads_alike(theirs: Tokenizer, ours: Tokenizer) -> bool:
    """Whether two tokenizers give the same ids, however their files are written. Ours may have added special tokens."""
    if theirs.fingerprint == ours.fingerprint:
        return True
    # Text in which every token occurs shows any other id, merge or normaliser.
    text = theirs.decode(range(theirs.vocab_size))
    turns = [{"role": "user", "content": "To be?"}, {"role": "assistant", "content": "Or not."}]

    def ids(tokenizer: Tokenizer) -> list[Any]:
        try:
            chat = tokenizer.encode_chat(turns).tolist()
        except ConfigError:  # The template may want other turns.
            chat = None
        return [tokenizer.end_id, tokenizer.mask_id, tokenizer.prompt(text).tolist(), chat]

    return ids(theirs) == ids(ours)

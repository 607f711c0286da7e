"""The inputs that the data knobs describe."""

import glob
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

from rebec.core import hub
from rebec.core.config import Config
from rebec.data import tokenizers
from rebec.data.files import Mixture, Paths
from rebec.trainer import BaseInput, TextInput

TrainData = Paths | Mixture
EvalData = Paths | Mixture | Mapping[str, Paths | Mixture]
PATH_KNOBS = ("TRAIN_DATA", "EVAL_DATA", "INIT_FROM", "TOKENIZER")


def from_knobs(knob: Callable[[str], Any], batch_size: int) -> list[Config[BaseInput]]:
    """Returns the configs of the training input and then the evaluation inputs. `knob` reads a knob by name."""
    shared: Config[Any] = Config(
        TextInput,
        batch_size=batch_size,
        seq_len=knob("MAX_SEQ_LEN"),
        tokenizer=os.fspath(knob("TOKENIZER")),
        text_field=knob("TEXT_FIELD"),
        truncate=knob("TRUNCATE"),
    )
    train_data = knob("TRAIN_DATA")
    eval_data = knob("EVAL_DATA")
    train = shared.clone().set(name="train", paths=train_data, is_training=True, num_epochs=knob("NUM_EPOCHS"))
    batches = knob("EVAL_BATCHES")
    reads_sample = batches == "auto"
    evaluation = shared.set(reads_sample=reads_sample, eval_loop_num_batches=None if reads_sample else batches)
    if eval_data is None:
        return [train.set(part="kept"), evaluation.set(name="held_out", paths=train_data, part="held_out")]
    sets = eval_data if isinstance(eval_data, Mapping) and not _is_mixture(eval_data) else {"eval": eval_data}
    return [train, *(evaluation.clone().set(name=name, paths=paths) for name, paths in sets.items())]


def absolute(knob: str, value: Any) -> Any:
    """Returns the value of one of the `PATH_KNOBS` with absolute paths, so that it works from any directory."""
    if isinstance(value, Mapping) and _is_mixture(value):
        return {absolute(knob, paths): float(weight) for paths, weight in value.items()}
    if isinstance(value, Mapping):
        return {name: absolute(knob, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(absolute(knob, item) for item in value)
    path = os.path.expanduser(value)
    if path.startswith(hub.PREFIX):
        folder = os.path.expanduser(path.removeprefix(hub.PREFIX))
        return hub.PREFIX + os.path.abspath(folder) if os.path.isdir(folder) else path
    if "://" in path or (knob, path) == ("TOKENIZER", tokenizers.BYTES):
        return path
    # Brackets in the working directory's name must not be read as part of a glob.
    is_glob = knob.endswith("_DATA") and not os.path.exists(path)
    return os.path.join(glob.escape(os.getcwd()) if is_glob else os.getcwd(), path)


def _is_mixture(data: Mapping[Any, Any]) -> bool:
    """Returns whether a dict maps paths to weights, rather than names to paths."""
    return any(isinstance(value, numbers.Real) for value in data.values())

"""The inputs that the data knobs describe."""

from collections.abc import Callable, Mapping
from typing import Any

from rebec.layers.config import Config
from rebec.trainer import BaseInput, TextInput
from rebec.trainer.data.files import Paths

TrainData = Paths | Mapping[str, float]
EvalData = Paths | Mapping[str, Paths]
PATH_KNOBS = ("TRAIN_DATA", "EVAL_DATA", "INIT_FROM")


def from_knobs(knob: Callable[[str], Any], batch_size: int) -> list[Config[BaseInput]]:
    """One training input, then the evaluation inputs."""
    shared = {"batch_size": batch_size, "seq_len": knob("MAX_SEQ_LEN"), "tokenizer": knob("TOKENIZER")}
    train_data, eval_data = knob("TRAIN_DATA"), knob("EVAL_DATA")
    train: Config[Any] = Config(TextInput, name="train", paths=train_data, is_training=True, **shared)
    evaluation: Config[Any] = Config(TextInput, eval_loop_num_batches=knob("EVAL_BATCHES"), **shared)
    if eval_data is None:
        return [train.set(part="kept"), evaluation.set(name="held_out", paths=train_data, part="held_out")]
    sets = eval_data if isinstance(eval_data, Mapping) else {"eval": eval_data}
    return [train, *(evaluation.clone().set(name=name, paths=paths) for name, paths in sets.items())]

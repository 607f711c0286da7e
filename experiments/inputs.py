"""The inputs that the data knobs describe."""

import glob
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import fiddle as fdl

from rebec.core import hub
from rebec.core.config import Config, adopted
from rebec.core.errors import ConfigError
from rebec.data import mixture, tokenizers
from rebec.data.files import Mixture, Paths
from rebec.data.indexed import IndexedInput
from rebec.data.records import in_memory
from rebec.experiments import optimization
from rebec.experiments.knobs import raw_knob, replace_value
from rebec.trainer import BaseInput, TextInput

TrainData = Paths | Mixture
EvalData = Paths | Mixture | Mapping[str, Paths | Mixture]
Stages = mixture.Stages
DATA_KNOBS = ("TRAIN_DATA", "EVAL_DATA")  # These may hold configs of inputs in place of paths.
PATH_KNOBS = (*DATA_KNOBS, "MIXTURE_STAGES", "INIT_FROM", "TOKENIZER", "CHAT_TEMPLATE")

_BUILT_IN = (TextInput, IndexedInput)  # These take the batch size of all processes, count epochs, and hold data out.
_KNOBS_OF_FIELD = {"BATCH_SIZE": ["BATCH_SIZE", "PERCORE_BATCH_SIZE"], "EVAL_LOOP_NUM_BATCHES": ["EVAL_BATCHES"]}


class DataKnobs(NamedTuple):
    """An experiment's knobs, as far as its inputs need them."""

    knob: Callable[[str], Any]  # Reads a knob by name. Only knobs that an input uses are read.
    rank: optimization.Rank
    batch_size: int  # The rows of all processes.
    processes: int

    def inputs(self, train_data: Any) -> list[Config[BaseInput]]:
        """Returns the configs of the training input and then the evaluation inputs."""
        if isinstance(train_data, Mapping) and holds_configs(train_data):
            raise ConfigError("TRAIN_DATA takes the config of one input. To mix datasets, use Grain's mix.")
        eval_data = self.knob("EVAL_DATA")
        train = self._input(train_data, "TRAIN_DATA", "train", is_training=True)
        if eval_data is not None:
            sets = eval_data if isinstance(eval_data, Mapping) and not _is_mixture(eval_data) else {"eval": eval_data}
            return [train, *(self._input(data, "EVAL_DATA", name) for name, data in sets.items())]
        if not issubclass(train.cls, _BUILT_IN) or train.part != "all":
            return [train]
        held_out = self._input(train_data, "TRAIN_DATA", "held_out")
        return [train.set(part="kept"), held_out.set(name="held_out", part="held_out", num_epochs=None)]

    def _input(self, data: Any, holder: str, name: str, is_training: bool = False) -> Config[Any]:
        """Returns the config of an input called `name` for `data`: the paths or config in the knob `holder`."""
        if isinstance(data, Config):
            return self._filled_in(adopted(data), holder, name, is_training)
        config: Config[Any] = Config(
            TextInput,
            name=name,
            paths=data,
            batch_size=self.batch_size,
            seq_len=self.knob("MAX_SEQ_LEN"),
            tokenizer=tokenizer_name(self.knob),
            text_field=self.knob("TEXT_FIELD"),
            token_dtype=self.knob("TOKEN_DTYPE"),
            truncate=self.knob("TRUNCATE"),
        )
        if holder == "TRAIN_DATA" and self.knob("MIXTURE_STAGES"):  # What is held out comes from later sources too.
            config.mixture_stages = self.knob("MIXTURE_STAGES")
        batches = self.knob("EVAL_BATCHES")
        if is_training:
            return config.set(is_training=True, num_epochs=self.knob("NUM_EPOCHS"))
        reads_sample = batches == "auto"
        return config.set(reads_sample=reads_sample, eval_loop_num_batches=None if reads_sample else batches)

    def _filled_in(self, config: Config[Any], holder: str, name: str, is_training: bool) -> Config[Any]:
        """Fills in the user's input config, from the knob `holder`, with knobs such as BATCH_SIZE.

        A field that the config sets itself is replaced only by a knob that takes precedence over `holder`.
        """
        if not (inspect.isclass(config.cls) and issubclass(config.cls, BaseInput)):
            raise ConfigError(f"{holder} must be the config of an input, such as rebec.Config(rebec.ArrayInput).")
        fields: dict[str, Any] = {"batch_size": self.batch_size}
        if not issubclass(config.cls, _BUILT_IN):  # As in Pax, its batch is the share of one process.
            if self.batch_size % self.processes:
                raise ConfigError(f"BATCH_SIZE={self.batch_size} must be a multiple of the {self.processes} processes.")
            fields["batch_size"] //= self.processes
        elif is_training and self.knob("NUM_EPOCHS") is not None:
            fields["num_epochs"] = self.knob("NUM_EPOCHS")
        if not is_training and self.knob("EVAL_BATCHES") != "auto":
            fields["eval_loop_num_batches"] = self.knob("EVAL_BATCHES")

        def rank(field: str) -> float:
            return min(map(self.rank, _KNOBS_OF_FIELD.get(field, [field])))

        if holder == "EVAL_DATA" and "batch_size" in config.__arguments__:  # No score depends on it.
            del fields["batch_size"]
        config.set(**optimization.winning_values(fields, config, holder, rank))
        return config.set(name=config.name or name, is_training=is_training)


def tokenizer_name(knob: Callable[[str], Any]) -> str:
    """Returns the name of the tokenizer that the knobs describe. `knob` reads one by name."""
    return tokenizers.amended(os.fspath(knob("TOKENIZER")), knob("EXTRA_TOKENS"), knob("CHAT_TEMPLATE"))


def holds_configs(data: object) -> bool:
    """Returns whether a data knob holds the config of an input, or a dict of such configs."""
    items = list(data.values()) if isinstance(data, Mapping) else [data]
    return bool(items) and all(isinstance(item, fdl.Config) for item in items)


def save_records(experiment: object, knob: str) -> None:
    """Replaces any records in a data knob by the path of a file that holds them, so that the run records only that."""
    data = raw_knob(experiment, knob)
    paths = in_memory.as_paths(data, knob)
    if paths is not data:
        replace_value(experiment, knob, paths)


def checked(datasets: Any) -> Iterable[Any]:
    """Returns the result of an experiment's `datasets()` as a list, or raises unless all are inputs or configs."""
    items = list(datasets) if isinstance(datasets, list | tuple | Iterator) else [None]
    if not all(isinstance(item, fdl.Buildable | BaseInput) for item in items):
        raise ConfigError(
            "datasets() must return a list of configs of inputs. For a Grain dataset, that is "
            "[rebec.Config(rebec.GrainInput, dataset=dataset, batch_size=32, is_training=True)]."
        )
    return items


def absolute(knob: str, value: Any) -> Any:
    """Returns the value of one of the `PATH_KNOBS` with absolute paths, so that it works from any directory."""
    if isinstance(value, Mapping) and _is_mixture(value):
        return {absolute(knob, paths): float(weight) for paths, weight in value.items()}
    if isinstance(value, Mapping):
        return {name: absolute(knob, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(absolute(knob, item) for item in value)
    path = os.path.expanduser(value)
    if knob == "TOKENIZER" and (source := tokenizers.unamended(path)) != path:
        return absolute(knob, source) + path.removeprefix(source)
    if path.startswith(hub.PREFIX):
        folder = os.path.expanduser(path.removeprefix(hub.PREFIX))
        return hub.PREFIX + os.path.abspath(folder) if os.path.isdir(folder) else path
    if "://" in path or (knob, path) == ("TOKENIZER", tokenizers.BYTES):
        return path
    # Brackets in the working directory's name must not be read as part of a glob.
    is_glob = knob.endswith(("_DATA", "_STAGES")) and not os.path.exists(path)
    return os.path.join(glob.escape(os.getcwd()) if is_glob else os.getcwd(), path)


def _is_mixture(data: Mapping[Any, Any]) -> bool:
    """Returns whether a dict maps paths to weights, rather than names to paths."""
    return any(isinstance(value, numbers.Real) for value in data.values())

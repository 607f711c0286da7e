"""BaseExperiment: a class of knobs that builds the configs of a task and of its inputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import jax

from rebec.core.classes import is_shipped
from rebec.core.config import Config, declarations
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount, Count, Natural, Range, Seed, Size, Step
from rebec.experiments import inputs, optimization, values
from rebec.experiments.knobs import is_knob, knob_declarations, raw_knob, reads
from rebec.layers.kernels.choice import KernelName
from rebec.trainer import BaseInput, Callback, SingleTask

Rows = Annotated[float, Range(0, 2**24)]


class BaseExperiment:
    """Subclasses implement `task`. The knobs here reach every experiment, also one written for Pax."""

    NUM_TRAIN_STEPS: Natural = 10_000_000  # The step at which the run ends.
    SEED: Seed = 1234  # Of the initial weights, the order of the text, dropout and masks.
    WARMUP_STEPS: Step = 4000  # Steps over which the learning rate rises. It decays from the next step on.
    OPTIMIZER: optimization.Choice = None  # Such as "adamw" or "muon", or a config. None: the class's own.
    LR_SCHEDULE: optimization.Choice = None  # Such as "cosine", or a config. None: the class's own.
    FIT_SCHEDULE: bool | None = None  # Fits warm-up and decay to the run, unless you set them. None: under NUM_EPOCHS.
    DECAY_NORMS_AND_BIASES: bool = True  # False exempts norms, biases and other vectors from weight decay.
    GRAD_ACCUM_STEPS: Size = 1  # Splits each batch into this many microbatches, to save memory. The run is the same.
    FREEZE: str | Sequence[str] = ()  # Regular expressions for weights that are not trained.
    SUMMARY_INTERVAL_STEPS: Count = 100  # Steps between rows of metrics.
    EVAL_INTERVAL_STEPS: Natural | None = 100  # Steps between evaluations; 0 or None for none.
    CHECKPOINT_EVERY_N_STEPS: Count = 5000  # Steps between checkpoints. The last step is always saved.
    CALLBACKS: Sequence[Config[Callback]] = ()  # Configs of `rebec.Callback`s, which watch the run and may stop it.
    SHARDING: Literal["1d", "2d", "3d"] = "2d"  # How a transformer is split over the mesh.
    ATTENTION_KERNEL: KernelName = "auto"  # Or plain, blockwise, tokamax, cudnn, pallas or splash.
    INIT_FROM: str | os.PathLike[str] | None = None  # Initial weights: a run, Pax checkpoint, safetensors or hf:NAME.
    INIT_SKIP: str | Sequence[str] = ()  # Regular expressions for weights to leave out of INIT_FROM.

    BATCH_SIZE: Count = 8  # Rows in a step, over all devices.
    PERCORE_BATCH_SIZE: Rows | None = None  # Rows for each device. If set, it replaces BATCH_SIZE.
    MAX_SEQ_LEN: Count = 128  # Tokens in a row.
    TRAIN_DATA: inputs.TrainData | None = None  # Files, folders or globs, or a dict of weights. None: Python's library.
    EVAL_DATA: inputs.EvalData | None = None  # The same, or named sets. None: a held-out share of TRAIN_DATA.
    EVAL_BATCHES: Count | Literal["auto"] | None = "auto"  # In each evaluation. None: all. "auto": a fixed sample.
    TOKENIZER: str | os.PathLike[str] = "bytes"  # Or a tokenizer.json, a SentencePiece model or hf:NAME.
    TEXT_FIELD: str = "text"  # The field of a record that holds its text.
    NUM_EPOCHS: Amount | None = None  # The run's length in passes over the data, instead of NUM_TRAIN_STEPS.
    TRUNCATE: bool = False  # Cuts an example that is longer than a row, instead of refusing it.

    SWEEP: Mapping[str, Any] | None = None  # For `rebec sweep`: the values to try for each knob.
    SWEEP_TRIALS: Count | None = None  # Draws this many trials at random. None: the whole grid.

    _num_devices: int | None = None  # The resolver sets it to the job's devices, and then to the mesh's.
    _num_processes = 1

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A mix-in wins over the defaults here, even if it is listed second and does not derive from this class."""
        super().__init_subclass__(**kwargs)
        for mix_in in cls.__mro__[cls.__mro__.index(BaseExperiment) + 1 :]:
            for name, value in vars(mix_in).items():
                if not name.startswith("_") and next(c for c in cls.__mro__ if name in vars(c)) is BaseExperiment:
                    setattr(cls, name, value)

    def task(self) -> Config[SingleTask]:
        raise ConfigError(f"{type(self).__name__} must define task(), or derive from a class that does.")

    def datasets(self) -> list[Config[BaseInput]]:
        """One training input and any evaluation inputs. By default, the text that the data knobs name."""
        if self._added("PERCORE_BATCH_SIZE") is None:
            return inputs.from_knobs(self._added, self._added("BATCH_SIZE"))
        return inputs.from_knobs(self._added, self._rows_on(self._num_devices or jax.device_count()))

    def train_datasets(self) -> list[Config[BaseInput]]:
        return [dataset for dataset in self.datasets() if dataset.is_training]

    def eval_datasets(self) -> list[Config[BaseInput]]:
        return [dataset for dataset in self.datasets() if not dataset.is_training]

    def training_dataset(self) -> Config[BaseInput]:
        if len(datasets := self.train_datasets()) != 1:
            raise ConfigError(f"datasets() must give exactly one input with is_training=True, not {len(datasets)}.")
        return datasets[0]

    def decoder_datasets(self) -> list[Config[BaseInput]]:
        return []

    def decode_datasets(self) -> list[Config[BaseInput]]:
        return self.decoder_datasets()

    def validate(self) -> None:
        """Called once before a run. Raise here to refuse a combination of knobs."""

    def __getattribute__(self, name: str) -> Any:
        """Notes which knobs are read, so that the others can be reported, and checks those of the shipped classes."""
        if not name.startswith("_"):  # Also `learning_rate`, which is a near miss only if nothing reads it.
            reads(self).by_class.add(name)
        if not is_knob(name):
            return super().__getattribute__(name)
        owner, hint = knob_declarations(self).get(name, (BaseExperiment, Any))
        # A Pax file may have a knob of its own that is named like an added one.
        is_checked = owner is not BaseExperiment and is_shipped(owner)
        return values.convert(raw_knob(self, name), hint, name) if is_checked else raw_knob(self, name)

    def _added(self, name: str) -> Any:
        """Rebec's own reading of an added knob."""
        reads(self).by_rebec.add(name)
        return values.convert(raw_knob(self, name), declarations(BaseExperiment)[name][1], name)

    def _rows_on(self, devices: int) -> int:
        per_device = self._added("PERCORE_BATCH_SIZE")
        if (rows := round(per_device * devices)) < 1:
            raise ConfigError(f"PERCORE_BATCH_SIZE={per_device} leaves no row on so few devices. Raise it.")
        return rows

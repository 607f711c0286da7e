"""From `hf:NAME` to an experiment, and from a model's config to the config.json that gives the same logits."""

import os
import re
from collections.abc import Mapping
from typing import Any

from rebec import layers
from rebec.core import hub
from rebec.core.config import Config, walk
from rebec.core.errors import ConfigError
from rebec.core.hints import DType
from rebec.experiments.base import BaseExperiment
from rebec.experiments.decoders import DecoderExperiment, Gpt2, Llama
from rebec.experiments.families import configs
from rebec.experiments.families.architectures import ARCHITECTURES, Architecture
from rebec.experiments.families.configs import WAY_OUT
from rebec.experiments.knobs import is_knob, is_set_by_user, is_shipped, raw_knob
from rebec.layers import AutodiffCheckpointType
from rebec.runs import settings


class FineTuning(DecoderExperiment):
    FPROP_DTYPE: DType | None = None  # Of the arithmetic. None: bfloat16 on a GPU or TPU that has it, or else float32.
    CHECKPOINT_POLICY: AutodiffCheckpointType | None = None  # What is not recomputed. None: as much as fits.
    USE_REPEATED_LAYER = True
    LEARNING_RATE = 5e-5
    LR_SCHEDULE = "constant"  # So that the run can have any length, and be made longer.
    WEIGHT_DECAY = 0.0
    WARMUP_STEPS = 0  # A few examples may make only one step, whose rate would be 0.
    SUMMARY_INTERVAL_STEPS = 10
    EVAL_INTERVAL_STEPS = 50
    CHECKPOINT_EVERY_N_STEPS = 250
    CHECKPOINT_MAX_TO_KEEP = 3

    @property
    def NUM_EPOCHS(self) -> float | None:  # type: ignore[override]
        """Examples number from dozens to millions, so no count of steps suits them, unless it is the user's."""
        return None if is_set_by_user(self, "NUM_TRAIN_STEPS") else 3


# Runs name these two classes in their records.
class OpenGpt2(FineTuning, Gpt2):
    pass


class OpenLlama(FineTuning, Llama):
    pass


_EXPERIMENTS = {"gpt2": OpenGpt2, "llama": OpenLlama}
_ROW_LENGTH = 512
_LONGEST_NAME = 200


def open_model(name: str | os.PathLike[str]) -> type[BaseExperiment]:
    """The experiment that `--exp=hf:NAME` runs, for a name on the Hugging Face Hub or a folder.

    The name may end in `@REVISION`. The class only sets knobs, so a run keeps it as its parent and those, and
    never needs the original again.
    """
    name = os.fspath(name).removeprefix(hub.PREFIX)
    if not name:
        raise ConfigError("hf: needs the name of a model on the Hub, such as hf:openai-community/gpt2, or a folder.")
    architecture, knobs = configs.read(source := hub.PREFIX + name)
    context = knobs.get("CONTEXT_LEN") or knobs["TRAINABLE_PE_MAX_SEQ_LEN"]
    knobs |= {"INIT_FROM": source, "TOKENIZER": source, "MAX_SEQ_LEN": min(context, _ROW_LENGTH)}
    # It names the run's folder, so two models must not share it, though their paths may well end alike.
    class_name = "_".join(re.findall(r"\w[\w.-]*", name))[-_LONGEST_NAME:] or architecture.model_type
    members = {"__module__": __name__, "__doc__": f"Fine-tunes {name}.", "__source__": hub.pinned(source), **knobs}
    return type(class_name, (_EXPERIMENTS[architecture.model_type],), members)


def follow(experiment: BaseExperiment, source: str) -> None:
    """If the class was read from another commit of this model, the experiment gets the knobs of this commit."""
    read = getattr(experiment, "__source__", source)
    if read != source and hub.without_revision(read) == hub.without_revision(source):
        for knob, value in vars(open_model(source)).items():
            if is_knob(knob) and not is_set_by_user(experiment, knob) and value != raw_knob(experiment, knob):
                setattr(experiment, knob, value)


def settings_of(source: str, is_untied: bool) -> dict[str, Any]:
    """The settings under which the weights of `hf:NAME` give Transformers' logits."""
    architecture, knobs = configs.read(source)
    knobs["SEPARATE_EMBEDDING"] |= is_untied
    return settings.flatten(type("Reference", (_EXPERIMENTS[architecture.model_type],), knobs)().task())


def describe(model: Config[Any], row_length: int, positions: int | None = None) -> tuple[Architecture, dict[str, Any]]:
    """The architecture and the config.json of a built model, of whose learned positions `positions` were trained.

    Each architecture's own experiment is built from the knobs that it can express. The model must equal one of them.
    """
    predicts = getattr(model.cls, "compute_predictions", None)
    if predicts is not layers.LanguageModel.compute_predictions or model.model_type != layers.LanguageModelType.CAUSAL:
        kind = f"model_type={model.model_type}" if model.cls is layers.LanguageModel else model.cls.__name__
        raise ConfigError(f"--format=hf writes causal language models such as Gpt2 and Llama, not {kind}. {WAY_OUT}")
    for path, config in walk(model.lm_tpl, "model.lm_tpl"):
        if not is_shipped(config.cls) and _must_match(settings.flatten(model, "model"), path):
            raise ConfigError(f"Transformers lacks your own {config.cls.__name__}, at {path}. {WAY_OUT}")
    table = configs.unrolled_settings(model.lm_tpl)
    knobs = configs.knobs_in(table) | {"CONTEXT_LEN": max(model.decoder_tpl.seqlen, row_length)}
    misfits = [(architecture, _misfits(table, knobs, architecture)) for architecture in ARCHITECTURES]
    nearest, lines = min(misfits, key=lambda pair: len(pair[1]))
    if lines:
        raise ConfigError(
            f"Transformers cannot express this model. Its nearest, {nearest.class_name}, differs in:"
            + "".join(f"\n  {line}" for line in lines)
            + f"\nTrain with the values that it needs, as Gpt2 and Llama do. {WAY_OUT}"
        )
    if positions and knobs["TRAINABLE_PE_MAX_SEQ_LEN"]:
        knobs["TRAINABLE_PE_MAX_SEQ_LEN"] = min(positions, knobs["TRAINABLE_PE_MAX_SEQ_LEN"])
    return nearest, configs.as_config(nearest, knobs)


def _must_match(table: Mapping[str, Any], path: str) -> bool:
    """A model with experts differs in `moe_layers` already."""
    return "moe_layer_tpl" not in path and settings.bears_on_predictions(table, path)


def _misfits(table: Mapping[str, Any], knobs: Mapping[str, Any], architecture: Architecture) -> list[str]:
    expressible = {knob: knobs[knob] for knob, *_ in architecture.settings.values() if knobs[knob] is not None}
    reference = type("Reference", (_EXPERIMENTS[architecture.model_type],), expressible)()
    needed = configs.unrolled_settings(reference.task().model.lm_tpl)
    unequal = (path for path in table if path in needed and (table[path] or None) != (needed[path] or None))
    differing = [path for path in unequal if _must_match(table, path)]
    knob_at = {path: f"{knob}, at " for knob, path in configs.KNOB_PATHS.items()}
    return [
        f"{knob_at.get(path, '')}model.lm_tpl.{path}: {table[path]}, where it needs {needed[path]}"
        for path in differing
        if not any(path.startswith(f"{parent}.") for parent in differing)
    ]

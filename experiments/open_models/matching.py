"""Finds the family that can express a model, and the config.json that gives the same logits."""

from collections.abc import Mapping
from typing import NamedTuple

from rebec import layers
from rebec.core.classes import is_shipped
from rebec.core.config import Config
from rebec.core.config_trees import configs_with_paths
from rebec.core.errors import ConfigError
from rebec.experiments.families import FAMILIES
from rebec.experiments.open_models.config_json import EXPORT_ADVICE, ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.model_knobs import KNOB_PATHS, knobs_in, unrolled_settings
from rebec.runs import settings


class Match(NamedTuple):
    """The family that can express a model, and how it describes that model."""

    family: Family
    config: dict[str, object]  # The entries of config.json.
    positions: int | None  # The number of learned positions to export, or None if the model has none.


def match(model: Config[layers.BaseModel], row_length: int, trained_positions: int | None = None) -> Match:
    """Returns the family and config.json that describe a model to Transformers, or raises if none can.

    The model must equal what a family builds from that config.json. `row_length` is the least context length to
    declare, and `trained_positions` limits how many learned positions are exported.
    """
    _check_layers(model)
    table = unrolled_settings(model.lm_tpl)
    knobs = knobs_in(table) | {"CONTEXT_LEN": max(model.decoder_tpl.seqlen, row_length)}
    candidates = [(family, _differences(table, knobs, family)) for family in FAMILIES]
    nearest, differences = min(candidates, key=lambda candidate: len(candidate[1]))
    if differences:
        listing = "".join(f"\n  {line}" for line in differences)
        raise ConfigError(
            f"Transformers cannot express this model. Its nearest, {nearest.architecture}, differs in:{listing}"
            f"\nTrain with the values that it needs, as Gpt2 and Llama do. {EXPORT_ADVICE}"
        )
    heads = knobs["NUM_HEADS"]
    width = knobs["MODEL_DIMS"]
    if width % heads:
        raise ConfigError(f"Transformers needs NUM_HEADS={heads} to divide MODEL_DIMS={width}. {EXPORT_ADVICE}")

    positions = knobs["TRAINABLE_PE_MAX_SEQ_LEN"]
    if positions and trained_positions:  # Positions that training never reached still have their initial values.
        positions = min(positions, trained_positions)
    entries = nearest.write_config(knobs | {"TRAINABLE_PE_MAX_SEQ_LEN": positions})
    config = {"architectures": [nearest.architecture], "model_type": nearest.model_type, **entries}
    return Match(nearest, config, positions)


def _check_layers(model: Config[layers.BaseModel]) -> None:
    """Refuses a model that is no causal language model, or whose logits depend on a layer of the user's."""
    predicts = getattr(model.cls, "compute_predictions", None)
    if predicts is not layers.LanguageModel.compute_predictions or model.model_type != layers.LanguageModelType.CAUSAL:
        kind = f"model_type={model.model_type}" if model.cls is layers.LanguageModel else model.cls.__name__
        raise ConfigError(
            f"--format=hf writes causal language models such as Gpt2 and Llama, not {kind}. {EXPORT_ADVICE}"
        )
    for path, config in configs_with_paths(model.lm_tpl, "model.lm_tpl"):
        if not is_shipped(config.cls) and _must_match(settings.flatten(model, "model"), path):
            raise ConfigError(f"Transformers lacks your own {config.cls.__name__}, at {path}. {EXPORT_ADVICE}")


def _must_match(table: Mapping[str, object], path: str) -> bool:
    """Returns whether the setting at `path` affects the logits, and so must be equal in an exported model.

    The experts' settings are skipped, since a model that uses them is already refused for its `moe_layers`.
    """
    return "moe_layer_tpl" not in path and settings.bears_on_predictions(table, path)


def _differences(table: Mapping[str, object], knobs: Knobs, family: Family) -> list[str]:
    """Returns a line for each setting in `table` that differs from what `family` builds from the same `knobs`."""
    expressible = family.read_config(ConfigJson(family.model_type, {}))
    reference = family.task({knob: knobs[knob] for knob in expressible if knobs[knob] is not None})
    needed = unrolled_settings(reference.model.lm_tpl)
    unequal = [path for path in table if path in needed and (table[path] or None) != (needed[path] or None)]
    differing = [path for path in unequal if _must_match(table, path)]
    outermost = [path for path in differing if not any(path.startswith(f"{parent}.") for parent in differing)]
    knob_at = {path: f"{knob}, at " for knob, path in KNOB_PATHS.items()}
    return [
        f"{knob_at.get(path, '')}model.lm_tpl.{path}: {table[path]}, where it needs {needed[path]}"
        for path in outermost
    ]

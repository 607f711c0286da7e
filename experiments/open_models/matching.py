"""Finds the family that can express a model, and the config.json that gives the same logits."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rebec import layers
from rebec.core.classes import is_shipped
from rebec.core.config import Config
from rebec.core.config_trees import configs_with_paths
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment
from rebec.experiments.families import FAMILIES
from rebec.experiments.open_models import encoder_parts
from rebec.experiments.open_models.config_json import EXPORT_ADVICE, ConfigJson, Knobs
from rebec.experiments.open_models.family import Family
from rebec.experiments.open_models.model_knobs import (
    KNOB_PATHS,
    KNOBS_AT_OTHER_PATHS,
    dense_layers,
    knobs_in,
    unrolled_settings,
)
from rebec.layers.classifier import BertClassifierModel
from rebec.layers.encoders import TransformerEncoder
from rebec.runs import settings


class Match(NamedTuple):
    """The family that can express a model, and how it describes that model."""

    family: Family
    architecture: str  # The class with which Transformers loads the model.
    config: dict[str, object]  # The entries of config.json.
    positions: int | None  # The number of rows of learned positions to export, or None if the model has none.


def match(
    model: Config[layers.BaseModel],
    row_length: int,
    trained_positions: int | None = None,
    experiment: type[BaseExperiment] = BaseExperiment,
) -> Match:
    """Returns the family and config.json that describe a model to Transformers, or raises if none can.

    The model must equal what a family builds from that config.json. `row_length` is the least context length to
    declare, and `trained_positions` limits how many learned positions are exported. If several families fit, the one
    from which `experiment` derives wins.
    """
    _check_layers(model)
    lm = model.lm_tpl
    is_encoder = issubclass(lm.cls, TransformerEncoder)
    table = unrolled_settings(lm)
    context_length = lm.context_length if is_encoder else model.decoder_tpl.seqlen
    knobs = knobs_in(table) | encoder_parts.knobs_in(table) | {"CONTEXT_LEN": max(context_length, row_length)}
    families = [family for family in FAMILIES if family.is_encoder == is_encoder]
    families.sort(key=lambda family: _distance(family, table.get("family_name"), experiment))
    nearest, differences = _nearest(families, table, knobs)
    if differences:
        listing = "".join(f"\n  {line}" for line in differences)
        raise ConfigError(
            f"Transformers cannot express this model. Its nearest, {nearest.architecture}, differs in:{listing}"
            f"\nTrain with the values that it needs, as {nearest.pretraining.__name__} does. {EXPORT_ADVICE}"
        )
    heads = knobs["NUM_HEADS"]
    width = knobs["MODEL_DIMS"]
    if width % heads:
        raise ConfigError(f"Transformers needs NUM_HEADS={heads} to divide MODEL_DIMS={width}. {EXPORT_ADVICE}")

    positions = knobs["TRAINABLE_PE_MAX_SEQ_LEN"]
    if positions and trained_positions:  # Positions that training never reached still have their initial values.
        positions = min(positions, trained_positions)
    entries = nearest.write_config(knobs | {"TRAINABLE_PE_MAX_SEQ_LEN": positions})
    architecture = nearest.architecture
    if issubclass(model.cls, BertClassifierModel):
        architecture = str(nearest.classifier_architecture)
        entries = {**entries, **encoder_parts.write_classes(model.class_names, model.problem_type)}
    if positions and knobs["PAD_TOKEN_ID"] is not None:  # The table has rows up to the padding's before the first.
        positions += knobs["PAD_TOKEN_ID"] + 1
    config = {"architectures": [architecture], "model_type": nearest.model_type, **entries}
    return Match(nearest, architecture, config, positions)


def _distance(family: Family, family_name: object, experiment: type[BaseExperiment]) -> float:
    """Returns 0 for the family that an encoder names, and otherwise the place of its class among `experiment`'s."""
    if family.model_type == family_name:
        return 0
    return 1 + experiment.__mro__.index(family.pretraining) if issubclass(experiment, family.pretraining) else math.inf


def _nearest(families: Sequence[Family], table: Mapping[str, object], knobs: Knobs) -> tuple[Family, list[str]]:
    """Returns the first of the families with the fewest differences from a model, and those differences."""
    candidates = []
    for family in families:
        differences = _differences(table, knobs, family)
        if not differences:
            return family, []
        candidates.append((family, differences))
    return min(candidates, key=lambda candidate: len(candidate[1]))


def _check_layers(model: Config[layers.BaseModel]) -> None:
    """Refuses a kind of model that no family has, or one whose logits depend on a layer of the user's."""
    predicts = getattr(model.cls, "compute_predictions", None)
    kind = None
    if predicts is layers.LanguageModel.compute_predictions:
        if model.model_type != layers.LanguageModelType.CAUSAL or issubclass(model.lm_tpl.cls, TransformerEncoder):
            kind = f"a LanguageModel with model_type={model.model_type} on a {model.lm_tpl.cls.__name__}"
    elif predicts in (layers.BertModel.compute_predictions, BertClassifierModel.compute_predictions):
        if not issubclass(model.lm_tpl.cls, TransformerEncoder):
            kind = f"{model.cls.__name__} on a {model.lm_tpl.cls.__name__}"
    else:
        kind = model.cls.__name__
    if kind:
        raise ConfigError(
            "--format=hf writes causal language models such as Gpt2 and Llama, and encoders such as Bert and Roberta "
            f"with their classifiers, not {kind}. {EXPORT_ADVICE}"
        )
    for path, config in configs_with_paths(model.lm_tpl, "model.lm_tpl"):
        if not is_shipped(config.cls) and _must_match(settings.flatten(model, "model"), path):
            raise ConfigError(f"Transformers lacks your own {config.cls.__name__}, at {path}. {EXPORT_ADVICE}")


def _must_match(table: Mapping[str, object], path: str) -> bool:
    """Returns whether the setting at `path` affects the logits, and so must be equal in an exported model."""
    stack, is_of_experts, _ = path.partition(".moe_layer_tpl")
    if is_of_experts and not table.get(f"{stack}.moe_layers"):
        return False
    if path == KNOB_PATHS["HIDDEN_DIMS"] and not dense_layers(table):  # The experts' own width is compared.
        return False
    return settings.bears_on_predictions(table, path)


def _differences(table: Mapping[str, object], knobs: Knobs, family: Family) -> list[str]:
    """Returns a line for each setting in `table` that differs from what `family` builds from the same `knobs`."""
    # Reading back what the export would write leaves out all that the family's config.json cannot say.
    reference = family.task(family.read_config(ConfigJson(family.model_type, family.write_config(knobs))))
    needed = unrolled_settings(reference.model.lm_tpl)
    unequal = [path for path in table if path in needed and (table[path] or None) != (needed[path] or None)]
    differing = [path for path in unequal if _must_match(table, path)]
    outermost = [path for path in differing if not any(path.startswith(f"{parent}.") for parent in differing)]
    knob_at = {path: f"{knob}, at " for knob, path in (KNOB_PATHS | encoder_parts.KNOB_PATHS).items()}
    knob_at |= {path: f"{knob}, at " for path, knob in KNOBS_AT_OTHER_PATHS.items()}
    return [
        f"{knob_at.get(path, '')}model.lm_tpl.{path}: {table[path]}, where it needs {needed[path]}"
        for path in outermost
    ]

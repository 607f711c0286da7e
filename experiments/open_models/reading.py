"""Reads an open model's tensors as Rebec's weights."""

from collections.abc import Container

import numpy as np

from rebec.core.errors import ConfigError
from rebec.experiments.open_models import shards, tensors
from rebec.experiments.open_models.importing import OpenModel
from rebec.experiments.open_models.tensors import EMBEDDING, OUTPUT


def weights(model: OpenModel, paths: Container[str]) -> dict[str, np.ndarray]:
    """Returns the weights as views of their files. `paths` holds the weight paths of the model to fill."""
    knobs, family = model.knobs, model.family
    head_dims = knobs.get("DIMS_PER_HEAD") or knobs["MODEL_DIMS"] // knobs["NUM_HEADS"]
    found = tensors.as_weights(model.source, shards.read(model.source), family.tensors, family.base_prefix, head_dims)
    if not knobs["SEPARATE_EMBEDDING"]:
        _tie(model.source, found)
        if EMBEDDING not in paths:  # A tied model keeps the table in its softmax.
            found.pop(EMBEDDING, None)
    return found


def _tie(source: str, weights: dict[str, np.ndarray]) -> None:
    """Stores a tied embedding in `weights` as both the embedding and the output weight, whichever it had."""
    if EMBEDDING in weights and OUTPUT in weights:
        if not np.array_equal(weights[EMBEDDING], weights[OUTPUT].T):
            raise ConfigError(
                f"{source} has an lm_head of its own. Set tie_word_embeddings to false in its config.json."
            )
    elif EMBEDDING in weights:
        weights[OUTPUT] = weights[EMBEDDING].T
    elif OUTPUT in weights:
        weights[EMBEDDING] = weights[OUTPUT].T

"""What is known of the weights that an experiment names in INIT_FROM."""

import os
import re
from typing import Any

from rebec.core import hub
from rebec.data import tokenizers
from rebec.experiments.base import BaseExperiment
from rebec.experiments.families.architectures import POSITIONS
from rebec.experiments.knobs import raw_knob
from rebec.runs import provenance
from rebec.runs.provenance import Provenance

_HEAD = "classifier/logits_ffn/linear/w"


def path_in(experiment: BaseExperiment, knob: str) -> str | None:
    """A value of the wrong kind is refused where the knob is read."""
    value = raw_knob(experiment, knob)
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def origin_of(experiment: BaseExperiment) -> Provenance | None:
    """What is known of the weights in INIT_FROM, or of the run that has started from them."""
    source, run = path_in(experiment, "INIT_FROM"), vars(experiment).get("_run")
    if run and (source or run.paths_of("INIT_FROM")):
        return provenance.of_run(run)
    if not source:
        return None
    if source.startswith(hub.PREFIX):
        return Provenance(source, tokenizer=source if tokenizers.is_in(source) else None)
    found = provenance.read(source)
    return found and without_skipped(found, experiment._added("INIT_SKIP"))


def without_skipped(found: Provenance, skip: Any) -> Provenance:
    """A head or a table of positions that is drawn afresh has no past."""

    def is_skipped(path: str) -> bool:
        try:
            return any(re.search(pattern, path) for pattern in ([skip] if isinstance(skip, str) else skip))
        except re.error:  # It is refused when the weights are read.
            return False

    if is_skipped(_HEAD):
        found = found._replace(settings={path: x for path, x in found.settings.items() if path != "model.class_names"})
    return found._replace(positions=0) if is_skipped(POSITIONS) else found

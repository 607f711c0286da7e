"""Writes down how weights were trained, in a run's record or an export's metadata, for `provenance` to read."""

from rebec.experiments.base import BaseExperiment
from rebec.resolving.pretrained import commits
from rebec.resolving.pretrained.first_weights import has_weights
from rebec.resolving.pretrained.model_tokenizer import tokenizer_of
from rebec.runs import provenance, settings
from rebec.runs.directory import RunDirectory
from rebec.runs.provenance import Provenance
from rebec.trainer.job import Job


def record(experiment: BaseExperiment, job: Job, run: RunDirectory, origin: Provenance | None) -> dict[str, object]:
    """Returns entries for the run's record: trained positions, use of raw ids, changed settings, Hub commits.

    `origin` is what is known of the weights that training starts from, as `check_start` returns it.
    """
    replaced = {}  # The earlier values of the model's settings that this start changes.
    if origin and has_weights(run):
        changes = settings.material_changes(origin.settings, job.settings())
        replaced = {path: old for path, old, _ in changes if path.partition(".")[0] == "model"}
    return {
        "positions": _trained_positions(job, origin),
        "raw_ids": tokenizer_of(experiment, job, None) is None,
        "replaced": replaced,
        "commits": commits.in_use(job, run),
    }


def as_metadata(experiment: BaseExperiment, job: Job, origin: Provenance | None) -> dict[str, str]:
    """Returns the metadata for an export of this job's weights. `origin` is what was known of them."""
    known = Provenance(job.name, job.settings(), tokenizer_of(experiment, job, origin))
    if origin:
        known = known._replace(positions=origin.positions, code=origin.code)
    return provenance.as_metadata(known)


def _trained_positions(job: Job, origin: Provenance | None) -> int | None:
    """Returns how many learned position embeddings have been trained, by this job or before it.

    It is None if the model has no such table, or its batches have no ids.
    """
    table_size = job.model.position_limit
    if not table_size:
        return None
    batch = job.sample_batch()
    if "ids" not in batch:
        return None
    row_length = batch.ids.shape[-1]
    if origin is None:
        return row_length
    earlier = table_size if origin.positions is None else origin.positions
    return max(earlier, row_length)

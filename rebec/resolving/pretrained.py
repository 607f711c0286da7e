"""An experiment and the weights that it is given: what it takes over from them, and what it may not change."""

import logging
import os
from typing import Any

from rebec.core import hub, processes, storage
from rebec.core.config import Config, config_fields
from rebec.core.errors import ConfigError
from rebec.data import tokenizers
from rebec.data.base import BaseInput, outline
from rebec.experiments import inputs, open_models
from rebec.experiments.base import BaseExperiment
from rebec.experiments.families import configs, tensors
from rebec.experiments.init_from import origin_of, path_in, without_skipped
from rebec.experiments.knobs import is_set_by_user, raw_knob, reads
from rebec.layers import any_model
from rebec.runs import provenance, settings
from rebec.runs.directory import RunDirectory
from rebec.runs.provenance import Provenance
from rebec.trainer.job import Job
from rebec.weights import checkpoints

_HUB_KNOBS = ("INIT_FROM", "TOKENIZER")
_BYTE_IDS = range(258, 513)  # How many ids a model of bytes has, with padding. Any other had another tokenizer.

_log = logging.getLogger(__name__)


def adopt(experiment: BaseExperiment, run: RunDirectory | None) -> None:
    """Pins the knobs that name the Hub to one commit, and gives the experiment the tokenizer of its INIT_FROM.

    A run that has started stands in for INIT_FROM, which may have changed or gone since.
    """
    own = vars(experiment)
    own["_run"] = run
    source = path_in(experiment, "INIT_FROM")
    if source and hub.is_on_hub(source):
        own["INIT_FROM"] = source = _pinned(source, run)
        open_models.follow(experiment, source)
    found = None if is_set_by_user(experiment, "TOKENIZER") else origin_of(experiment)
    if found and found.tokenizer not in (None, raw_knob(experiment, "TOKENIZER")):
        own["TOKENIZER"] = found.tokenizer
    name = path_in(experiment, "TOKENIZER")
    if name and hub.is_on_hub(name):
        own["TOKENIZER"] = source if name == hub.without_revision(source or "") else _pinned(name, run)


def _pinned(source: str, run: RunDirectory | None) -> str:
    """A run keeps the commit that it started with."""
    recorded = [name for knob in _HUB_KNOBS for name in run.paths_of(knob)] if run else []
    return next((x for x in recorded if source in (x, hub.without_revision(x))), None) or hub.pinned(source)


def of_first_weights(job: Job) -> Provenance | None:
    """What is known of the weights in the task's `init_from`; None if there are none at hand."""
    train = job.task_config.train
    if not (source := train.init_from):
        return None
    if not source.startswith(hub.PREFIX):
        found = provenance.read(source)
    else:
        # A tied table is given to both ends of a model that has two.
        lm = any_model.language_model(job.task_config.model)
        is_untied = lm is not None and config_fields(lm).get("separate_embedding_tpl") is not None
        table = open_models.settings_of(source, is_untied)
        found = Provenance(source, table, source if tokenizers.is_in(source) else None)
    return found and without_skipped(found, train.init_skip)


def has_weights(run: RunDirectory) -> bool:
    return run.has_run and bool(checkpoints.saved(run.checkpoints))


def is_foreign(source: str | os.PathLike[str] | None, run: RunDirectory) -> bool:
    """Whether INIT_FROM names other weights than those from which the run began. Those may have moved."""
    if not isinstance(source, str | os.PathLike) or not source:
        return False
    if run.has_settings and source == run.settings.get(provenance.SOURCE):
        return False
    source = inputs.absolute("INIT_FROM", source)

    def is_same(recorded: str) -> bool:
        if hub.is_on_hub(recorded):
            return source in (recorded, hub.without_revision(recorded)) or hub.pinned(source) == recorded
        old, new = (os.path.realpath(name.removeprefix(hub.PREFIX)) for name in (recorded, source))
        is_gone = not storage.is_remote(recorded) and not os.path.exists(old)
        return old == new or (is_gone and os.path.basename(old) == os.path.basename(new))

    return not any(map(is_same, run.paths_of("INIT_FROM")))


def refuse_foreign(job: Job, run: RunDirectory) -> None:
    """No consent lifts this, since the weights would still go unread."""
    if is_foreign(source := job.task_config.train.init_from, run):
        raise ConfigError(
            f"{run.path} has weights of its own, which did not come from INIT_FROM={source}. To start from those, "
            "choose an empty folder with --job_log_dir. To use the run's, set INIT_FROM=None."
        )


def check_start(experiment: BaseExperiment, job: Job, run: RunDirectory, allow_change: bool) -> Provenance | None:
    """Before training. Returns what is known of the weights that it starts from. A resume has checks of its own."""
    if has_weights(run):
        refuse_foreign(job, run)
        return provenance.of_run(run)
    if found := of_first_weights(job):
        check(experiment, job, found, allow_change, [job.train_input])
    return found


def check_same_commits(job: Job) -> None:
    """Each process has asked the Hub, or its own cache, for itself."""
    names = [str(job.task_config.train.init_from), str(outline(job.train_input).tokenizer)]
    if len(asked := set(processes.gather(" and ".join(filter(hub.is_on_hub, names))).values())) > 1:
        raise ConfigError(
            f"The processes have found different commits: {'; '.join(sorted(asked))}. Name one, as hf:NAME@COMMIT."
        )


def check(
    experiment: BaseExperiment, job: Job, found: Provenance, allow_change: bool, read: list[Any], trains: bool = True
) -> None:
    """Refuses to use weights under what would change their meaning. `read` are the inputs that the model is given."""
    lines = settings.as_lines(provenance.changes(found.settings, settings.flatten(job.task_config)))
    ours = _tokenizer_name(experiment, job)
    if found.tokenizer is None:
        if _is_left_at_bytes(experiment, ours) and _rules_out_bytes(found, job) and any(map(_tokenises, read)):
            lines += "\n  tokenizer: not known, and here bytes only by default. Name theirs in TOKENIZER"
    elif ours != found.tokenizer and not provenance.reads_alike(*map(tokenizers.load, (found.tokenizer, ours))):
        lines += f"\n  tokenizer: {found.tokenizer} -> {ours}"
    length = max((outline(config).row_length or 0 for config in read), default=0)
    if not trains and job.model.position_limit and found.positions is not None and length > found.positions:
        lines += f"\n  MAX_SEQ_LEN: {found.positions} -> {length}, which takes positions that were never trained"
    if lines and not allow_change:
        raise ConfigError(
            f"The weights in {found.source} were trained with other settings:{lines}\n"
            "Go back to those, or pass --allow_config_change to use the weights with the new ones."
        )
    if lines:
        _log.info("Using the weights in %s with changed settings:%s", found.source, lines)


def _tokenizer_name(experiment: BaseExperiment, job: Job) -> str:
    """That of the training text; for a user's own input, what TOKENIZER names."""
    return outline(job.train_input).tokenizer or path_in(experiment, "TOKENIZER") or tokenizers.BYTES


def _is_left_at_bytes(experiment: BaseExperiment, name: str) -> bool:
    return not is_set_by_user(experiment, "TOKENIZER") and tokenizers.load(name).is_bytes


def _rules_out_bytes(found: Provenance, job: Job) -> bool:
    """Weights with a record would name bytes if they had read any."""
    ids = job.model.vocab_limit
    return bool(found.settings) or (ids is not None and ids not in _BYTE_IDS)


def _tokenises(config: Config[BaseInput]) -> bool:
    return config.cls.applies_its_tokenizer(config)


def tokenizer_of(experiment: BaseExperiment, job: Job, found: Provenance | None) -> str | None:
    """What the model's ids stand for, as TOKENIZER takes it. None if they are raw ids, and nobody has said."""
    name = _tokenizer_name(experiment, job)
    if not _is_left_at_bytes(experiment, name):
        return name
    is_unknown = found is not None and found.tokenizer is None and _rules_out_bytes(found, job)
    return name if _tokenises(job.train_input) and not is_unknown else None


def keep_tokenizer(experiment: BaseExperiment) -> None:
    """With an input of the user's own, TOKENIZER says what its ids stand for, and so the run keeps it."""
    if is_set_by_user(experiment, "TOKENIZER") and "TOKENIZER" not in reads(experiment).by_class:
        experiment._added("TOKENIZER")


def record(experiment: BaseExperiment, job: Job, run: RunDirectory, found: Provenance | None) -> dict[str, Any]:
    """What a start adds to the run's record, for `provenance` to read. `found` is from `check_start`."""
    positions = None
    if (size := job.model.position_limit) and "ids" in (batch := job.sample_batch()):
        earlier = 0 if found is None else size if found.positions is None else found.positions
        positions = max(earlier, batch.ids.shape[-1])
    changes = settings.material_changes(found.settings, job.settings()) if found and has_weights(run) else []
    replaced = {path: old for path, old, _ in changes if path.partition(".")[0] == "model"}
    raw_ids = tokenizer_of(experiment, job, None) is None
    return {"positions": positions, "raw_ids": raw_ids, "replaced": replaced, "commits": _commits(job, run)}


def _commits(job: Job, run: RunDirectory) -> dict[str, str]:
    """What each name on the Hub that this start reads stands for, also if `task()` or `datasets()` wrote it."""
    names = [None if has_weights(run) else job.task_config.train.init_from]
    names += [outline(config).tokenizer for config in (job.train_input, *job.eval_inputs)]
    return {name: hub.pinned(name) for name in map(str, names) if hub.is_on_hub(name)}


def as_metadata(experiment: BaseExperiment, job: Job, found: Provenance | None) -> dict[str, str]:
    """What an export of this job's weights carries. `found` is what was known of them."""
    tokenizer, positions = tokenizer_of(experiment, job, found), found.positions if found else None
    return provenance.as_metadata(Provenance(job.name, job.settings(), tokenizer, positions, found and found.code))


def pinned_knobs(experiment: BaseExperiment) -> dict[str, str]:
    """The resolved knobs that name a commit on the Hub, as overrides for other processes."""
    names = {knob: raw_knob(experiment, knob) for knob in _HUB_KNOBS}
    return {knob: repr(name) for knob, name in names.items() if hub.is_on_hub(name)}


def fetch(job: Job, run: RunDirectory) -> bool:
    """Puts what the job's start would download in the Hugging Face cache. Returns whether that is anything."""
    if not hub.is_on_hub(source := job.task_config.train.init_from) or has_weights(run):
        return False
    tokenizers.is_in(source)
    tensors.read(source, *configs.read(source))
    return True

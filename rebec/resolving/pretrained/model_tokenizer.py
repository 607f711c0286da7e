"""Works out which tokenizer a model's ids belong to, and makes room in the model for extra tokens."""

from collections.abc import Iterable

from rebec.core.config import Config
from rebec.data import tokenizers
from rebec.data.base import BaseInput, outline
from rebec.experiments.base import BaseExperiment
from rebec.experiments.init_from import path_in
from rebec.experiments.inputs import tokenizer_name
from rebec.experiments.knobs import is_set_by_user, reads
from rebec.layers import any_model
from rebec.runs import provenance
from rebec.runs.provenance import Provenance
from rebec.trainer import SingleTask
from rebec.trainer.job import Job

_BYTE_VOCABULARY_SIZES = range(258, 513)  # A model of bytes has this many ids, with padding.


def tokenizer_of(experiment: BaseExperiment, job: Job, origin: Provenance | None) -> str | None:
    """Returns the model's tokenizer, as TOKENIZER takes it, or None if nothing says what its ids stand for.

    `origin` is what is known of the model's weights.
    """
    name = named_tokenizer(experiment, job.train_input)
    if not _is_bytes_by_default(experiment, name):
        return name
    if not _tokenizes_text(job.train_input):
        return None
    if origin is not None and origin.tokenizer is None and _rules_out_bytes(origin, job):
        return None
    return name


def mismatch(
    experiment: BaseExperiment, job: Job, origin: Provenance, inputs: Iterable[Config[BaseInput]]
) -> str | None:
    """Returns text on how the job's tokenizer differs from that of the weights in `origin`, or else None."""
    name = named_tokenizer(experiment, job.train_input)
    if origin.tokenizer is None:
        is_wrong = _is_bytes_by_default(experiment, name) and _rules_out_bytes(origin, job)
        if is_wrong and any(_tokenizes_text(config) for config in inputs):
            return "not known, and here bytes only by default. Name theirs in TOKENIZER"
        return None
    if name == origin.tokenizer:
        return None
    theirs, ours = tokenizers.load(origin.tokenizer), tokenizers.load(name)
    if provenance.reads_alike(theirs, ours):
        return None
    # A run may start with more tokens or another template than its first weights had, but may not reuse their ids.
    run = vars(experiment).get("_run")
    are_first_weights = run is None or origin.source != str(run.path)
    before_additions = tokenizers.amended(tokenizers.without_additions(name), theirs.extra_tokens)
    if are_first_weights and provenance.reads_alike(theirs, tokenizers.load(before_additions)):
        added = {index: text for text, index in ours.vocabulary.added.items()}
        has_their_extras = set(theirs.extra_tokens) <= set(added.values())
        if has_their_extras and all(added.get(index, text) == text for text, index in theirs.vocabulary.added.items()):
            return None
    return f"{origin.tokenizer} -> {name}"


def keep_tokenizer(experiment: BaseExperiment) -> None:
    """Makes the run keep TOKENIZER beside an input of the user's own, since it says what that input's ids stand for."""
    if is_set_by_user(experiment, "TOKENIZER") and "TOKENIZER" not in reads(experiment).by_class:
        tokenizer_name(experiment._added)


def fit_extra_tokens(experiment: BaseExperiment, task: Config[SingleTask], train_input: Config[BaseInput]) -> None:
    """Raises the size of the model's vocabulary, unless it already has room for the tokenizer's EXTRA_TOKENS."""
    least = tokenizers.least_vocab_size(named_tokenizer(experiment, train_input))
    lm = any_model.language_model(task.model) if least else None
    if lm is not None and lm.vocab_size < least:
        lm.vocab_size = least


def named_tokenizer(experiment: BaseExperiment, train_input: Config[BaseInput]) -> str:
    """Returns the tokenizer of the training text or, for a user's own input, the one that the knobs describe."""
    if name := outline(train_input).tokenizer:
        return name
    if "TOKENIZER" in reads(experiment).by_rebec:
        name = tokenizer_name(experiment._added)
    else:
        name = path_in(experiment, "TOKENIZER") or tokenizers.BYTES
    run = vars(experiment).get("_run")
    follows_class = run is None or run.starts[-1].get("follows_tokenizer_class", True)
    return name if follows_class else tokenizers.as_written(name)


def _is_bytes_by_default(experiment: BaseExperiment, name: str) -> bool:
    return not is_set_by_user(experiment, "TOKENIZER") and tokenizers.load(name).is_bytes


def _rules_out_bytes(origin: Provenance, job: Job) -> bool:
    """Returns whether weights that name no tokenizer cannot have been trained on bytes."""
    if origin.settings:  # Weights with a record would name bytes if they had read any.
        return True
    vocabulary_size = job.model.vocab_limit
    return vocabulary_size is not None and vocabulary_size not in _BYTE_VOCABULARY_SIZES


def _tokenizes_text(config: Config[BaseInput]) -> bool:
    return config.cls.applies_its_tokenizer(config)

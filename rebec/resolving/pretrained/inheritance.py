"""Sets the knobs that an experiment takes over from the weights in its INIT_FROM."""

from rebec.core import hub
from rebec.data import tokenizers
from rebec.experiments.base import BaseExperiment
from rebec.experiments.init_from import origin_of, path_in
from rebec.experiments.knobs import is_knob, is_set_by_user, raw_knob
from rebec.experiments.open_models.experiment import open_model
from rebec.resolving.pretrained import commits
from rebec.runs.directory import RunDirectory


def adopt(experiment: BaseExperiment, run: RunDirectory | None) -> None:
    """Pins Hugging Face names in the knobs to one commit, and gives the experiment its INIT_FROM's tokenizer.

    If `run` has started, both come from its records, since INIT_FROM may have changed or gone.
    """
    attributes = vars(experiment)
    attributes["_run"] = run
    source = path_in(experiment, "INIT_FROM")
    if source and hub.is_on_hub(source):
        source = commits.pinned(source, run)
        attributes["INIT_FROM"] = source
        _follow_commit(experiment, source)

    if not is_set_by_user(experiment, "TOKENIZER"):
        origin = origin_of(experiment)
        if origin and origin.tokenizer not in (None, raw_knob(experiment, "TOKENIZER")):
            attributes["TOKENIZER"] = origin.tokenizer

    tokenizer = path_in(experiment, "TOKENIZER")
    if tokenizer and hub.is_on_hub(tokenizer):
        is_the_models = source is not None and tokenizer == hub.without_revision(source)
        attributes["TOKENIZER"] = source if is_the_models else commits.pinned(tokenizer, run)
    _adopt_extra_tokens(experiment)


def _adopt_extra_tokens(experiment: BaseExperiment) -> None:
    """Takes over the EXTRA_TOKENS of INIT_FROM's weights, unless the experiment has its own or another vocabulary."""
    source, name = path_in(experiment, "INIT_FROM"), path_in(experiment, "TOKENIZER")
    if not (source and name) or source.startswith(hub.PREFIX) or is_set_by_user(experiment, "EXTRA_TOKENS"):
        return
    origin = origin_of(experiment)
    if origin is None or origin.tokenizer is None or origin.is_lost:
        return
    theirs = tokenizers.load(origin.tokenizer)
    if theirs.extra_tokens and theirs.vocabulary.content == tokenizers.load(name).vocabulary.content:
        vars(experiment)["EXTRA_TOKENS"] = theirs.extra_tokens


def _follow_commit(experiment: BaseExperiment, source: str) -> None:
    """If the experiment's class was read from another commit of this model, this gives it the knobs of this one."""
    read_from = getattr(experiment, "__source__", source)
    if read_from == source or hub.without_revision(read_from) != hub.without_revision(source):
        return
    for knob, value in vars(open_model(source)).items():
        if is_knob(knob) and not is_set_by_user(experiment, knob) and value != raw_knob(experiment, knob):
            setattr(experiment, knob, value)

"""`rebec prepare`: fills the token cache ahead of a run, and checks the data as the run would."""

from rebec.cli import corpus, previews
from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import ConfigError
from rebec.data.base import Prepared
from rebec.resolving.preparation import prepare
from rebec.resolving.target import open_target
from rebec.runs.directory import RunDirectory


def run(invocation: Invocation) -> Output:
    if corpus.is_asked_for(invocation):
        return corpus.run(invocation)
    with open_target(invocation.request) as target:
        job = target.resolved.job
        model_name, sets = prepare(job, RunDirectory(target.folder), invocation.flags.workers)
        lines = [f"{model_name} is in the Hugging Face cache."] if model_name else []
        lines += [_line(name, prepared) for name, prepared in sets.items()]
        fields = {name: _counts(prepared) for name, prepared in sets.items()}
        paragraphs = ["\n".join(lines)]
        if invocation.flags.show is not None:
            if not sets:
                raise ConfigError(f"{job.name} has inputs of its own, so --show has no tokens to print. Leave it out.")
            paragraphs += [previews.LEGEND] if invocation.flags.show else []
            for name, prepared in sets.items():
                preview = prepared.preview(invocation.flags.show, job.model.draws_targets)
                fields[name] |= previews.as_document(preview)
                paragraphs += previews.as_paragraphs(name, preview, job.model.draws_targets)
    first_set = next(iter(fields.values()), {})
    return Output({**first_set, "sets": fields}, "\n\n".join(paragraphs))


def _counts(prepared: Prepared) -> dict[str, object]:
    return {"documents": prepared.documents, "tokens": prepared.tokens, "left_out": prepared.left_out}


def _line(name: str, prepared: Prepared) -> str:
    noun = "document" if prepared.documents == 1 else "documents"
    line = f"{name}: {prepared.documents:,} {noun}, {prepared.tokens:,} tokens"
    if prepared.left_out:
        line += f", leaving out {previews.counts_by_reason(prepared.left_out)}"
    if prepared.steps_in_epoch is None:
        return line
    return f"{line}. An epoch in batches of {prepared.batch_size} ends at step {prepared.steps_in_epoch:,}."

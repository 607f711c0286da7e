"""`rebec prepare`: fills the token cache ahead of a run, and checks the data as the run would."""

from rebec.cli.invocation import Invocation, Output
from rebec.data.base import Prepared
from rebec.resolving.preparation import prepare
from rebec.resolving.target import open_target
from rebec.runs.directory import RunDirectory


def run(invocation: Invocation) -> Output:
    with open_target(invocation.request) as target:
        model_name, sets = prepare(target.resolved.job, RunDirectory(target.folder), invocation.flags.workers)
    lines = [f"{model_name} is in the Hugging Face cache."] if model_name else []
    lines += [_line(name, prepared) for name, prepared in sets.items()]
    counts = {name: {"documents": prepared.documents, "tokens": prepared.tokens} for name, prepared in sets.items()}
    first_set = next(iter(counts.values()), {})
    return Output({**first_set, "sets": counts}, "\n".join(lines))


def _line(name: str, prepared: Prepared) -> str:
    noun = "document" if prepared.documents == 1 else "documents"
    line = f"{name}: {prepared.documents:,} {noun}, {prepared.tokens:,} tokens"
    if prepared.steps_in_epoch is None:
        return line
    return f"{line}. An epoch in batches of {prepared.batch_size} ends at step {prepared.steps_in_epoch:,}."

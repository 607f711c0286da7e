"""`rebec prepare`: fills the token cache ahead of a run, and checks the data as the run would."""

from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import ConfigError
from rebec.resolving import pretrained
from rebec.resolving.target import open_target
from rebec.runs.directory import RunDirectory
from rebec.trainer import TextInput


def run(invocation: Invocation) -> Output:
    with open_target(invocation.request) as target:
        job = target.resolved.job
        configs = [config for config in (job.train_input, *job.eval_inputs) if issubclass(config.cls, TextInput)]
        inputs = [source for source in map(job.open_input, configs) if isinstance(source, TextInput)]
    fetched = pretrained.fetch(job, RunDirectory(target.folder))
    lines = [f"{job.task_config.train.init_from} is in the Hugging Face cache."] if fetched else []
    if fetched and not inputs:
        return Output({"sets": {}}, lines[0])
    if not inputs:
        raise ConfigError(f"{job.name} has inputs of its own, which use no token cache. There is nothing to prepare.")
    for source in inputs:
        source.untokenised_bytes()  # A wrong path in any set shows before hours are spent on the first.
    sets = {}
    for source in inputs:
        source.workers = invocation.flags.workers
        if source.part != "held_out" and source.sources:  # What is held out lies in the training input's files.
            documents = sum(corpus.documents for corpus in source.corpora)
            tokens = sum(corpus.size - corpus.documents * corpus.holds_examples for corpus in source.corpora)
            sets[source.name] = {"documents": documents, "tokens": tokens}
            lines.append(f"{source.name}: {documents:,} document{'s' * (documents != 1)}, {tokens:,} tokens")
            if source.is_training:
                lines[-1] += f". An epoch in batches of {source.batch_size} ends at step {source.steps_in(1):,}."
    return Output({**sets[inputs[0].name], "sets": sets}, "\n".join(lines))

"""`rebec prepare --to`: tokenises the training data into a prepared corpus, here or on a cluster."""

import os

from rebec.cli import launch
from rebec.cli.flags import CLUSTER_FLAGS
from rebec.cli.invocation import Invocation, Output
from rebec.cluster import preparing
from rebec.core.errors import ConfigError
from rebec.resolving import preparation
from rebec.resolving.target import open_target

_TASK_FLAGS = ("num_hosts", "host_idx")
_ANY_CLUSTER_FLAG = {name for names in CLUSTER_FLAGS.values() for name in names}


def is_asked_for(invocation: Invocation) -> bool:
    """Returns whether `prepare` is to write a corpus. It refuses flags that would have no effect."""
    flags = invocation.flags
    for name in invocation.flag_names:
        if not flags.to and name in (*_ANY_CLUSTER_FLAG, *_TASK_FLAGS):
            raise ConfigError(f"--{name} is for preparing a corpus. Name its folder with --to.")
        if not flags.cluster and name in _ANY_CLUSTER_FLAG:
            raise ConfigError(f"--{name} needs --cluster=slurm or kubernetes.")
        if flags.cluster and name in _TASK_FLAGS:
            raise ConfigError(f"--{name} is for tasks that you start yourself. With --cluster, set --nodes.")
        if flags.to and name == "show":
            raise ConfigError(
                "--show does not go with --to. Run it first, or afterwards with the corpus as TRAIN_DATA."
            )
    return bool(flags.to)


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    folder = preparation.corpus_folder(flags.to)
    if flags.cluster:
        return _submit(invocation)
    share = preparing.share_from_flags(flags.num_hosts, flags.host_idx, os.environ)
    with open_target(invocation.request) as target:
        summary = preparation.prepare_corpus(target.resolved.job, flags.to, share, flags.workers)
    document = {"to": str(folder), "finished": summary is not None}
    if summary is None:
        return Output(document, f"Task {share.task} of {share.tasks} is done. The last task will finish {folder}.")
    # The first token of an example is never predicted, so `prepare` does not count it.
    tokens = summary.tokens - summary.documents if summary.holds_examples else summary.tokens
    noun = "document" if summary.documents == 1 else "documents"
    text = f"{folder}: {summary.documents:,} {noun}, {tokens:,} tokens. To train on it, name it in TRAIN_DATA."
    return Output(document | {"documents": summary.documents, "tokens": tokens}, text)


def _submit(invocation: Invocation) -> Output:
    flags = invocation.flags
    cluster = launch.cluster_of(invocation)
    task_flags = launch.flags_for_the_job(invocation, "to")
    launched = preparing.submit(invocation.request, cluster, flags.to, flags.workers, task_flags)
    document = {"to": launched.folder, "job": launched.name}
    if cluster.dry_run:
        return Output(document | {"text": launched.text}, launched.text)
    return Output(document, f"Submitted job {launched.name}, which prepares {launched.folder}\n{launched.text}")

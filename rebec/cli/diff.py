"""`rebec diff`: prints the settings that differ between two experiments or runs."""

from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import ConfigError
from rebec.resolving import comparing
from rebec.resolving.differences import as_text


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.against:
        raise ConfigError("diff needs --against, with an experiment or a run directory.")
    if flags.exp and flags.job_log_dir:
        raise ConfigError("diff takes --exp or --job_log_dir, and not both. Name the other side with --against.")
    changes = comparing.compare(invocation.request, invocation.experiment_named(flags.against))
    lines = [f"{path}: {as_text(old)} -> {as_text(new)}" for path, old, new in changes]
    return Output([change._asdict() for change in changes], "\n".join(lines) or "Nothing differs.")

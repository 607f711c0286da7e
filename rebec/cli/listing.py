"""`rebec list`: lists the registered experiments, each with its tags and the first line of its docstring."""

from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.core.errors import ConfigError, did_you_mean
from rebec.experiments import meanings, registry
from rebec.resolving.user_code import lab


def run(invocation: Invocation) -> Output:
    experiments = lab.all_experiments()
    known = sorted({tag for cls in experiments.values() for tag in registry.tags_of(cls)})
    for tag in invocation.flags.tag:
        if tag not in known:
            advice = did_you_mean(tag, known) or f" The tags: {', '.join(known) or 'none'}."
            raise ConfigError(f"No experiment has the tag {tag}.{advice}")
    listed = {name: cls for name, cls in experiments.items() if set(invocation.flags.tag) <= set(registry.tags_of(cls))}
    document = [
        {"name": name, "about": meanings.summary(cls), "tags": registry.tags_of(cls), "module": cls.__module__}
        for name, cls in listed.items()
    ]
    rows = []
    for name, cls in listed.items():
        tags = [", ".join(registry.tags_of(cls))] if known else []
        rows.append([name, *tags, meanings.summary(cls)])
    return Output(document, terminal.table(rows) if rows else "No experiment has all of these tags.")

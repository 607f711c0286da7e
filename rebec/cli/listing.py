"""`rebec list`: lists the registered experiments, each with its tags and the first line of its docstring."""

from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.core.errors import ConfigError, did_you_mean
from rebec.experiments import meanings, registry
from rebec.pax import params
from rebec.resolving.user_code import lab

_PAX = "pax"  # The tag that lists the classes of Pax's own files.


def run(invocation: Invocation) -> Output:
    experiments = lab.all_experiments()
    wanted = set(invocation.flags.tag)
    tags = {name: registry.tags_of(cls) for name, cls in experiments.items()}
    has_tags = any(tags.values())
    if _PAX in wanted:
        for name, cls in params.experiments().items():
            experiments[name.removeprefix("paxml.")] = cls
            tags[name.removeprefix("paxml.")] = [_PAX]
    known = sorted({_PAX}.union(*tags.values()))
    for tag in invocation.flags.tag:
        if tag not in known:
            advice = did_you_mean(tag, known) or f" The tags: {', '.join(known)}."
            raise ConfigError(f"No experiment has the tag {tag}.{advice}")
    listed = {name: cls for name, cls in experiments.items() if wanted <= set(tags[name])}
    document = [
        {"name": name, "about": meanings.summary(cls), "tags": tags[name], "module": cls.__module__}
        for name, cls in listed.items()
    ]
    rows = []
    for name, cls in listed.items():
        tag_column = [", ".join(tags[name])] if has_tags else []
        rows.append([name, *tag_column, meanings.summary(cls)])
    text = terminal.table(rows) if rows else "No experiment has all of these tags."
    if not wanted:
        text += f"\n\n`rebec list --tag={_PAX}` shows the classes of Pax's own files, such as LmCloudSpmd2B."
    return Output(document, text)

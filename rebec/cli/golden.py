"""`rebec golden`: compares the resolved configs of a lab's experiments with those in a folder."""

import textwrap
from pathlib import Path

from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import FAILURE, USER_ERROR, ConfigError
from rebec.resolving import golden
from rebec.resolving.user_code import lab


def run(invocation: Invocation) -> Output:
    update = invocation.flags.update
    if len(invocation.paths) != 1:
        raise ConfigError("golden needs one folder, as in: rebec golden golden --update")
    experiments = lab.own_experiments()
    if not experiments:
        raise ConfigError(
            "No experiment of yours is registered. Mark each with @rebec.register, and name their modules with "
            "--module, or under [tool.rebec] in pyproject.toml."
        )
    outcomes = golden.compare(experiments, Path(invocation.paths[0]).expanduser(), update)
    differing = [outcome for outcome in outcomes if outcome.status != "same"]
    lines = [f"{name}: {status}\n{textwrap.indent(detail, '  ')}".rstrip() for name, status, detail in differing]
    lines.append(f"{len(outcomes) - len(differing)} of {len(outcomes)} configs are unchanged.")
    status = FAILURE if differing and not update else 0
    if any(outcome.status == "refused" for outcome in outcomes):
        status = USER_ERROR
    elif differing:
        lines[-1] += " The files are now up to date." if update else " To accept the changes, add --update."
    return Output([outcome._asdict() for outcome in outcomes], "\n".join(lines), status)

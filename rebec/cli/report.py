"""`rebec report`: writes an HTML page about one run or many."""

from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import ConfigError
from rebec.reports import page


def run(invocation: Invocation) -> Output:
    to = invocation.flags.to
    if not invocation.paths or not to or not to.lower().endswith((".html", ".htm")):
        raise ConfigError("report needs run directories and a page to write, as in: rebec report runs/a --to=a.html")
    runs = page.write(invocation.paths, to)
    noun = "run" if len(runs) == 1 else "runs"
    return Output({"to": to, "runs": runs}, f"Wrote a report on {len(runs)} {noun} to {to}")

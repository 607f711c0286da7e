"""`rebec check`: whether several meshes give the same run."""

import jax

from rebec.cli.invocation import Invocation, Output
from rebec.core import mesh as meshes
from rebec.core import terminal
from rebec.planning.comparison import compare_meshes
from rebec.resolving.target import open_target


def run(invocation: Invocation) -> Output:
    with open_target(invocation.request) as ((_, job), _, _):
        others = [meshes.parse_shape(text, job.axis_names, jax.device_count()) for text in invocation.flags.mesh[1:]]
        verdicts = compare_meshes(job, [job.mesh_shape, *others], add_more=not invocation.flags.mesh)
    rows, faults = [["Mesh", "Largest gap", "Verdict", "Collectives in a step"]], []
    for verdict in verdicts:
        mesh = ",".join(map(str, verdict.mesh))
        collectives = ", ".join(f"{count} {kind}" for kind, count in verdict.collectives.items()) or "none"
        outcome = "DIFFERS" if verdict.first_difference else "rounding" if verdict.max_difference else "equal"
        rows.append([mesh, f"{verdict.max_difference:.1e}", outcome, collectives])
        faults += [f"On {mesh}, {verdict.first_difference}."] if verdict.first_difference else []
    document = {"ok": not faults, "meshes": [{**vars(each), "ok": not each.first_difference} for each in verdicts]}
    text = "\n".join([terminal.table(rows), *(faults or ["Every mesh gives the same run."])])
    return Output(document, text, status=int(bool(faults)))

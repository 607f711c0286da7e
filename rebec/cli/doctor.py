"""`rebec doctor`: reports the devices and versions, and checks and times each attention kernel."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from rebec.cli.invocation import Invocation, Output
from rebec.core.errors import FAILURE
from rebec.resolving.target import survey_kernels
from rebec.trainer.kernels import doctor


def run(invocation: Invocation) -> Output:
    has_experiment = invocation.flags.exp or invocation.flags.job_log_dir or invocation.settings
    find_cases = functools.partial(survey_kernels, invocation.request, "inspect")
    document = doctor.examine(find_cases if has_experiment else None)
    return Output(document, "\n".join(_lines(document)), 0 if document["ok"] else FAILURE)


def _lines(document: Mapping[str, Any]) -> Iterator[str]:
    yield f"System: {document['system']}"
    yield f"JAX computes on: {document['device'] or 'nothing'}"
    for index, gpu in enumerate(document["gpus"]):
        yield "GPU {}: {name}, compute capability {compute_capability}, driver {driver_version}".format(index, **gpu)
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    yield from (f"{name}={value}" for name, value in document["environment"].items())
    for case, chosen in document["auto"].items():
        yield f"\nAttention ({case}), forward and backward:"
        for row in document["kernels"]:
            if row["case"] != case:
                continue
            outcome = f"passed, {row['seconds'] * 1e3:.2f} ms" if row["ok"] else f"no: {row['reason']}"
            yield f"  {row['name']:<11}{outcome}"
        yield f"  With ATTENTION_KERNEL='auto', a new run would use {chosen}."
    yield "\n" + ("\n".join(document["advice"]) or "Nothing needs to change.")

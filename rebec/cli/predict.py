"""`rebec predict`: classifies the records of a file."""

import json

from rebec import loading
from rebec.cli.invocation import Invocation, Output
from rebec.core import processes
from rebec.core.errors import ConfigError
from rebec.inference import prediction_files
from rebec.inference.classifying import Prediction


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.input:
        raise ConfigError("predict needs --input: a file of records, or a .txt file with a text on each line.")
    file, target = prediction_files.checked(flags.input, flags.to)
    with loading.opened(invocation.request) as model:
        records = prediction_files.read(file, model.reading, with_all_fields=target is not None)
        predictions = model.predict(records)
    document = [prediction._asdict() for prediction in predictions]
    if target is None:
        return Output(document, "\n".join(map(_as_line, predictions)))
    if processes.is_leader():
        prediction_files.write(target, records, predictions)
    return Output(document, f"Wrote {len(records):,} records with their predictions to {target}")


def _as_line(prediction: Prediction) -> str:
    label, probabilities = prediction
    labels = label if isinstance(label, list) else [label]
    if probabilities is None:
        return ", ".join(f"{number:.6g}" for number in labels)
    names = [(name if name.isprintable() else json.dumps(name), probabilities[name]) for name in map(str, labels)]
    return ", ".join(f"{name} ({probability:.4f})" for name, probability in names) or "(no label)"

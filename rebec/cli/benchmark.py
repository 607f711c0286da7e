"""`rebec eval --tasks`: runs lm-eval's tasks, and compares two models on them."""

from collections.abc import Mapping

from rebec import benchmarking
from rebec.benchmarking import Report
from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.inference.benchmarks import Difference, Suite, compare

# The flags that only benchmarks take, besides --against. Each is an argument of `Suite`.
FLAGS = ("include_path", "num_fewshot", "limit", "chat", "system", "confirm_run_unsafe_code")


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    against = benchmarking.baseline(invocation.request, flags.against) if flags.against else None
    suite = Suite(flags.tasks, **{name: getattr(flags, name) for name in FLAGS})
    report, *others = benchmarking.run(suite, invocation.request, against)
    if not others:
        return Output(_as_document(report), f"{_title('Step', report)}\n{_scores(report)}")
    (other,) = others
    differences = compare(suite, report.results, other.results)
    plain = {task: {name: each._asdict() for name, each in found.items()} for task, found in differences.items()}
    document = _as_document(report) | {"against": _as_document(other), "differences": plain}
    lines = [_title("Step", report), _title("Against step", other), _comparison(report, differences)]
    return Output(document, "\n".join(lines))


def _as_document(report: Report) -> dict[str, object]:
    results = report.results.items()
    return {
        "step": report.step,
        "source": report.source,
        "context_length": report.context_length,
        "tasks": {name: result.metrics for name, result in results},
        "stderr": {name: result.stderr for name, result in results},
        "items": {name: result.num_items for name, result in results},
        "num_fewshot": {name: result.num_fewshot for name, result in results},
        "truncated": {name: result.num_truncated for name, result in results},
    }


def _title(words: str, report: Report) -> str:
    title = f"{words} {report.step:,}, from {report.source}"
    if cut := sum(result.num_truncated for result in report.results.values()):
        title += f"\n  {cut:,} of the items lost their start, to fit its context of {report.context_length:,} tokens"
    return title


def _start_of_row(report: Report, task: str) -> list[str]:
    result = report.results[task]
    return [task, f"{result.num_items:,}", "" if result.num_fewshot is None else str(result.num_fewshot)]


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.4f}" if abs(value) < 1e6 else f"{value:{sign}.4g}"


def _scores(report: Report) -> str:
    rows = [["Task", "Items", "Shots", "Metric", "Value", "Standard error"]]
    for task, result in report.results.items():
        errors = {name: _number(error) for name, error in result.stderr.items()}
        for name, value in result.metrics.items():
            rows.append([*_start_of_row(report, task), name, _number(value), errors.get(name, "")])
    return terminal.table(rows)


def _comparison(report: Report, differences: Mapping[str, Mapping[str, Difference]]) -> str:
    rows = [["Task", "Items", "Shots", "Metric", "Value", "Against", "Difference", "95% interval", ""]]
    for task, found in differences.items():
        for name, each in found.items():
            interval = f"{_number(each.low, '+')} to {_number(each.high, '+')}" if each.low <= each.high else "none"
            values = [_number(each.value), _number(each.against), _number(each.difference, "+"), interval]
            rows.append([*_start_of_row(report, task), name, *values, each.verdict])
    return terminal.table(rows)

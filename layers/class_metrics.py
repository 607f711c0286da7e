"""A classifier's metrics over a whole set, from what its model hands back for each batch. C: the model's outputs."""

from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

import numpy as np

# What a model predicts for a text, as Transformers names it: one class, any number of classes, or numbers.
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE_LABEL: Final = "single_label_classification"
MULTI_LABEL: Final = "multi_label_classification"
REGRESSION: Final = "regression"


class SetMetrics(NamedTuple):
    """The metrics of a set that are no mean over its batches."""

    metrics: dict[str, float]
    classes: dict[str, dict[str, float]]  # Each class's precision, recall, f1 and support, by name.


def of_one_label(predicted: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> SetMetrics:
    """Takes each example's class ids. The mean F1 leaves out a class that neither occurs nor is predicted."""
    ids = labels[predicted == labels], predicted, labels
    right, chosen, support = (np.bincount(each, minlength=len(names)).astype(float) for each in ids)
    classes, f1 = _by_class(right, chosen, support, names)
    total = support.sum()
    spread = np.sqrt((total**2 - chosen @ chosen) * (total**2 - support @ support))
    metrics = {
        "accuracy": _ratio(right.sum(), total),
        "f1": _ratio(f1.sum(), int(np.count_nonzero(chosen + support))),
        "f1_weighted": _ratio(f1 @ support, total),
        "matthews": _ratio(right.sum() * total - chosen @ support, spread),
    }
    return SetMetrics({name: float(value) for name, value in metrics.items()}, classes)


def of_several_labels(right: np.ndarray, chosen: np.ndarray, support: np.ndarray, names: Sequence[str]) -> SetMetrics:
    """Takes, for each class, how often it was rightly predicted, how often predicted, and how often it occurs."""
    classes, f1 = _by_class(right, chosen, support, names)
    metrics = {
        "f1": f1.mean(),
        "f1_weighted": _ratio(f1 @ support, support.sum()),
        "f1_micro": _ratio(2 * right.sum(), chosen.sum() + support.sum()),
    }
    return SetMetrics({name: float(value) for name, value in metrics.items()}, classes)


def of_numbers(predicted: np.ndarray, labels: np.ndarray) -> SetMetrics:
    """Takes two arrays [examples, C]. Each metric is a mean over the outputs, and is NaN where it has no meaning."""
    errors = predicted - labels
    with np.errstate(divide="ignore", invalid="ignore"):
        metrics = {
            "rmse": np.sqrt(np.square(errors).mean(axis=0)),
            "mae": np.abs(errors).mean(axis=0),
            "r2": np.where(labels.var(axis=0) > 0, 1 - np.square(errors).mean(axis=0) / labels.var(axis=0), np.nan),
            "pearson": _correlation(predicted, labels),
            "spearman": _correlation(*(np.apply_along_axis(_ranks, 0, x) for x in (predicted, labels))),
        }
    return SetMetrics({name: float(values.mean()) for name, values in metrics.items()}, {})


def _by_class(
    right: np.ndarray, chosen: np.ndarray, support: np.ndarray, names: Sequence[str]
) -> tuple[dict[str, dict[str, float]], np.ndarray]:
    f1 = _ratio(2 * right, chosen + support)
    columns = {"precision": _ratio(right, chosen), "recall": _ratio(right, support), "f1": f1}
    columns["support"] = support.astype(int)
    return {name: {key: each[i].item() for key, each in columns.items()} for i, name in enumerate(names)}, f1


def _ratio(part: np.ndarray | float, whole: np.ndarray | float) -> np.ndarray:
    """Returns part / whole, or 0 where the whole is 0."""
    return np.asarray(part / np.where(whole, whole, np.inf))


def _correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ((a - a.mean(axis=0)) * (b - b.mean(axis=0))).mean(axis=0) / (a.std(axis=0) * b.std(axis=0))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns the rank of each value. Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]

"""The plain data for the regression part of a run's report."""

from typing import Any

import numpy as np

from trainer.tasks.decision import Scale
from trainer.tasks.label_numbers import number_name, ranges_of
from trainer.tasks.regression.decoding import COVERAGE

MOST_WORST = 24


def report_values(
    labels: np.ndarray, values: np.ndarray, covered: np.ndarray, scale: Scale
) -> dict[str, Any]:
    errors, ranges = np.abs(values - labels), ranges_of(labels)
    rows = []
    for inside in (ranges == number for number in np.unique(ranges)):
        ends = dict.fromkeys(map(number_name, (labels[inside].min(), labels[inside].max())))
        means = (float(column[inside].mean()) for column in (values, errors, covered))
        rows.append((" to ".join(ends), int(inside.sum()), *means))
    worst = [image for image in np.argsort(-errors, kind="stable")[:MOST_WORST].tolist() if errors[image]]
    return {
        "ranges": rows,
        "worst": [(image, number_name(labels[image]), f"{values[image]:.4g}") for image in worst],
        "is_graded": bool(scale.cuts),
        "promised": COVERAGE,
    }

"""The regression metrics, as scikit-learn and SciPy define them. A metric that is undefined is NaN."""

import numpy as np

from trainer.tasks.metric import Metric
from trainer.tasks.resampling import Resamples, ratio

MEAN_ERROR = Metric("mean error", higher_is_better=False, is_share=False, of_class="")
RMSE = MEAN_ERROR._replace(name="RMSE")
RANK_CORRELATION = Metric("rank correlation", is_share=False, of_class="")
KAPPA, ROUNDED_ACCURACY = (
    RANK_CORRELATION._replace(name="weighted kappa"),
    Metric("rounded accuracy", of_class=""),
)
OF_WHOLE_NUMBERS = (KAPPA, ROUNDED_ACCURACY)
METRICS = (MEAN_ERROR, RMSE, RANK_CORRELATION, *OF_WHOLE_NUMBERS)


def resampled(metric: Metric, labels: np.ndarray, values: np.ndarray, resamples: Resamples) -> np.ndarray:
    """The metric of the predicted `values` in each resample."""
    if metric.name == MEAN_ERROR.name:
        return resamples.mean(np.abs(values - labels))
    if metric.name == RMSE.name:
        return np.sqrt(resamples.mean((values - labels) ** 2))
    if metric.name == ROUNDED_ACCURACY.name:
        return resamples.mean((np.rint(values) == labels).astype(float))
    if metric.name == KAPPA.name:
        return _kappa(labels, np.rint(values), resamples)
    levels = [np.unique(numbers, return_inverse=True)[1] for numbers in (labels, values)]
    return np.array([_rank_correlation(levels, weights[resamples.blocks]) for weights in resamples.weights])


def measured(
    metric: Metric, labels: np.ndarray, values: np.ndarray, counts: np.ndarray | None = None
) -> float:
    """With `counts`, each pair stands for that many images."""
    pairs = (
        Resamples.whole(len(labels)) if counts is None else Resamples(np.arange(len(labels)), counts[None])
    )
    return float(resampled(metric, labels, values, pairs)[0])


def _kappa(labels: np.ndarray, grades: np.ndarray, resamples: Resamples) -> np.ndarray:
    """With quadratic weights, the disagreement that chance gives follows from the means and the mean squares."""
    labels, grades, mean = (
        labels - labels[:1],
        grades - labels[:1],
        resamples.mean,
    )  # so that large ones stay exact
    by_chance = mean(labels**2) + mean(grades**2) - 2 * mean(labels) * mean(grades)
    return 1 - ratio(mean((labels - grades) ** 2), by_chance)


def _rank_correlation(levels: list[np.ndarray], weights: np.ndarray) -> float:
    """Spearman's, in which ties share their mean rank."""
    ranks = []
    for level in levels:
        counts = np.bincount(level, weights)
        ranks.append((np.cumsum(counts) - counts / 2 - counts.sum() / 2)[level])
    first, second = ranks
    spread = np.sqrt((weights * first**2).sum() * (weights * second**2).sum())
    return float(ratio((weights * first * second).sum(), spread))

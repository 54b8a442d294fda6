"""A linear head for many thousand features: ridge regressions on several views of them, weighted by held-out loss.

Ridge regression gives each image's leave-one-out score in closed form, so choosing its penalty takes no refitting.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trainer.tasks.objective import Objective
from trainer.trainers.logistic_regression import CURVE_SHARES, SMALL_VALIDATION, Head
from trainer.workspace.model_folder import CurvePoint

# For features whose squares add up to one in an average image.
PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)
MOST_FOR_TUNING = 3000  # the time of tuning grows with the cube of this
ROWS_AT_ONCE = 2048
CLASS_BIAS_PENALTY = 1.0
FEWEST_FOR_STACKING = 10  # with fewer held-out scores, the views count equally

View = Sequence[slice]  # blocks of columns, each of which counts equally whatever its width


class _Tuned(NamedTuple):
    penalty: float
    held_out: torch.Tensor  # each row's scores, from a fit without its unit


def fit_head(
    vectors: np.ndarray,
    views: Sequence[View],
    labels: np.ndarray,
    train_count: int,
    validation: np.ndarray,
    units: np.ndarray,
    objective: Objective,
    device: torch.device,
    on_progress: Callable[[], object] = lambda: None,
) -> tuple[Head, list[float]]:
    """Returns the head, and the held-out metric of each view alone. The rows are as in `logistic_regression`."""
    train, is_small = np.arange(train_count), len(validation) < SMALL_VALIDATION
    tuning = (np.r_[train, validation] if is_small else train)[-MOST_FOR_TUNING:]
    has_units = bool(np.ptp(units[tuning]))  # a single unit has to be parted
    unit_of = np.unique(units[tuning] if has_units else tuning, return_inverse=True)[1]
    problem = _Problem(vectors, labels, train, objective, device, on_progress)

    tuned, curves, heads = [], [], []
    for view in views:
        features, wanted = problem.features(view, tuning), problem.wanted(tuning)
        kernel = (features @ features.T).double()
        tuned.append(_tune(kernel, wanted, unit_of))
        curves.append(
            [_from_share(kernel, wanted, unit_of, tuned[-1].penalty, part) for part in CURVE_SHARES]
        )
        heads.append(problem.solve(view, train, tuned[-1].penalty))

    left_out, wanted = torch.stack([item.held_out for item in tuned]), problem.wanted(tuning).float()
    rows, classes = _learnable(wanted, unit_of, tuning < train_count)
    if len(rows) >= FEWEST_FOR_STACKING:
        shares, bias = _stack(left_out[:, rows], problem.targets(tuning[rows]), objective, classes)
    else:
        of_zero, of_one = objective.usual_logits
        shares = wanted.new_full((len(views),), (of_one - of_zero) / len(views))
        bias = wanted.new_full((len(classes),), of_zero)
    held, scores = tuning, left_out
    if not is_small:  # the best weights change with the number of images
        held, scores = validation, torch.stack([problem.scores(head, validation) for head in heads])
        shares, bias = _stack(scores, problem.targets(held), objective, torch.zeros_like(classes), bias)

    def metric(of_views: torch.Tensor, rows: np.ndarray) -> float:
        """Without the biases of the classes, which were fitted on these very scores."""
        return problem.figures(torch.tensordot(shares, of_views, 1) + bias.mean(), rows)[0]

    points = [*map(torch.stack, zip(*curves, strict=True)), left_out]
    curve = [
        CurvePoint(images=max(1, round(part * len(tuning))), accuracy=metric(of_views, tuning))
        for part, of_views in zip((*CURVE_SHARES, 1), points, strict=True)
    ]
    head = torch.tensordot(shares, torch.stack(heads), 1)
    head[:, -1] += bias
    accuracy, loss = (
        problem.figures(problem.scores(head, validation), validation) if len(validation) else (None, None)
    )
    sample = train[:MOST_FOR_TUNING]
    fitted = Head(
        head[:, :-1].cpu(),
        head[:, -1].cpu(),
        problem.figures(problem.scores(head, sample), sample)[1],
        accuracy,
        loss,
        curve[-1].accuracy if is_small and has_units else None,
        curve,
    )
    return fitted, [metric(alone.expand_as(scores), held) for alone in scores]


class _Problem:
    """A head is classes x (features + 1), with the bias last, for the vectors as they are."""

    def __init__(
        self,
        vectors: np.ndarray,
        labels: np.ndarray,
        train: np.ndarray,
        objective: Objective,
        device: torch.device,
        on_progress: Callable[[], object],
    ) -> None:
        self._vectors, self._labels = torch.from_numpy(vectors), torch.from_numpy(labels.astype(np.int64))
        self._objective, self._device, self._on_progress = objective, device, on_progress
        sample = self._rows(train[:MOST_FOR_TUNING])
        self._mean, self._spread = sample.mean(dim=0), sample.std(dim=0, correction=0)

    def targets(self, rows: np.ndarray) -> torch.Tensor:
        return self._objective.targets(self._labels[rows]).to(self._device)

    def wanted(self, rows: np.ndarray) -> torch.Tensor:
        return self._objective.ideal_outputs(self.targets(rows)).double()

    def features(self, view: View, rows: np.ndarray) -> torch.Tensor:
        self._on_progress()
        columns, scale = self._scaling(view)
        return (self._rows(rows)[:, columns] - self._mean[columns]) * scale

    def solve(self, view: View, rows: np.ndarray, penalty: float) -> torch.Tensor:
        """Solves for the images or for the features, whichever are fewer. Both give the same head."""
        columns, scale = self._scaling(view)
        centre = torch.stack([self.features(view, part).sum(dim=0) for part in _parts(rows)]).sum(dim=0)
        usual = torch.stack([self.wanted(part).sum(dim=0) for part in _parts(rows)]).sum(dim=0)
        centre, usual = centre / len(rows), usual / len(rows)
        if len(rows) <= len(columns):
            features = self.features(view, rows).sub_(centre)
            dual = _ridge((features @ features.T).double(), self.wanted(rows) - usual, penalty)
            weight = features.T @ dual.float()
        else:
            gram, moments = usual.new_zeros(len(scale), len(scale)), usual.new_zeros(len(scale), len(usual))
            for part in _parts(rows):
                features = self.features(view, part).sub_(centre)
                gram += features.T @ features
                moments += features.T @ (self.wanted(part) - usual).float()
            weight = _ridge(gram, moments, penalty).float()
        head = weight.new_zeros(len(usual), len(self._mean) + 1)
        head[:, columns] = weight.T * scale
        head[:, -1] = usual - (centre + self._mean[columns] * scale) @ weight
        return head

    def scores(self, head: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        return torch.cat([self._rows(part) @ head[:, :-1].T + head[:, -1] for part in _parts(rows)])

    def figures(self, scores: torch.Tensor, rows: np.ndarray) -> tuple[float, float]:
        return self._objective.figures(self._objective.tally(scores, self.targets(rows)), len(rows))

    def _rows(self, rows: np.ndarray) -> torch.Tensor:
        return self._vectors[rows].to(self._device).float()

    def _scaling(self, view: View) -> tuple[torch.Tensor, torch.Tensor]:
        """The view's columns, and the factor that standardises and weights each."""
        # A floor, so that a feature which never varies is not blown up.
        spreads = [self._spread[block].clamp(min=self._spread[block].mean() / 10 + 1e-6) for block in view]
        columns = torch.cat([torch.arange(block.start, block.stop) for block in view]).to(self._device)
        return columns, torch.cat([1 / (spread * (len(spread) * len(view)) ** 0.5) for spread in spreads])


def _parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE))


def _ridge(products: torch.Tensor, wanted: torch.Tensor, penalty: float) -> torch.Tensor:
    """Changes `products`, which may take a gigabyte."""
    products.diagonal().add_(penalty)
    return torch.linalg.solve(products, wanted)


def _tune(kernel: torch.Tensor, wanted: torch.Tensor, unit_of: np.ndarray) -> _Tuned:
    """Chooses the penalty with the least squared error when each unit is left out in turn."""
    if len(kernel) == 1:
        return _Tuned(PENALTIES[-1], torch.zeros_like(wanted).float())
    values, directions = torch.linalg.eigh(kernel)
    by_unit, sizes = np.argsort(unit_of, kind="stable"), np.bincount(unit_of)
    of_one_size = [by_unit[sizes[unit_of[by_unit]] == size].reshape(-1, size) for size in np.unique(sizes)]
    tried = []
    for penalty in PENALTIES:
        inverse = (directions / (values + penalty)) @ directions.T
        sums = inverse.sum(dim=0)
        inverse -= sums[:, None] * sums / sums.sum()  # allows for a bias that has no penalty
        errors = inverse @ wanted
        for rows in of_one_size:
            errors[rows] = torch.linalg.solve(inverse[rows[:, :, None], rows[:, None, :]], errors[rows])
        tried.append((float(errors.square().sum()), _Tuned(penalty, (wanted - errors).float())))
    return min(tried, key=lambda item: item[0])[1]


def _from_share(
    kernel: torch.Tensor, wanted: torch.Tensor, unit_of: np.ndarray, penalty: float, share: float
) -> torch.Tensor:
    """Each row's scores from a fit on about this share of the other units, for the learning curve."""
    count = min(round(1 / share), unit_of.max() + 1)
    scores = torch.zeros_like(wanted)
    for fold in range(count):
        fitted, held = (np.flatnonzero(unit_of % count == own % count) for own in (fold, fold + 1))
        usual = wanted[fitted].mean(dim=0)
        dual = _ridge(kernel[fitted][:, fitted], wanted[fitted] - usual, penalty)
        scores[held] = kernel[held][:, fitted] @ dual + usual
    return scores.float()


def _learnable(
    wanted: torch.Tensor, unit_of: np.ndarray, is_train: np.ndarray
) -> tuple[np.ndarray, torch.Tensor]:
    """The training rows whose held-out scores say something, and a mask of their classes.

    Leaving out the only unit of a class leaves nothing to learn it from. If most classes are so, no row counts.
    """
    units = torch.from_numpy(unit_of).to(wanted.device)
    of_units = wanted.new_zeros(int(unit_of.max()) + 1, wanted.shape[1]).index_add_(0, units, wanted)
    spread = (of_units != 0).sum(dim=0)
    is_usable = is_train & ~wanted[:, spread == 1].any(dim=1).cpu().numpy()
    has_enough = bool((spread > 1).sum() > (spread == 1).sum())
    return np.flatnonzero(is_usable & has_enough), spread > 1


def _stack(
    scores: torch.Tensor,
    targets: torch.Tensor,
    objective: Objective,
    classes: torch.Tensor,
    start: torch.Tensor | float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Finds the positive weight of each view, and the bias, that turn held-out scores into logits.

    The bias differs from `start` by one number for all classes, and by one more for each of the masked `classes`.
    """
    logarithms = scores.new_zeros(len(scores), requires_grad=True)
    offset, biases = (scores.new_zeros(size, requires_grad=True) for size in (1, len(classes)))
    smoothing = 1 / (len(targets) + 2)  # keeps the weights finite when no image is wrong
    optimizer = torch.optim.LBFGS([logarithms, offset, biases], max_iter=50, line_search_fn="strong_wolfe")

    def fitted() -> tuple[torch.Tensor, torch.Tensor]:
        own = biases - (biases * classes).sum() / classes.sum().clamp(min=1)
        return logarithms.clamp(max=10).exp(), start + offset + own * classes

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        shares, bias = fitted()
        losses = objective.losses(torch.tensordot(shares, scores, 1) + bias, targets, smoothing)
        mean = (losses.sum() + CLASS_BIAS_PENALTY * biases.square().sum()) / len(targets)
        mean.backward()
        return mean.detach()

    optimizer.step(loss)
    with torch.no_grad():
        return fitted()

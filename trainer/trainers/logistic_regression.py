"""Logistic regression on embeddings, with its penalty chosen on held-out images. The ranks share the rows."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from trainer.data.groups import folds_of
from trainer.data.order import share
from trainer.session import Session
from trainer.tasks.objective import Objective
from trainer.workspace.model_folder import CurvePoint

# On the sum of the losses and standardised features, as the inverse of scikit-learn's C. The strongest first.
PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1)
SMALL_VALIDATION = 500
MOST_FOR_TUNING = 20_000
ITERATIONS = 60
SCORES_AT_ONCE = 1 << 24
CURVE_SHARES = (0.125, 0.25, 0.5)


class Head(NamedTuple):
    weight: torch.Tensor  # classes x features, for the embeddings as they are
    bias: torch.Tensor
    loss: float
    validation_accuracy: float | None
    validation_loss: float | None
    cross_validated_accuracy: float | None
    learning_curve: list[CurvePoint]


class _Trial(NamedTuple):
    """Rows to fit on, and rows to score."""

    fitted: np.ndarray
    held: np.ndarray


def device_for(session: Session) -> torch.device:
    return session.device if session.job.accelerator == "gpu" else torch.device("cpu")


def fit_head(
    session: Session,
    vectors: np.ndarray,
    labels: np.ndarray,
    train_count: int,
    validation: np.ndarray,
    units: np.ndarray,
    objective: Objective,
) -> Head:
    """The first `train_count` rows are the train split. Rows with the same number in `units` belong together.

    Rows lie in the order of their images' hashes, so any run of them is a random sample.
    """
    train = np.arange(train_count)
    problem = _Problem(session, vectors, labels, train, objective)
    is_small = len(validation) < SMALL_VALIDATION
    trials = (
        _folds(np.r_[train, validation][-MOST_FOR_TUNING:], labels, units)
        if is_small
        else [_Trial(train[:MOST_FOR_TUNING], validation)]
    )

    best, penalty = (-1.0, 0.0), PENALTIES[0]  # the best has a merit and the metric's value
    solutions = [problem.blank() for _ in trials]
    for tried in PENALTIES:
        solutions = [
            problem.solve(trial.fitted, tried, start) for trial, start in zip(trials, solutions, strict=True)
        ]
        accuracy, loss = problem.score(
            [(solution, trial.held) for trial, solution in zip(trials, solutions, strict=True)]
        )
        # Accuracy alone is too coarse on few images, and loss alone likes a penalty that is too strong.
        if (merit := (objective.metric.merit(accuracy) - loss / 4, accuracy)) < best and tried != PENALTIES[
            0
        ]:
            break
        best, penalty = merit, tried

    curve = []
    for part in CURVE_SHARES:
        parts = [
            _Trial(trial.fitted[: max(1, round(part * len(trial.fitted)))], trial.held) for trial in trials
        ]
        accuracy, _ = problem.score([(problem.solve(fitted, penalty), held) for fitted, held in parts])
        curve.append(CurvePoint(images=len(parts[0].fitted), accuracy=accuracy))
    curve.append(CurvePoint(images=len(trials[0].fitted), accuracy=best[1]))

    solution = problem.solve(train, penalty)
    accuracy_there, loss_there = problem.score([(solution, validation)]) if len(validation) else (None, None)
    loss = problem.score([(solution, train)])[1]
    is_cross_validated = is_small and len(np.unique(units[np.r_[train, validation]])) > 1
    weight, bias = problem.unscaled(solution)
    return Head(
        weight, bias, loss, accuracy_there, loss_there, best[1] if is_cross_validated else None, curve
    )


def _folds(rows: np.ndarray, labels: np.ndarray, units: np.ndarray) -> list[_Trial]:
    """A single unit has to be parted."""
    folds = folds_of(labels[rows], units[rows] if np.ptp(units[rows]) else rows)
    return [_Trial(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]


class _Problem:
    """A solution is classes x (features + 1), with the bias last. Every rank holds the same one."""

    def __init__(
        self,
        session: Session,
        vectors: np.ndarray,
        labels: np.ndarray,
        train: np.ndarray,
        objective: Objective,
    ) -> None:
        self._session, self._objective, self._device = session, objective, device_for(session)
        sample = torch.from_numpy(vectors[train[:MOST_FOR_TUNING]]).float()
        self._mean = sample.mean(dim=0).to(self._device)
        spread = sample.std(dim=0, correction=0)
        # A floor, so that a feature which never varies is not blown up.
        self._scale = spread.clamp(min=float(spread.mean()) / 10 + 1e-6).to(self._device)
        self._vectors = torch.from_numpy(vectors).to(self._device)
        self._labels = torch.from_numpy(labels.astype(np.int64)).to(self._device)

    def blank(self) -> torch.Tensor:
        return F.pad(self._objective.prior[:, None], (len(self._mean), 0)).to(self._device)

    def solve(self, rows: np.ndarray, penalty: float, start: torch.Tensor | None = None) -> torch.Tensor:
        """Rank 0 alone decides what to evaluate and when to stop, since two CPUs may round differently."""
        solution = (self.blank() if start is None else start.clone()).requires_grad_()
        parts = self._parts(rows)

        def objective() -> torch.Tensor:
            self._follow(solution, goes_on=True)
            totals = self._summed(solution, parts)
            decayed = F.pad(solution.detach()[:, :-1], (0, 1))
            solution.grad = (totals[:-1].view_as(solution) + penalty * decayed) / len(rows)
            return (totals[-1] + penalty / 2 * decayed.square().sum()) / len(rows)

        if self._session.rank == 0:
            torch.optim.LBFGS(
                [solution],
                max_iter=ITERATIONS,
                history_size=10,
                tolerance_grad=1e-4,
                line_search_fn="strong_wolfe",
            ).step(objective)
            self._follow(solution, goes_on=False)
        else:
            while self._follow(solution):
                self._summed(solution, parts)
        return solution.detach()

    @torch.no_grad()
    def _follow(self, solution: torch.Tensor, goes_on: bool = False) -> bool:
        """Gives every rank the solution of rank 0, and its word on whether to evaluate it."""
        message = F.pad(solution.flatten(), (0, 1), value=float(goes_on))
        message = self._session.sum_tensor(message if self._session.rank == 0 else torch.zeros_like(message))
        solution.copy_(message[:-1].view_as(solution))
        return bool(message[-1])

    def _summed(self, solution: torch.Tensor, parts: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        """The gradient and then the loss, over the rows of all ranks."""
        solution.grad = torch.zeros_like(solution)
        loss = torch.zeros(1, device=self._device)
        for features, labels in parts:
            part = self._objective.losses(_scores(solution, features), self._objective.targets(labels)).sum()
            part.backward()
            loss += part.detach()
        self._session.worked()
        return self._session.sum_tensor(torch.cat([solution.grad.flatten(), loss]))

    def score(self, solved: list[tuple[torch.Tensor, np.ndarray]]) -> tuple[float, float]:
        """The task's measure and the mean loss over all the rows, each by its own solution."""
        tally = self._objective.blank_tally()
        for solution, rows in solved:
            for features, labels in self._parts(rows):
                tally += self._objective.tally(_scores(solution, features), self._objective.targets(labels))
        return self._objective.figures(self._session.sum_tensor(tally), sum(len(rows) for _, rows in solved))

    def unscaled(self, solution: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weight = solution[:, :-1] / self._scale
        return weight.cpu(), (solution[:, -1] - weight @ self._mean).cpu()

    def _parts(self, rows: np.ndarray) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's rows, in parts whose scores fit in memory."""
        mine = torch.from_numpy(share(rows, self._session.rank, self._session.world_size)).to(self._device)
        return [
            ((self._vectors[part].float() - self._mean) / self._scale, self._labels[part])
            for part in mine.split(max(1, SCORES_AT_ONCE // len(self._objective.prior)))
            if len(part)
        ]


def _scores(solution: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return F.linear(features, solution[:, :-1], solution[:, -1])

"""What evaluation does differently for each task."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from components.data.data_report.browsing import Images
from components.evaluation.answers.outputs import Outputs
from components.evaluation.tasks.multi import MultiLabelAssessor
from components.evaluation.tasks.single import SingleLabelAssessor
from components.history.run_plan import RunPlan
from components.history.run_record import Evaluation
from components.verdict.comparison import Comparison
from components.verdict.metrics import Metrics, Scores
from components.verdict.multi_label.scores import LabelScores
from trainer.data.dataset import Dataset
from trainer.settings import Settings
from trainer.workspace.model_folder import ModelFolder

AnyScores = Scores | LabelScores


class Assessor(Protocol):
    """Where a method takes scores, they are those that the same assessor gave."""

    def scores(
        self, logits: Iterable[np.ndarray], model: ModelFolder, dataset: Dataset, split: str
    ) -> AnyScores: ...

    def scores_in_run(self, plan: RunPlan, outputs: Outputs, split: str, title: str) -> AnyScores:
        """What an earlier run stored is used again."""

    def measure(self, scores: Any) -> Metrics: ...

    def compare(
        self, model: Any, champion: Any, seen: np.ndarray, retired: frozenset[str], settings: Settings
    ) -> Comparison: ...

    def mistakes(
        self, evaluation: Evaluation, scores: Any, images: Images, rows: np.ndarray
    ) -> dict[str, Any]:
        """The arguments of `render_report` that say where the model goes wrong, on these rows of its split."""

    def log(self, metrics: Any, confusion: Any) -> dict[str, float]:
        """Fills kfp's ClassificationMetrics, and returns any further figures for its Metrics."""


def assessor_for(dataset: Dataset) -> Assessor:
    return MultiLabelAssessor() if dataset.task.name == "multi_label" else SingleLabelAssessor()

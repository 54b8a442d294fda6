"""An audit's findings as people and programs read them, and which held-out images are leaked."""

import numpy as np
from pydantic import BaseModel

from components.audit.detection import Detected
from components.datasets.browsing import Images
from components.datasets.corrections import id_text
from components.datasets.for_review import ForReview
from components.records.sample_sizes import SampleSizes
from components.reports.decision_page import printable
from components.sources.rows import TEST
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.groups import groups_or_singletons, pairs_in, with_copy_in_train
from trainer.storage.documents import Document

MOST_NAMED = 10  # classes in the summary


class Flagged(BaseModel):
    path: str
    image_id: str
    split: str
    label: str
    score: float


class Suspect(Flagged):
    """An image whose label is probably wrong. Its score is one minus the probability of its label.

    With several labels, `label` and `suggested` name sets.
    """

    suggested: str


class ConfusedClasses(BaseModel):
    classes: list[str]
    share: float


class Findings(Document):
    FORMAT = "shardline.audit"

    suspect_labels: list[Suspect]
    near_duplicates: list[list[str]]  # those under different labels first
    outliers: list[Flagged]
    confused_classes: list[ConfusedClasses]
    leaked_test_images: list[str]
    conflicting_images: int = 0  # left out, because their files have different labels
    unjudged_classes: list[str] = []  # their labels may be wrong, though none is a suspect
    sample: SampleSizes | None = None  # of a large dataset; no other image was audited

    @property
    def summary(self) -> str:
        counts = {
            "image{} with conflicting labels": self.conflicting_images,
            "suspect label{}": len(self.suspect_labels),
            "group{} of near copies": len(self.near_duplicates),
            "test image{} with a near copy in train": len(self.leaked_test_images),
            "image{} like no other": len(self.outliers),
            "pair{} of classes that look alike": len(self.confused_classes),
        }
        found = [
            f"{count:,} {words.format('s' if count > 1 else '')}" for words, count in counts.items() if count
        ]
        sentences = [f"{', '.join(found)}."] if found else []
        if count := len(self.unjudged_classes):
            names = ", ".join(self.unjudged_classes[:MOST_NAMED])
            rest = f" and {count - MOST_NAMED:,} more" if count > MOST_NAMED else ""
            classes = f"{count:,} classes" if count > 1 else "1 class"
            sentences.append(f"The labels of {classes} could not be judged: {names}{rest}.")
        said = " ".join(sentences) or "Nothing found."
        return f"{said} Only a fixed sample of {self.sample.share} was audited." if self.sample else said


def same_pixels(images: Images) -> np.ndarray:
    """The pairs that the prepare step's hashes know for copies."""
    return pairs_in(groups_or_singletons(images.dataset).copies)


def still_open(
    detected: Detected, labels: np.ndarray, confirmed: np.ndarray, relabelled: np.ndarray
) -> Detected:
    """Drops the findings that a person has already confirmed, and puts groups with several labels first.

    Copies that were relabelled and still disagree stay a finding, since they may have swapped their labels.
    """
    groups = [
        group
        for group in detected.groups
        if not confirmed[group].all() or (relabelled[group].any() and len(set(labels[group])) > 1)
    ]
    return detected._replace(
        suspects=detected.suspects[~confirmed[detected.suspects]],
        strays=detected.strays[~confirmed[detected.strays]],
        groups=sorted(groups, key=lambda group: (len(set(labels[group])) == 1, -len(group))),
    )


def findings_of(images: Images, detected: Detected, source: ForReview) -> Findings:
    classes, label_errors = images.dataset.classes, detected.label_errors

    def flagged(row: int, score: float) -> Flagged:
        return Flagged(
            path=printable(images.path(row)),
            image_id=id_text(int(images.index["image_id"][row])),
            split=SPLITS[images.splits[row]],
            label=images.dataset.label_names[images.index["label"][row]],
            score=round(float(score), 4),
        )

    judged = {classes[id_] for id_ in np.flatnonzero(label_errors.judged)}
    leaked = np.flatnonzero(with_copy_in_train(images.dataset, detected.copies) & (images.splits == TEST))
    return Findings(
        suspect_labels=[
            Suspect(
                **dict(flagged(row, 1 - label_errors.of_label[row])),
                suggested=name_of(images.dataset, label_errors.suggested(row)),
            )
            for row in detected.suspects.tolist()
        ],
        near_duplicates=[[printable(images.path(row)) for row in group] for group in detected.groups],
        outliers=[flagged(row, detected.strangeness[row]) for row in detected.strays.tolist()],
        confused_classes=[
            ConfusedClasses(classes=[classes[first], classes[second]], share=round(share, 3))
            for first, second, share in detected.confused
        ],
        leaked_test_images=[printable(images.path(row)) for row in leaked.tolist()],
        conflicting_images=source.conflict_count,
        unjudged_classes=[name for name in images.dataset.class_counts() if name not in judged],
        sample=SampleSizes.of(images.dataset),
    )


def suggestible(dataset: Dataset) -> list[str]:
    """What the ids of a suggestion stand for: the classes, or the numbers that images have."""
    return dataset.label_names if dataset.task.is_numeric else dataset.classes


def name_of(dataset: Dataset, ids: list[int]) -> str:
    return dataset.task.name_of(suggestible(dataset)[id_] for id_ in ids)

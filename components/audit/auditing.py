"""One audit, from a dataset version to its findings and review page. A run and `shardline audit` both do this."""

from typing import NamedTuple

import numpy as np

from components.audit import findings, review
from components.audit.detection import copies_alone, detect
from components.datasets.browsing import Images
from components.datasets.corrections import Corrections, id_number
from components.datasets.for_review import ForReview
from trainer import storage
from trainer.data.groups import with_copy_in_train
from trainer.host import progress
from trainer.tasks.label_sets import Targets
from trainer.workspace import FINDINGS, REVIEW


class Audit(NamedTuple):
    findings: findings.Findings
    review: str  # the page's location
    leaked: np.ndarray  # for each of `Images`: whether it has a near copy in train


def audit(images: Images, vectors: np.ndarray | None, corrections: Corrections, folder: str) -> Audit:
    progress.say("Auditing the labels")
    labels = images.index["label"].astype(np.int64)
    confirmed = corrections.confirmed(images.index["image_id"], labels, images.dataset.label_names)
    targets = Targets(images.dataset.classes, images.dataset.label_sets, labels, images.dataset.label_names)
    if vectors is None:
        detected = copies_alone(targets.labels, findings.same_pixels(images))
    else:
        detected = detect(vectors, images.dataset.task, targets, findings.same_pixels(images))
    relabelled = [id_number(each.image_id) for each in corrections.decisions if each.action == "relabel"]
    is_relabelled = np.isin(images.index["image_id"], np.array(relabelled, np.uint64))
    detected, source = (
        findings.still_open(detected, labels, confirmed, is_relabelled),
        ForReview.of(images.dataset),
    )
    found, page = findings.findings_of(images, detected, source), storage.join(folder, REVIEW)
    found.save(storage.join(folder, FINDINGS))
    storage.write_bytes(page, review.render(images, detected, found, corrections, source, confirmed).encode())
    return Audit(found, page, with_copy_in_train(images.dataset, detected.copies))

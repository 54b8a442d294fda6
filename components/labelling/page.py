"""The labelling page: one file with the chosen images, and a script that turns answers into a CSV."""

from collections.abc import Sequence
from typing import NamedTuple

from components.datasets.corrections import WITHDRAW, id_text
from components.datasets.new_labels import NewLabels
from components.datasets.new_labels_file import ADD, SKIP, escaped
from components.reports import html
from components.reports.decision_page import page_data, section, within_budget
from trainer.tasks.task import Task

COLUMNS = ("image_id", "path", "label", "action")
MOST_PICTURE_BYTES = 90_000_000  # about 2,000 photos at full size
MOST_NAMED_SOURCES = 3


class ToLabel(NamedTuple):
    image_id: int
    location: str  # an absolute path, or a gs:// or s3:// address
    jpeg: bytes  # a preview of at most 512 px
    guesses: list[tuple[str, float | None]]  # label names with their probabilities, the model's answer first
    note: str  # why it was chosen


def render(
    images: Sequence[ToLabel],
    task: Task,
    classes: list[str],
    model: str,
    sources: list[str],
    known: NewLabels,
) -> str:
    """Pages with the same `model` and `sources` share their answers in a browser. `known` are the workspace's."""
    named = ", ".join(sources[:MOST_NAMED_SOURCES])
    if len(sources) > MOST_NAMED_SOURCES:
        named += f" and {len(sources) - MOST_NAMED_SOURCES:,} more"
    page = page_data(
        title=f"{named}, for {model}",
        identity=[model, *sorted(sources)],
        file="shardline-labels",
        columns=COLUMNS,
        task=task,
        classes=classes,
    )
    items = [
        {
            "id": id_text(image.image_id),
            "path": escaped(image.location),
            "guesses": [(label, None if share is None else float(share)) for label, share in image.guesses],
            "note": image.note,
        }
        for image in images
    ]
    pictures = within_budget({id_text(image.image_id): image.jpeg for image in images}, MOST_PICTURE_BYTES)
    unlisted = {key: {"action": WITHDRAW} for key in known.withdrawn} | {
        key: {"action": ADD if answer.label else SKIP, "label": answer.label}
        for key, answer in known.answers.items()
    }
    page |= {"sections": [section("To label", items)], "unlisted": unlisted}
    return html.render("label.html", page=page, pictures=pictures)

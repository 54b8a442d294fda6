"""for-review.json: what the review page needs of a version's source, and cannot find in the version itself.

That is the source's own labels for each image that has a correction, and the images that were left out because a
correction drops them or their copies have different labels.
"""

import base64
import contextlib
import re

import numpy as np
from pydantic import BaseModel

from components.datasets.catalogue import listing_of
from components.datasets.convert import loaded, sources_of
from components.datasets.corrections import Corrections, id_number, id_text
from components.datasets.engine import Engine, table_of
from components.datasets.listing import Listing
from components.reports.decision_page import preview, printable
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.data.images import UnreadableImage, to_pixels
from trainer.errors import InputError
from trainer.host.parallel import bounded_map
from trainer.storage import columns
from trainer.storage.documents import Document

FOR_REVIEW = "for-review.json"
MOST_CONFLICTS, MOST_PICTURES = 300, 600
READS_AT_ONCE = 4
_DATA_FRAME = re.compile(r"\.?frame-[0-9a-f]{24}(-[0-9]+)?\.parquet")  # as data_frames.py names its files


class SourceImage(BaseModel):
    image_id: str
    paths: list[str]
    labels: list[str]  # before corrections; several if its files conflict
    is_left_out: bool
    is_conflict: bool  # it is left out for its labels, and no correction settles them
    jpeg: str = ""  # in base64, for one that is left out


class ForReview(Document):
    FORMAT = "shardline.for-review"

    data: str  # names the source, in the same way from week to week
    images: list[SourceImage] = []
    conflict_count: int = 0  # with those that `images` has no room for

    @classmethod
    def of(cls, dataset: Dataset) -> "ForReview":
        return cls.find(storage.join(dataset.location, FOR_REVIEW)) or cls(data=dataset.location)


def write_for_review(
    dataset: Dataset, listing: Listing, corrections: Corrections, engine: Engine, last_fingerprint: str
) -> None:
    """`last_fingerprint` names the version before, whose pictures need not be made again."""
    decided = np.array([id_number(decision.image_id) for decision in corrections.decisions], np.uint64)
    conflicts = engine.column("SELECT image_id FROM of_copies WHERE NOT agreed ORDER BY ALL")
    engine.put("for_review", table_of(image_id=np.union1d(decided, conflicts[:MOST_CONFLICTS])))
    rows = engine.rows("""
        SELECT listed.*, image_id, image_id NOT IN (SELECT image_id FROM selected SEMI JOIN for_review USING (image_id))
            AS is_left_out
        FROM listed JOIN (FROM files SEMI JOIN for_review USING (image_id)) USING (key) ORDER BY image_id, "row" """)
    engine.drop("for_review")
    starts, in_conflict = columns.run_starts(rows["image_id"]), set(conflicts.tolist())
    images = [_described(listing, files, in_conflict) for files in np.split(rows, starts)[1:]]

    left_out = [place for place, image in enumerate(images) if image.is_left_out]
    pictured = sorted(left_out, key=lambda place: not images[place].is_conflict)[:MOST_PICTURES]
    pictures = _earlier_pictures(dataset, last_fingerprint) if pictured and last_fingerprint else {}
    lacking = [place for place in pictured if images[place].image_id not in pictures]
    pictures |= _pictures(dataset, listing, rows[starts[lacking]])
    for place in pictured:
        images[place].jpeg = pictures.get(images[place].image_id, "")
    found = ForReview(data=_name_of(listing), images=images, conflict_count=len(conflicts))
    found.save(storage.join(dataset.location, FOR_REVIEW))


def _described(listing: Listing, files: np.ndarray, conflicts: set[int]) -> SourceImage:
    image_id = int(files["image_id"][0])
    labels = sorted({listing.header.classes[label] for label in files["label"]})
    return SourceImage(
        image_id=id_text(image_id),
        paths=[printable(path) for path in files["path"]],
        labels=[merged] if (merged := listing.task.merged(labels)) else labels,
        is_left_out=bool(files["is_left_out"][0]),
        is_conflict=image_id in conflicts,
    )


def _earlier_pictures(dataset: Dataset, fingerprint: str) -> dict[str, str]:
    last = ForReview.find(storage.join(storage.parent(dataset.location), fingerprint, FOR_REVIEW))
    return {image.image_id: image.jpeg for image in last.images if image.jpeg} if last else {}


def _pictures(dataset: Dataset, listing: Listing, rows: np.ndarray) -> dict[str, str]:
    """No shard holds these images, so their files are read. One that has changed meanwhile gets no picture."""
    manifest, pictures = dataset.manifest, {}
    with contextlib.suppress(InputError, FileNotFoundError):  # an archive has changed, or gone
        sources = sources_of(listing_of(listing, rows), np.arange(len(rows)))
        for source in bounded_map(loaded, sources, READS_AT_ONCE):
            if source.data:
                with contextlib.suppress(UnreadableImage):
                    pixels = to_pixels(
                        source.data, manifest.shorter_side, manifest.background, manifest.mapping
                    )
                    pictures[id_text(columns.hash64(source.data))] = base64.b64encode(
                        preview(pixels)
                    ).decode()
    return pictures


def _name_of(listing: Listing) -> str:
    """A data frame's file is named by its content, so the frame goes by its folder and its classes instead."""
    if not _DATA_FRAME.fullmatch(storage.name(listing.data)):
        return printable(listing.data)
    classes = sorted(listing.class_names)
    named = ", ".join(classes[:5]) + (f" and {len(classes) - 5:,} more" if classes[5:] else "")
    return printable(f"a data frame of {named} in {storage.parent(listing.data)}")

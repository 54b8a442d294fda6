"""For new images: which of them are worth labelling. `model` is as in trained.py."""

import os
from collections.abc import Iterable

from pipelines.api import calls
from pipelines.api.calls import Location, public
from pipelines.api.places import find_model_for_output
from pipelines.api.results import RejectedFile, Result
from trainer.errors import InputError

PAGE, UNREADABLE = "label.html", "unreadable.csv"


class ChosenImage(Result):
    path: str
    image_id: str
    guess: str | None  # the model's answer, as a label name
    score: float | None  # its probability; a number has none


class Selection(Result):
    model: str
    version: int | None
    summary: str
    images: list[ChosenImage]  # the most useful first
    page: str
    readable: int
    embedded: int  # the others had a stored embedding
    already_labelled: int
    copies: int
    unreadable: list[RejectedFile]
    unreadable_list: str | None


@public()
def select(
    model: Location | int,
    paths: Location | Iterable[Location],
    *,
    count: int,
    out: Location,
    runs: Location | None = None,
    config: Location | None = None,
    model_name: str | None = None,
    trust_code: bool = False,
) -> Selection:
    """Chooses the `count` images whose labels would teach the model most, and writes a page to label them on.

    For a version, `runs` is the folder that was given to `run`. Where `out` is that folder itself, the page goes
    to `<model_name>/labelling/` in it.
    """
    from components.datasets.corrections import id_text
    from components.datasets.data_report import write_left_out
    from components.evaluation.exporting import dataset_of
    from components.labelling import selecting
    from trainer import storage
    from trainer.storage import overwriting

    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= selecting.MOST_CHOSEN:
        raise InputError(
            f"--count cannot be {count!r}. Give a whole number from 1 to {selecting.MOST_CHOSEN:,}, and select "
            "again once those are labelled."
        )
    folder, version, workspace = find_model_for_output(
        model, out, runs, config, model_name, trust_code=trust_code, may_use_export=True, command="select"
    )
    target = storage.join(workspace, "labelling") if workspace else storage.absolute(calls.text(out))
    page, listing = storage.join(target, PAGE), storage.join(target, UNREADABLE)
    storage.require_writable(target, "--out")
    overwriting.refuse_overwrite(page, overwriting.is_unedited, "--out")
    overwriting.refuse_overwrite(listing, lambda found: found.startswith(b'"path","reason"'), "--out")

    given = list(map(calls.text, [paths] if isinstance(paths, str | os.PathLike) else paths))
    (chosen, labelled, copies), readable, embedded, unreadable = selecting.select(
        folder, dataset_of(folder), given, count, page
    )
    if unreadable:
        write_left_out(listing, [item._replace(path=storage.absolute(item.path)) for item in unreadable], [])
    else:
        storage.delete(listing)
    answers = [guess.labels[0] if guess else (None, None) for guess in chosen.guesses]
    return Selection(
        model=folder.location,
        version=version,
        summary=_summary(len(answers), readable, labelled, copies),
        images=[
            ChosenImage(path=item.path, image_id=id_text(image_id), guess=guess, score=score)
            for item, image_id, (guess, score) in zip(
                chosen.inputs, chosen.files["image_id"].tolist(), answers, strict=True
            )
        ],
        page=page,
        readable=readable,
        embedded=embedded,
        already_labelled=labelled,
        copies=copies,
        unreadable=[RejectedFile(path=item.path, reason=item.reason) for item in unreadable],
        unreadable_list=listing if unreadable else None,
    )


def _summary(chosen: int, readable: int, labelled: int, copies: int) -> str:
    counts = {"already labelled or skipped": labelled, "taken for copies": copies}
    passed_over = " and ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    return f"Chose {chosen:,} of {readable:,} images" + (
        f", passing over {passed_over}." if passed_over else "."
    )

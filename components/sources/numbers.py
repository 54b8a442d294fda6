"""Labels that are numbers: how a column spells them, and the refusal of one that is none."""

import re
from collections.abc import Collection, Iterable

from components.sources import rows
from components.sources.rows import Rows, located
from trainer.errors import InputError, Remedy, remedy
from trainer.settings import Settings
from trainer.tasks.label_numbers import MOST_GRADES, number_in, number_name
from trainer.tasks.task import TASKS

_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")


def is_numeric(settings: Settings) -> bool:
    return settings.task in TASKS and TASKS[settings.task].is_numeric


def as_numbers() -> Remedy:
    task = next(name for name, task in TASKS.items() if task.is_numeric)
    return remedy("Predict the labels as numbers.", task=task)


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some cell's comma can only be a decimal one."""
    with_comma = (cell for cell in cells if "," in cell and not _MAYBE_THOUSANDS.fullmatch(cell))
    return any(number_in(cell) is not None for cell in with_comma)


def fault_in(cell: str, with_commas: bool) -> str:
    """Why a cell is not surely one number, as the end of a sentence, or nothing."""
    if number_in(cell) is None:
        return f"'{cell[:60]}', which is no number. Write one such as 2 or -0.5, with no unit or mark of thousands."
    if (match := _MAYBE_THOUSANDS.fullmatch(cell)) and (match[1] == ",") != with_commas:
        whole, decimal = cell.replace(match[1], ""), f"{cell.replace(',', '.')}0"
        return f"'{cell}', whose mark may be a decimal one or one of thousands. Write {whole} or {decimal}."
    return ""


def name_in(cell: str) -> str:
    """The label name of a cell that holds a number. Any other cell stays as it is."""
    return cell if (number := number_in(cell)) is None else number_name(number)


def name_numbers(found: Rows) -> None:
    """Spells the numbers that folders and patterns gave. Those of tables are already checked, each by its row."""
    names = list(found.classes)
    with_commas = has_decimal_commas(names)
    for label, name in enumerate(names):
        if fault := fault_in(name, with_commas):
            path = located(found.base, found.paths[found.labels.index(label)])
            raise InputError(
                f"{path} has the label {fault} Name each folder by its images' number, or pass a table of files "
                "and numbers."
            )
    found.rename({name: name_in(name) for name in names})
    found.class_order = []


def too_many_numbers(location: str) -> InputError:
    return InputError(
        f"{location} has more than {rows.MAX_CLASSES:,} distinct numbers, which is the limit. Round them: "
        "four significant digits are more than a model can tell apart."
    )


def are_numbers(labels: Collection[str]) -> bool:
    return bool(labels) and all(number_in(label) is not None for label in labels)


def are_measurements(labels: Collection[str], images: int) -> bool:
    """Whether the labels are so many fractions, with so few images each, that they can hardly be classes."""
    if len(labels) <= max(MOST_GRADES, images / 5) or not are_numbers(labels):
        return False
    return 2 * sum("." in name_in(label) for label in labels) > len(labels)

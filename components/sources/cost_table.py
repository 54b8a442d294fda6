"""Reads the setting `costs`: a table of label, predicted and cost, in any format that a label table may have."""

import math
import re
from collections.abc import Iterator

from components.sources.rows import class_name
from components.sources.table import Table
from components.sources.table_formats import open_table
from trainer import storage
from trainer.errors import InputError, did_you_mean
from trainer.settings import Settings
from trainer.tasks.costs import CostTable

COLUMNS = {
    "label": ("label", "true", "true_label", "actual", "class"),
    "predicted": ("predicted", "prediction", "predicted_label"),
    "cost": ("cost", "costs"),
}
EXAMPLE = "such as crack,good,20 for a crack that is taken for good"
MOST_ROWS, MOST_BYTES, LARGEST_COST = 10_000, 8 << 20, 1e9
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")


def read_costs(settings: Settings, classes: list[str]) -> CostTable | None:
    if settings.costs == "none":
        return None
    location = storage.absolute(settings.costs)
    entry = storage.stat(location)
    if entry is None:
        raise InputError(
            f"costs={location} is not a file. Name a table of label,predicted,cost, with rows {EXAMPLE}."
        )
    if entry.size > MOST_BYTES:
        raise _too_long(location)
    table = open_table(location, settings.model_copy(update={"sheet": "auto"}))
    names, costs = _Names(classes), dict[tuple[str, str], float]()
    for line, (label, predicted, cell) in _records(table):
        where = table.where(line)
        pair, cost = (
            (names.find(label, "label", where), names.find(predicted, "predicted", where)),
            _cost(cell, where),
        )
        if costs.setdefault(pair, cost) != cost:
            raise InputError(
                f"{where}, gives '{pair[0]}' taken for '{pair[1]}' a second cost: {cost:g} after {costs[pair]:g}. "
                "Keep one of the rows."
            )
        if len(costs) > MOST_ROWS:
            raise _too_long(location)
    if not costs:
        raise InputError(
            f"costs={location} has no row. Add one for each mistake that does not cost 1, {EXAMPLE}."
        )
    return CostTable(rows=sorted((*pair, cost) for pair, cost in costs.items()))


def _records(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Titles may stand above the header, and joined files may repeat it."""
    places: list[int] = []
    for line, cells in table.rows():
        titles = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
        found = [
            next((titles.index(name) for name in names if name in titles), -1) for names in COLUMNS.values()
        ]
        if -1 not in found:
            places = found
        elif places:
            if len(cells) > max(places) + 1 == len(COLUMNS) and re.fullmatch(r"\d+", cells[len(COLUMNS)]):
                raise _unclear(",".join(cells[2:4]), table.where(line))
            yield line, [cells[place] if place < len(cells) else "" for place in places]
    if not places:
        raise InputError(
            f"costs={table.location} has no header with the columns label, predicted and cost. Add it, with a row for "
            f"each mistake that does not cost 1, {EXAMPLE}."
        )


class _Names:
    """Finds a class by its name, or else by the one name that differs only in case or in a number's zeros."""

    def __init__(self, classes: list[str]) -> None:
        self._classes, self._alike = dict.fromkeys(classes), dict[str, list[str]]()
        for name in classes:
            self._alike.setdefault(_folded(name), []).append(name)

    def find(self, cell: str, column: str, where: str) -> str:
        if (name := class_name(cell)) in self._classes:
            return name
        if len(alike := self._alike.get(_folded(name), [])) == 1:
            return alike[0]
        hint = (
            did_you_mean(name, list(self._classes)) or f" Its classes include '{next(iter(self._classes))}'."
        )
        raise InputError(
            f"{where}, has {cell!r} under {column}, which is no class of this data.{hint} Correct or remove the row."
        )


def _folded(name: str) -> str:
    return str(int(name.partition(".")[0])) if re.fullmatch(r"\d{1,18}(\.0+)?", name) else name.casefold()


def _cost(cell: str, where: str) -> float:
    if _THOUSANDS.fullmatch(cell):
        raise _unclear(cell, where)
    try:
        cost = float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        cost = math.nan
    if not 0 <= cost <= LARGEST_COST:
        raise InputError(
            f"{where}, has the cost {cell!r}. Write a plain number from 0 to {LARGEST_COST:,.0f}, such as 20."
        )
    return cost


def _unclear(cell: str, where: str) -> InputError:
    whole, rest = re.split("[,.]", cell, maxsplit=1)
    return InputError(
        f"{where}, has the cost {cell!r}, whose separator may mark thousands or decimals. Write {whole}{rest} or "
        f"{whole}.{rest}0."
    )


def _too_long(location: str) -> InputError:
    return InputError(
        f"costs={location} is over the limit of {MOST_ROWS:,} rows or {MOST_BYTES >> 20} MiB. List only the "
        "mistakes that do not cost 1."
    )

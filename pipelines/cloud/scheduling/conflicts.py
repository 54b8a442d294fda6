"""Keeps a schedule for a second dataset from replacing the first one's, or from sharing its champion."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pipelines.template import Template
from trainer.errors import InputError
from trainer.settings import Settings


class Scheduled(NamedTuple):
    """A schedule's name, the data that it trains on, and the workspace that holds its champion."""

    name: str
    data: str
    root: str
    model_name: str

    @classmethod
    def of(cls, name: str, template: Template | None, parameters: Mapping[str, Any]) -> "Scheduled":
        """Without its template, as when that version has been deleted, the parameters alone say it."""

        def value(key: str) -> str:
            planned = template.plan_value(key, parameters) if template else None
            return str(planned or parameters.get(key, "")).rstrip("/")

        return cls(name, value("data"), value("root"), value("model_name") or Settings().model_name)


def refuse_other_data(new: Scheduled, existing: Iterable[Scheduled], replace_data: bool) -> None:
    for old in existing:
        if old.data == new.data:
            continue
        shares_champion = (old.root, old.model_name) == (new.root, new.model_name)
        found = f"The schedule {old.name} trains the model {old.model_name} on {old.data or 'other data'}"
        if old.name != new.name and shares_champion:
            raise InputError(
                f"{found} already, and two datasets must not share a champion. For a second model, add "
                f"--set model_name=NAME. To move this one to {new.data}, first run `shardline schedule delete "
                f"{old.name}`."
            )
        if old.name == new.name and not replace_data:
            second = "add --set model_name=NAME" if shares_champion else "give it another --name"
            raise InputError(
                f"{found} and would be replaced. For a second schedule, {second}. To move this one to "
                f"{new.data}, add --replace-data (in Python, replace_data=True)."
            )

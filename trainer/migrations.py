"""Converts the fields of files in older formats to today's. Each function takes a dict and returns one.

A few conversions need arrays or pixels, and so stay beside them in components/datasets: state.py rebuilds the table
of names, catalogue.py computes missing hashes, and listing.py and originals.py fill in what older files lack.
"""

from typing import Any

Fields = dict[str, Any]


def job(fields: Fields, version: int) -> Fields:
    """Migrates a job or a plan. Versions 1 and 2 hold every setting, even one that had no effect."""
    settings = fields["settings"]
    if version < 2:
        settings = {"fit": "crop"} | settings
    elif version < 3 and settings["augment"] in ("text", "none"):
        least = 0.9 if settings["augment"] == "text" else 1
        settings = settings | {"flip": False, "min_crop_area": max(least, settings["min_crop_area"])}
    return fields | {"settings": settings}


def dataset(fields: Fields) -> Fields:
    """Migrates a manifest or a dataset state that has no `task`. Of those, only multi-label ones have `label_sets`."""
    return {"task": "multi_label" if fields.get("label_sets") else "single_label"} | fields


def listing(fields: Fields) -> Fields:
    """Migrates a listing that has no `task`. Of those, only multi-label ones have `labels`."""
    return {"task": "multi_label" if fields.get("labels") else "single_label"} | fields


def image_faults(faults: dict[int, str]) -> dict[int, str]:
    """Forgets the refusals by limits that no longer hold, so that those images are read again."""
    lifted = ("over the limit of 200,000,000 pixels", "too large to decode in 1 GB")
    return {key: fault for key, fault in faults.items() if not fault.startswith(lifted)}


def lineage(fields: Fields) -> Fields:
    """Migrates a multi-label lineage that stored its mean average precision under `accuracy`."""
    states_it = any(text.startswith("Mean average precision is") for text in fields.get("reasons", ()))
    if states_it and "mean_average_precision" not in fields:
        return fields | {"accuracy": None, "mean_average_precision": fields.get("accuracy")}
    return fields


def multi_label_metrics(fields: Fields) -> Fields:
    """Migrates metrics without `distinct`, which hold the mean average precision under `accuracy` too."""
    if "exact_match" in fields and "distinct" not in fields:
        return fields | {"accuracy": fields["exact_match"]}
    return fields


def drift_comparison(fields: Fields) -> Fields:
    """Migrates a comparison that has no `verdict`. It could find drift, but not rule it out."""
    return {"verdict": "drift" if fields.get("drifted") else "cannot_tell"} | fields

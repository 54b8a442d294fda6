"""A loop that learns the mean of a file of numbers, and some scorers and predictors for it."""

import json

import numpy as np
import torch

from trainer import storage
from trainer.own_model import Scored


def numbers(data):
    return np.array(storage.read_bytes(data).split(), float)


def train(session):
    """The seed is how far off it is."""
    mean = numbers(session.job.data).mean() + session.settings.seed
    session.export({"mean": torch.tensor([mean])}, {"config.json": json.dumps({"unit": "kg"}).encode()})


def score(model, data):
    truth = numbers(data)
    errors, of_zero = truth - model.weights["mean"].item(), truth
    return Scored(
        {"Error@1": np.abs(errors), "squared": errors**2},
        higher_is_better=False,
        groups=[f"user {row // 2}" for row in range(len(truth))],
        baseline={"Error@1": np.abs(of_zero), "squared": of_zero**2},
        baseline_name="answering <zero>",
    )


def given(model, data):
    """Returns what the model's own file says, so that a test can have it return anything."""
    said = json.loads(model.files["scored.json"])
    if "raise" in said:
        raise IndexError(said["raise"])
    if "append" in said:
        storage.write_bytes(data, storage.read_bytes(data) + b" 1")
        del said["append"]
    return Scored(**said) if isinstance(said, dict) else said


def predictor(model):
    mean, unit = model.weights["mean"], json.loads(model.files["config.json"])["unit"]

    def predict(instances):
        counts = [instance.pop("count") for instance in instances]
        if not all(isinstance(count, int | float) for count in counts):
            raise ValueError("count must be a number")
        return [{"total": (mean * count)[0], "unit": unit} for count in counts]

    return predict

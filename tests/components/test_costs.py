"""The cost table, the decision that follows it, and that everything which predicts agrees on it."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shardline
from components.records.champion import inspect_champion
from components.run.plan import plan_run
from components.sources.cost_table import read_costs
from components.template_config import TemplateConfig
from tests.support.colours import Runs
from tests.support.metric_simulation import COSTS, scored
from tests.support.scoring import UNFITTED, judged, one_each
from trainer.errors import InputError
from trainer.prediction.predictor import Predictor, predict_paths
from trainer.server.options import Options
from trainer.settings import Settings
from trainer.tasks import costs
from trainer.tasks.decision import Decoding
from trainer.tasks.metric import ACCURACY
from trainer.tasks.single_label import spending
from trainer.tasks.task import TASKS

HEADER, CLASSES, TASK = "label,predicted,cost\n", ["good", "crack", "007"], TASKS["single_label"]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "costs.csv").write_text(text, encoding)
    return read_costs(Settings(costs=str(tmp_path / "costs.csv")), CLASSES)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + "crack,good,20.5\n007,good,0\n", "utf-8"),
        ("Cost;Predicted;Label;Note\r\n20,5;Good ;CRACK;a claim\r\n\r\n0;good;7\r\n", "utf-8-sig"),
        ("label\tpredicted\tcost\ncrack\tgood\t20.5\n" * 2 + "007\tgood\t0", "utf-16"),
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).rows == [("007", "good", 0), ("crack", "good", 20.5)]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (HEADER + "good,crack,2\ncrak,good,20", "line 3, has 'crak' under label.*'crack'"),
        (HEADER + "crack,,20", "line 2, has '' under predicted"),
        *(
            (HEADER + f"crack,good,{cost}", f"line 2, has the cost '{cost}'")
            for cost in ("-1", "nan", "inf", "high", "")
        ),
        *(
            (HEADER + f"crack,good,{cost}", "thousands or decimals")
            for cost in ('"1,000"', "1,000", "1.000", "2,5")
        ),
        (HEADER + "crack,good,20\ncrack,good,2", "line 3, .* a second cost"),
        ("crack,good,20", "no header"),
        (HEADER, "has no row"),
    ],
)
def test_a_faulty_table_is_refused_by_name_and_row(tmp_path, text, says):
    with pytest.raises(InputError, match=f"costs.csv.*{says}"):
        read(tmp_path, text)


@pytest.mark.parametrize("seed", range(5))
def test_the_cheapest_prediction_is_that_of_the_whole_matrix(seed):
    random, matrix = np.random.default_rng(seed), 1 - np.eye(4)
    entries = [(cell // 4, cell % 4, random.random() * 9) for cell in random.permutation(16)[:6].tolist()]
    for label, predicted, cost in entries:
        matrix[label, predicted] = cost
    chances, labels = random.dirichlet(np.ones(4), 50), random.integers(0, 4, 50)
    chosen = costs.cheapest(entries, chances, np.ones(4))
    assert chosen.tolist() == (chances @ matrix).argmin(axis=1).tolist()
    assert costs.costs_of(entries, labels, chosen).tolist() == matrix[labels, chosen].tolist()
    assert 2 not in costs.cheapest(entries, chances, np.array([1, 1, 0, 1]))


def test_costs_count_in_false_alarms_and_a_miss_that_cannot_happen_adds_no_doubt():
    assert costs.usual_mistake([(1, 0, 500), (0, 1, 25)], np.array([90, 10])) == 25
    scores, metric = scored("single_label", "cost", np.zeros((98, 2)), one_each(np.zeros(98, int), 2))
    assert scores.mistake(metric) == 1 / 100


def inspected(random, count):
    """A tenth are faulty. The logits are too timid and lean to the good parts, and the last value is the true one."""
    labels = (random.random(count) < 0.1).astype(int)
    true = 3 * (3 * labels + random.normal(size=count)) - 4.5 + np.log(1 / 9)
    return np.column_stack([np.zeros(count), (true - 2) / 3]), one_each(labels, 2), true


def test_the_fitted_decision_costs_about_what_the_best_one_does():
    random = np.random.default_rng(0)
    (held_out, truth, _), (logits, targets, true) = inspected(random, 1000), inspected(random, 20_000)
    likeliest, metric = scored("single_label", "cost", logits, targets)
    fitted = TASK.scores(
        [logits],
        Decoding(targets.classes, [], TASK.fit(held_out, truth, UNFITTED, ACCURACY._replace(costs=COSTS))),
        targets,
        metric,
    )
    best = costs.costs_of([(1, 0, 20)], targets.stored, (true > -np.log(20)).astype(int)).mean()
    assert judged(fitted, metric).standing.value < 1.1 * best < 0.8 * judged(likeliest, metric).standing.value
    curve = spending.trade_off(fitted, COSTS)
    faulty = targets.stored.sum()
    assert (curve.curve[0], curve.curve[-1]) == ((0, 20 * faulty), (1, 20_000 - faulty))
    assert curve.chosen == (fitted.predicted.mean(), spending.summary(fitted, COSTS).total)

    objective = TASK.objective(targets, Settings(class_weights="none"), torch.device("cpu"), metric)
    tally = objective.tally(torch.tensor(true[:, None] * [0, 1 / 4]).float(), torch.tensor(targets.stored))
    assert objective.figures(tally, 20_000)[0] == pytest.approx(best, rel=0.05)


@pytest.fixture
def parts(tmp_path):
    """Red parts are faulty. Their colours overlap with the green ones', and a miss costs 20."""
    random = np.random.default_rng(0)
    for number in range(400):
        label = "red" if number % 4 == 0 else "green"
        redness = np.clip((0.62 if label == "red" else 0.25) + random.normal() * 0.11, 0, 1)
        pixels = np.array([30 + 190 * redness, 220 - 190 * redness, 30]) + random.integers(
            -25, 25, (24, 30, 3)
        )
        (tmp_path / "parts" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "parts" / label / f"{number}.png")
    (tmp_path / "costs.csv").write_text(HEADER + "red,green,20\n")
    return Runs(tmp_path / "out", tmp_path / "parts")


def test_costs_replace_an_accurate_champion_and_everything_predicts_alike(parts, tmp_path):
    accurate = parts.run()
    record = parts.run(
        model={"trained_on": parts.dataset.index("train")["image_id"]}, costs=str(tmp_path / "costs.csv")
    )
    assert (accurate.outcome, record.outcome, record.metrics.headline.name) == (
        "promoted",
        "promoted",
        "cost",
    )
    with open(record.predictions, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    spent = sum(
        {("red", "green"): 20, ("green", "red"): 1}.get((row["label"], row["predicted"]), 0) for row in rows
    )
    assert record.metrics.cost.total == spent < 20 * accurate.metrics.confusion["red"]["green"]
    assert (record.metrics.cost.constant_answer, record.metrics.cost.constant_total) == ("red", 120)
    page = Path(record.report).read_text()
    assert (
        "Total cost by the share called red" in page
        and page.count('alt="heat map"') == page.count('class="pair"') > 0
    )

    with pytest.raises(InputError, match="this run has no costs"):
        inspect_champion(parts.registry, {}, Settings())
    assert inspect_champion(parts.registry, parts.dataset.class_counts(), Settings(costs="none")) == []

    paths, expected = [row["path"] for row in rows], [row["predicted"] for row in rows]
    predicted = list(predict_paths(record.model, paths, False, top_k=2))
    assert [row.label for row in predicted] == [row.top[0][0] for row in predicted] == expected
    assert min(row.score for row in predicted) < 0.5
    predictor, doubtful = Predictor(record.model), min(predicted, key=lambda row: row.score)
    (answer,) = predictor.answers([predictor.square(Path(doubtful.path).read_bytes())], 2)
    assert Options(2, 0.5, True).prediction(answer, predictor.ids)["displayNames"] == ["red", "green"]
    printed = subprocess.check_output([sys.executable, Path(record.export, "example.py"), *paths], text=True)
    assert [json.loads(line)["label"] for line in printed.splitlines()] == expected


@pytest.mark.parametrize("metric", ["auto", "auroc"])
def test_a_model_must_cost_less_than_the_best_constant_answer(parts, tmp_path, metric):
    (tmp_path / "costs.csv").write_text(HEADER + "red,green,20\ngreen,red,0\n")
    record = parts.run(costs=str(tmp_path / "costs.csv"), metric=metric)
    assert record.outcome == "rejected" and "always answering 'red'" in record.reasons[0]


def test_a_plan_reads_the_table_once_and_a_preview_checks_it(tmp_path, shapes, monkeypatch):
    (file := tmp_path / "costs.csv").write_text(HEADER + "cross,circle,20\n")
    own = {"model": "resnet10t", "pretrained": False, "costs": str(file)}

    def read_and_edit(*arguments):
        table = read_costs(*arguments)
        file.write_text(HEADER + "cross,square,5\n")
        return table

    monkeypatch.setattr("components.run.plan.read_costs", read_and_edit)
    plan, _ = plan_run(str(shapes), str(tmp_path / "out"), Settings(**own), TemplateConfig(), "run", "", "")
    assert costs.CostTable.at(plan.costs).rows == [("cross", "circle", 20)]
    with pytest.raises(InputError, match="'square' under predicted"):
        shardline.plan(shapes, **own)

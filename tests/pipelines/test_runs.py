import json
import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from components.records import lease
from components.run.plan import plan_run
from components.run.prepare import prepare_run
from components.template_config import TemplateConfig
from pipelines.api.runs import list_runs, show_run
from pipelines.api.trained import list_models, promote_model
from pipelines.cli.runs import runs as command
from pipelines.cli.trained import models
from pipelines.local import runner
from tests.support import CHECKOUT
from tests.support.colours import TRAINING, Runs, draw
from tests.support.sharding import sharded_job
from trainer import storage
from trainer.data import records
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace import model_folder, run_lock
from trainer.workspace.failure import record_crash, record_failure


def printed(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize("in_bucket", [False, True])
def test_every_kind_of_run_stands_beside_the_others(tmp_path, request, in_bucket):
    out = request.getfixturevalue("bucket") if in_bucket else str(tmp_path / "out")
    runs = Runs(out, draw(tmp_path / "images"))
    runs.run()
    runs.run(["red", "blue"], epochs=2)
    runs.run(trial=True, flip=False)
    record_failure(runs.training("a").folder, InputError("The loss is not a number."))
    runs.training("b")
    storage.write_bytes(runs.planned().file("record.json"), b"{")
    record_failure(runs.workspace.run("run-17"), InputError("Unknown setting."))

    listed = list_runs(out)
    outcomes = {run.run_id: run.outcome for run in listed.runs}
    expected = ["promoted", "rejected", "trial", "failed", "unfinished", "unreadable", "failed"]
    assert outcomes == dict(zip([f"run-{n}" for n in (1, 2, 3, 4, 5, 6, 17)], expected, strict=True))
    assert [(run.settings, run.validation_accuracy, run.test_accuracy) for run in listed.runs[:3]] == [
        ({"epochs": 10, "flip": "auto"}, 1 - 0.5 / 3, 1),
        ({"epochs": 2, "flip": "auto"}, 1 - 0.5 / 3, 0.5),
        ({"epochs": 10, "flip": False}, 1, None),
    ]
    assert listed.runs[0].seconds > 0
    assert json.loads(printed("list", "--out", out, "--json")) == listed.model_dump()
    header, _, second, *_ = map(str.split, printed("list", "--out", out).splitlines())
    assert header[-2:] == ["epochs", "flip"]
    assert (second[3:6], second[-2:]) == (["rejected", "83.33%", "50.00%"], ["2", "auto"])
    low, high = listed.runs[2].validation_interval
    assert low < 1 == high and f"100.00% ({low:.1%} to 100.0%)" in printed("show", "run-3", "--out", out)

    assert "The loss is not a number." in printed("show", "n-4", "--out", out)
    assert printed("show", "run-1", "run-2", "--out", out).splitlines()[-1].split() == ["epochs", "10", "2"]
    trial = show_run("run-3", out=out)
    assert (trial.metrics, trial.validation["accuracy"], trial.settings["trial"]) == (None, 1, True)
    assert [run.run_id for run in list_runs(out, last=1).runs] == [show_run("last", out=out).run_id]
    for name in ("run-9", "", "../runs/run-1"):
        with pytest.raises(InputError, match="has no run"):
            show_run(name, out=out)


def test_a_crash_is_a_failure_only_once_the_run_has_ended(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    folder = runs.training("key").folder
    with run_lock.holding(folder):
        record_crash(folder, "Traceback\nOSError: gone\n")
        assert show_run("last", out=runs.root).outcome == "unfinished"
    shown = show_run("last", out=runs.root)
    assert (shown.outcome, shown.reasons) == ("failed", ["OSError: gone"])


def test_a_killed_run_is_stopped(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    with run_lock.holding(runs.training("key").folder):
        assert show_run("last", out=runs.root).outcome == "unfinished"
    shown = show_run("last", out=runs.root)
    assert shown.outcome == "stopped" and shown.finished and "same command continues" in shown.reasons[0]


def test_a_run_in_a_bucket_is_stopped_once_its_lease_runs_out(tmp_path, bucket, monkeypatch):
    runs = Runs(bucket, draw(tmp_path / "images"))

    def follow(module, scratch, log):
        log.touch()
        assert show_run("last", out=bucket).outcome == "unfinished"
        with monkeypatch.context() as later:  # as if it had been killed, and so renewed nothing
            expired = time.time() + lease.LEASE_SECONDS + 1
            later.setattr(time, "time", lambda: expired)
            assert show_run("last", out=bucket).outcome == "stopped"
        return 0

    monkeypatch.setattr(runner, "follow", follow)
    runner.run_module("module", {}, runs.training("key").folder)
    assert show_run("last", out=bucket).outcome == "stopped"


def test_a_run_elsewhere_is_stopped_after_two_weeks_of_silence(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    folder = Path(runs.training("key").folder)
    for days, outcome in ((13, "unfinished"), (15, "stopped")):
        for file in folder.rglob("*"):
            os.utime(file, (time.time() - days * 86_400,) * 2)
        assert show_run("last", out=runs.root).outcome == outcome


def test_a_training_without_a_pipeline_is_not_taken_for_stopped():
    job = sharded_job("out/model")
    with run_lock.holding(job.run):
        job.save(storage.join(job.run, "job.json"))
        model_folder.write_model_folder(job.model, {}, TRAINING)
    assert show_run("last", out="out").outcome == "trained"


def test_promote_takes_the_names_that_show_takes(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    runs.run()
    rejected = runs.run(["red", "blue"])
    for name in ("last", "n-2"):
        assert promote_model(run=name, out=runs.root).version == 2
    assert runs.registry.champion().model == rejected.model
    runs.training("key")
    for name, words in (("last", "Run run-3 has no judged model"), ("9", "has no run '9'")):
        with pytest.raises(InputError, match=words):
            promote_model(run=name, out=runs.root)


def test_versions_are_compared_only_on_the_same_images(tmp_path):
    runs = Runs(tmp_path / "out", draw(tmp_path / "images"))
    first = runs.run(["red", "blue"])
    draw(tmp_path / "images", ["green"], seed=1)
    runs.prepare()
    second = runs.run(["red"], max_class_drop=1)
    old, new = list_models(runs.root).versions
    assert old.comparison is None and old.accuracy == first.metrics.accuracy
    assert (new.comparison.version, new.comparison.value) == (1, second.metrics.accuracy)
    assert new.comparison.version_value not in (old.accuracy, new.accuracy)
    text = CliRunner().invoke(models, ["list", "--out", runs.root], catch_exceptions=False).stdout
    assert f"{new.accuracy:.2%} against {new.comparison.version_value:.2%} for version 1" in text
    assert f"{old.accuracy:.2%}" not in text
    shutil.rmtree(storage.parent(second.report))
    assert list_models(runs.root).versions[1].comparison is None


def test_custom_loops_are_told_apart_without_a_record():
    Path("listed_loop.py").write_text("def train(session): ...")
    storage.write_bytes(storage.absolute("data/train.tfrecord"), records.frame(b""))

    def start(run_id, **typed):
        settings = Settings(entry_point="listed_loop:train", code="listed_loop.py", **typed)
        return plan_run("data", storage.absolute("out"), settings, TemplateConfig(), run_id, "", "")[0]

    prepare_run(start("stopped"))
    prepare_run(resumed := start("resumed"))
    model_folder.write_model_folder(resumed.job().model, {}, TRAINING)
    start("again")
    start("just-planned", epochs=2)
    assert [run.outcome for run in list_runs("out").runs] == [
        "unfinished",
        "trained",
        "unchanged",
        "unfinished",
    ]
    with pytest.raises(InputError, match="3 runs end in 'ed'"):
        show_run("ed", out="out")


def test_the_first_releases_run_is_listed_where_it_was_moved():
    shutil.copytree(CHECKOUT / "tests/fixtures/v1/out", "moved")
    run = show_run("c909", out="moved")
    stored = json.loads(Path(run.folder, "record.json").read_text())
    assert (run.outcome, run.version, run.test_accuracy) == ("promoted", 1, stored["metrics"]["accuracy"])
    assert run.validation_accuracy == max(e["validation_accuracy"] for e in stored["training"]["epochs"])
    assert model_folder.is_complete(run.model)

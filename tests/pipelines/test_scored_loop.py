"""A custom loop with a scorer and a predictor: the gate, the registry, predict and serve."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from kfp import dsl

import shardline
from components import hardware
from components.jobs.own_data import OwnData
from components.platforms.platform import platform_of, registry_of_run
from components.records.champion import inspect_champion
from components.records.deployed import custom_loop_warnings
from components.records.run_plan import RunPlan
from components.run import entries, evaluate_own
from components.sources.instances import read_instances
from components.template_config import KubeflowCluster, TemplateConfig
from pipelines.compiler import compile_template
from tests.support import CHECKOUT, command
from tests.support import shardline as cli
from tests.support.image_sets import put
from tests.support.loop_runs import LOOP, LoopRuns, write_numbers
from tests.support.serving import Server
from tests.support.training import run as train
from trainer import storage
from trainer.errors import InputError
from trainer.settings import Settings, parse_settings
from trainer.trainers.trainer import trainer_for

IMAGES = {"cpu_image": "registry.example/cpu:1", "gpu_image": "registry.example/gpu:1"}
HITS = [1, 1, 1, 0] * 25


@pytest.fixture
def runs(tmp_path):
    return LoopRuns(tmp_path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    runs = LoopRuns(tmp_path_factory.mktemp("served"))
    return runs.run().model, runs.root


def test_the_template_promotes_a_model(tmp_path):
    write_numbers("numbers.txt")
    result = cli("run", "numbers.txt", "--out", "out", **LOOP)
    assert (result["outcome"], result["version"]) == ("promoted", 1)
    assert result["metrics"]["baseline_means"]["Error@1"] == pytest.approx(20, abs=0.1)


def test_a_models_life(runs):
    first, worse, better = (runs.run(seed=seed) for seed in (2, 3, 0))
    assert [(run.outcome, run.version) for run in (first, worse, better)] == [
        ("promoted", 1),
        ("rejected", 1),
        ("promoted", 2),
    ]
    assert worse.reasons[0].startswith("Worse than the champion") and "image" not in str(better.reasons)
    assert runs.logged.metadata["champion_Error@1"] == first.metrics.means["Error@1"]
    page = Path(better.report).read_text()
    assert "Promoted as version 2" in page and "answering &lt;zero&gt;" in page and "100 groups" in page
    assert runs.run(seed=0).outcome == "unchanged"

    shardline.promote_model(1, out=runs.root)
    assert "rolled back" in runs.run(seed=0, confidence=0.9).reasons[0]
    assert shardline.promote_model(run=worse.run_id, out=runs.root).version == 3
    assert "Promoted by hand as version 3" in Path(worse.report).read_text()
    assert runs.trainings == 3
    listed = shardline.list_runs(runs.root).runs
    assert [run.outcome for run in listed] == ["promoted", "rejected", "promoted", "unchanged", "rejected"]
    assert listed[0].test_value == shardline.list_models(runs.root).versions[0].metric.value

    dropped = runs.run(seed=5).model
    runs.run(seed=6)
    assert [item.location for item in shardline.clean(runs.root).removed] == [dropped]


def test_gate_settings_judge_the_last_model_again_on_one_small_machine(tmp_path):
    runs = LoopRuns(tmp_path, hardware="a100x8", replicas=4)
    runs.run({"values": HITS}, seed=0, min_accuracy=0.9)
    forced = runs.run({"values": {"a": HITS, "Hits at 1": HITS}}, seed=0, min_accuracy=0.9, force=True)
    assert forced.outcome == "rejected" and "below min_accuracy=0.9" in forced.reasons[0]
    assert "A100" in str(runs.job_inputs.worker_pool_specs)
    again = runs.run({}, seed=0, min_accuracy=0.7, metric="hits at 1")
    assert (again.outcome, again.model, runs.trainings) == ("promoted", forced.model, 2)
    assert again.metrics.headline.name == "Hits at 1" and "no baseline" in again.reasons[0]
    assert len(pools := runs.job_inputs.worker_pool_specs) == 1 and "A100" not in str(pools)


def test_a_level_model_passes_only_on_new_data(runs):
    runs.run({"values": HITS})
    assert "no new data" in runs.run({"values": HITS[::-1]}).reasons[0]
    write_numbers(runs.data, seed=1)
    assert runs.run({"values": HITS[::-1]}).outcome == "promoted"


@pytest.mark.parametrize(
    "groups, outcome", [(None, "promoted"), ([0] * 20 + [1] * 40 + [2] * 40, "rejected")]
)
@pytest.mark.parametrize("rival", ["champion", "baseline"])
def test_a_gain_in_one_group_is_no_evidence(runs, groups, outcome, rival):
    theirs, ours = [0] * 20 + HITS[20:], [1] * 20 + HITS[20:]
    if rival == "champion":
        runs.run({"values": theirs, "groups": groups})
    baseline = theirs if rival == "baseline" else None
    assert runs.run({"values": ours, "groups": groups, "baseline": baseline}).outcome == outcome


@pytest.mark.parametrize("higher_is_better", [True, False])
@pytest.mark.parametrize("mean", [-500, 500])
def test_values_may_be_of_any_size(runs, mean, higher_is_better):
    values = mean + np.random.default_rng(0).normal(0, 10, 100)
    scored = {"higher_is_better": higher_is_better, "groups": [row // 2 for row in range(100)]}
    low, high = runs.run(scored | {"values": values.tolist()}).metrics.headline.interval
    assert mean - 5 < low < values.mean() < high < mean + 5
    assert (runs.run(scored | {"values": (values + 2).tolist()}).outcome == "promoted") == higher_is_better


@pytest.mark.parametrize(
    "scored, settings, said",
    [
        ({"raise": "row 9"}, {}, "scored_loop:given raised IndexError: row 9 (scored_loop.py, line"),
        (
            {"values": [1, float("nan")]},
            {},
            "NaN or infinity in values for 1 of 2 examples, first at index 1",
        ),
        ({"values": []}, {}, "no example"),
        ({"values": {"a": [1, 0], "b": [1]}}, {}, "different lengths (2 in values 'a', 1 in values 'b')"),
        ({"values": [1, 0], "groups": [1]}, {}, "different lengths"),
        ({"values": {"a": [1]}, "baseline": [1]}, {}, "no baseline for 'a'"),
        ({"values": 0.7}, {}, "not one number for each example"),
        ([1, 0], {}, "returned a list"),
        ({"values": HITS, "append": True}, {}, "numbers.txt has changed since this run began"),
        ({"values": {"recall": HITS}}, {"metric": "recal"}, "Did you mean 'recall'"),
        ({"values": HITS, "higher_is_better": False}, {"min_accuracy": 0.5}, "min_accuracy is a floor"),
    ],
)
def test_a_faulty_scorer_gives_one_message_and_the_champion_stays(runs, scored, settings, said):
    runs.run({"values": HITS})
    with pytest.raises(SystemExit):
        runs.run(scored, **settings)
    assert said in runs.failure
    assert [version.version for version in shardline.list_models(runs.root).versions] == [1]


def test_data_that_changes_during_training_is_noticed(runs):
    with pytest.raises(SystemExit):
        runs.run({"raise": "never called"}, meanwhile=lambda: write_numbers(runs.data, seed=1))
    assert "has changed since this run began" in runs.failure


@pytest.mark.parametrize(
    "scored, said",
    [
        ({"values": HITS * 2}, "gave 100 examples, and 200 for the new model"),
        ({"values": {"other": HITS}}, "gave 'score', and 'other'"),
        ({"values": HITS, "groups": HITS}, "other groups"),
    ],
)
def test_a_champion_that_cannot_be_scored_stays_until_a_person_replaces_it(runs, scored, said):
    runs.run({"values": HITS})
    record = runs.run(scored)
    assert (record.outcome, record.version) == ("rejected", 1)
    assert said in record.reasons[0] and "promote --run" in record.reasons[0]
    assert shardline.promote_model(run=record.run_id, out=runs.root).version == 2


def test_a_model_whose_predictor_does_not_start_is_rejected(runs):
    record = runs.run(predictor="scored_loop:numbers")
    assert record.outcome == "rejected" and "scored_loop:numbers does not start" in record.reasons[0]


def test_a_model_without_a_predictor_does_not_replace_one_that_serves(runs):
    runs.run(seed=2)
    assert "has no predictor" in runs.run(predictor="none").reasons[0]


def test_a_mistyped_scorer_is_refused_before_training(runs):
    with pytest.raises(SystemExit):
        runs.run(scorer="scored_loop:scor")
    assert "Cannot load scored_loop:scor" in runs.failure and not runs.trainings


@pytest.mark.parametrize(
    "given, name, value",
    [
        *(({"entry_point": "a:b"}, *pair) for pair in (("min_accuracy", 0.5), ("metric", "recall"))),
        *(({"entry_point": "a:b"}, *pair) for pair in (("confidence", 0.9), ("refresh_margin", 0))),
        *(({"entry_point": "a:b"}, *pair) for pair in (("predictor", "a:c"), ("costs", "costs.csv"))),
        *((LOOP, *pair) for pair in (("endpoint", "shop"), ("slices", "city"))),
        *((LOOP, *pair) for pair in (("warm_start", True), ("trial", True))),
        ({}, "scorer", "a:b"),
        ({"model": "a:b"}, "predictor", "a:b"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(given, name, value):
    settings = parse_settings(given | {name: value})
    with pytest.raises(InputError, match=f"Leave out {name}") as refused:
        trainer_for(settings).check(settings)
    mended = parse_settings(given | {name: value} | refused.value.remedies[0]["settings"])
    trainer_for(mended).check(mended)


def test_an_image_run_is_not_compared_with_a_loops_champion(runs):
    runs.run({"values": HITS})
    with pytest.raises(InputError, match=r"is a custom loop's model.*another model_name"):
        inspect_champion(registry_of_run(RunPlan.of_run(runs.folder)), {}, Settings())


def test_the_data_is_every_file_but_the_runs_own(tmp_path):
    put(tmp_path, "a.tfrecord", b"")
    put(tmp_path, "runs.csv", b"1")
    before = OwnData.scan(str(tmp_path), f"{tmp_path}/runs")
    put(tmp_path, "runs/model/log.txt", b"x")
    put(tmp_path, ".DS_Store", b"x")
    assert OwnData.scan(str(tmp_path), f"{tmp_path}/runs") == before
    put(tmp_path, "runs.csv", b"12")
    after = OwnData.scan(str(tmp_path), f"{tmp_path}/runs")
    assert after.fingerprint != before.fingerprint and after.records_fingerprint == before.records_fingerprint
    with pytest.raises(InputError, match="no data at"):
        OwnData.scan(f"{tmp_path}/ratings.csv")


def test_on_vertex(bucket, model_registry):
    storage.upload(LOOP["code"], code := f"{bucket}/scored_loop.py")
    runs = LoopRuns(bucket, "my-project", TemplateConfig(**IMAGES), code=code)
    assert [runs.run(seed=seed).version for seed in (2, 3, 0)] == [1, 1, 2]
    assert runs.run(seed=0).outcome == "unchanged"
    ending = entries.result(runs.folder, model := dsl.Model())
    assert (ending.version, ending.Output) == (2, False) and model.metadata["resourceName"].endswith("@2")
    registry = registry_of_run(RunPlan.of_run(runs.folder))
    registry.set_default(1)
    assert registry.champion().lineage.metric.name == "Error@1"

    Path("shardline.toml").write_text(
        f'project = "my-project"\nregion = "europe-west4"\nbucket = "{runs.root}"'
    )
    for call in (
        lambda: shardline.deploy(endpoint="shop"),
        lambda: shardline.promote_model(2, deploy=True, endpoint="shop"),
        lambda: shardline.batch(1, bucket),
    ):
        with pytest.raises(InputError, match="is for image models"):
            call()
    assert registry.champion().version == 1


def test_on_kubeflow(tmp_path, kubernetes):
    cluster = KubeflowCluster(volume="data", mount=str(tmp_path))
    code = shutil.copy(LOOP["code"], tmp_path)
    runs = LoopRuns(tmp_path, deployment=TemplateConfig(**IMAGES, kubeflow=cluster), code=code)
    assert [runs.run(seed=seed).outcome for seed in (2, 3, 3)] == ["promoted", "rejected", "unchanged"]
    assert entries.result(runs.folder, dsl.Model(uri=f"{tmp_path}/model")).version == 1


@pytest.mark.parametrize("cluster", [None, KubeflowCluster(volume="data", memory="200Gi")])
def test_the_evaluate_step_is_sized_by_the_model(cluster):
    deployment = TemplateConfig(**IMAGES, kubeflow=cluster)
    spec = next(yaml.safe_load_all(compile_template(deployment, custom_loop=True)))
    resources = spec["deploymentSpec"]["executors"]["exec-evaluate"]["container"]["resources"]
    assert "weigh-memory" in resources["resourceMemoryLimit"]
    assert platform_of(deployment).step_resources(0, 0, 150 * 10**9)[1] == ("140Gi" if cluster else "150G")
    assert hardware.step_resources(0, 0, held_bytes=10**13) == ("32", "624G")


def test_a_larger_champion_counts_in_that_size(runs, monkeypatch):
    monkeypatch.setattr(evaluate_own, "COPIES_OF_WEIGHTS", 10**6)
    runs.run({"values": HITS, "baseline_name": "x" * 50_000})
    runs.run({"values": HITS})
    assert runs.weighed.memory == "64G"


def test_serve_answers_each_instance_by_itself(served):
    with Server(command("serve", "default", "--out", served[1], "--port", 0)) as server:
        reply = server.ready().predict([{"count": 1}, {"count": "x"}, {}, {"count": 1e308}, {"count": 2}])
        one, text, blank, huge, two = reply.json()["predictions"]
        assert (one["unit"], two["total"]) == ("kg", 2 * one["total"])
        assert text == {"error": "count must be a number"}
        assert "KeyError" in blank["error"] and "not JSON" in huge["error"]
        assert server.predict([{"count": "x"}]).status_code == server.post(data="{").status_code == 400


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", b'{"count": 1}\n{"count\n\n{"count": 2}\n'),
        ("a.json", b'{"instances": [{"count": 1}, {"count": null}, {"count": 2}]}'),
        ("a.csv", b"count\r\n1\r\none or two\r\n2\r\n"),
        ("a.csv", "sep=;\nid;count\n007;1\n1;2;3\n;2\n".encode("utf-16")),
    ],
)
def test_predict_reads_instances(served, tmp_path, name, content):
    put(tmp_path, name, content)
    rows = shardline.predict(served[0], name).predictions
    assert [row.prediction and round(row.prediction["total"]) for row in rows] == [20, None, 40]
    assert [bool(row.error) for row in rows] == [False, True, False]


def test_a_cell_is_a_number_only_if_nothing_is_lost(tmp_path):
    put(tmp_path, "a.csv", b"a,b,c,d,e\n42,007,1e5,-0.5\n")
    (row,) = read_instances(f"{tmp_path}/a.csv")
    assert json.dumps(list(row.value.values())) == '[42, "007", "1e5", -0.5, null]'


def test_a_copied_models_predictor_must_be_trusted(served, tmp_path):
    put(tmp_path, "a.jsonl", b'{"count": 1}')
    shutil.copytree(served[0], "copy")
    with pytest.raises(InputError, match=r"scored_loop:predictor.*--trust-code"):
        shardline.predict("copy", "a.jsonl")
    assert shardline.predict("copy", "a.jsonl", trust_code=True).predictions[0].error is None


def test_commands_for_images_say_so(served, runs, tmp_path):
    bare = runs.run(predictor="none").model
    for model in (served[0], bare):
        for call in (shardline.evaluate, shardline.export, shardline.drift):
            with pytest.raises(InputError, match=f"{call.__name__} is for image models"):
                call(model, "somewhere")
        with pytest.raises(InputError, match="select is for image models"):
            shardline.select(model, "somewhere", count=1, out=tmp_path / "new")
        with pytest.raises(InputError, match="load is for image models"):
            shardline.load(model)
    with pytest.raises(InputError, match="without a predictor"):
        shardline.predict(bare, runs.data)


def test_a_stored_loops_workspace_still_opens(tmp_path):
    """`LoopRuns(...).run(seed=2)` wrote it."""
    out = shutil.copytree(CHECKOUT / "tests/fixtures/v3/loop", tmp_path / "out")
    assert shardline.show_run("last", out=out).metrics["means"]["Error@1"] == pytest.approx(2, abs=0.01)
    put(tmp_path, "a.jsonl", b'{"count": 1}')
    assert round(shardline.predict("default", "a.jsonl", out=out).predictions[0].prediction["total"]) == 22


def test_a_start_on_changed_data_is_refused(runs):
    runs.run()
    job = RunPlan.of_run(runs.folder).job().model_copy(update={"key": "begun"})
    write_numbers(runs.data, seed=1)
    with pytest.raises(InputError, match=r"numbers\.txt has changed since this run began"):
        train(job)


def test_a_clear_gain_in_small_values_is_clear(runs):
    values = np.random.default_rng(0).random(300) / 250
    assert runs.run({"values": values.tolist()}).outcome == "promoted"
    assert runs.run({"values": (3 * values).tolist()}).outcome == "promoted"


def test_a_loop_without_a_scorer_shares_its_settings_with_a_classifier():
    settings = Settings(entry_point="a:b", endpoint="shop", test_fraction=0.2, warm_start=True)
    trainer_for(settings).check(settings)
    assert "nothing is deployed" in custom_loop_warnings(settings)[0]

"""A large dataset's sample. The limits are lowered, so that a few hundred images are a large dataset."""

import csv
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kfp import dsl
from PIL import Image

import shardline
from components.datasets.browsing import Images, SourcesHeader
from components.evaluation import run_report
from components.evaluation.topped_up import counted
from components.jobs.search_budget import candidates_for
from components.records.champion import has_new_data
from components.run.evaluate import evaluate_run
from components.run.register import register_run
from tests.support.backbones import tiny_backbone
from tests.support.colours import Runs, draw
from tests.support.image_sets import fill, prepared, put, saved, scene
from tests.support.training import job_for, run
from trainer import storage
from trainer.data import sampling
from trainer.data.dataset import INDEX_ROW, SPLITS, Dataset, Manifest, Shard, Split
from trainer.data.groups import Sample, counted_rows, with_copy_in_train
from trainer.errors import CorruptDataError
from trainer.settings import Settings
from trainer.storage import array_blocks, arrays, columns
from trainer.tasks.decision import Decoding
from trainer.tasks.statistics import accuracy_interval

RANDOM = {"train": 40, "validation": 12, "test": 30}


@pytest.fixture(autouse=True, scope="module")
def _lowered_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "LARGEST_UNSAMPLED", 150)
        patch.setattr(sampling, "RANDOM_IMAGES", RANDOM)
        patch.setattr(sampling, "BLOCK_ROWS", 17)
        patch.setattr(array_blocks, "BLOCK_BYTES", 72)
        yield


def with_a_rare_class(folder):
    draw(folder, ["cyan"], per_class=14)
    return draw(folder, per_class=70)


def predictions(record, split):
    with open(record.predictions, encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["split"] == split]


def indexed(folder, sets):
    """A dataset of indexes alone, with these sets of labels in each split."""
    names = ["|".join(sorted(labels)) or "(no label)" for labels in sets]
    label_sets, index = sorted(set(names)), np.zeros(len(sets), INDEX_ROW)
    index["image_id"], index["label"] = np.arange(len(sets)), list(map(label_sets.index, names))
    for split in SPLITS:
        Path(folder, f"{split}.index").write_bytes(index.tobytes())
    checksum = hashlib.sha256(index.tobytes()).hexdigest()
    split = Split(shards=[Shard(name="", records=len(sets), size=0)], index_sha256=checksum)
    described = {"fingerprint": "", "shorter_side": 1, "background": "", "task": "multi_label"}
    splits = dict.fromkeys(SPLITS, split)
    return Dataset(
        folder, Manifest(classes=list("abcdefghij"), label_sets=label_sets, splits=splits, **described)
    )


@given(st.integers(0, 1 << 30), st.integers(51, 200))
def test_the_sample_is_the_first_images_and_the_first_of_each_class(seed, count):
    marks = np.random.default_rng(seed).random((count, 10)) < 0.6 ** np.arange(1, 11)
    with tempfile.TemporaryDirectory() as folder:
        whole = indexed(folder, [np.array(list("abcdefghij"))[row] for row in marks])
        sample = sampling.sample_of(whole)
        for split, random in RANDOM.items():
            of_classes = [np.flatnonzero(column)[:5] for column in marks.T if split != "validation"]
            expected = np.unique(np.concatenate([np.arange(random), *of_classes]))
            assert sample.index(split)["image_id"].tolist() == expected.tolist()
        assert sampling.class_counts(sample) == whole.class_counts()


@given(st.lists(st.text("aé/\udcff", max_size=90), max_size=30), st.data())
def test_rows_read_in_blocks_equal_those_read_whole(texts, data):
    rows = np.flatnonzero(data.draw(st.lists(st.booleans(), min_size=len(texts), max_size=len(texts))))
    with tempfile.NamedTemporaryFile() as file:
        numbers = np.arange(len(texts)) ** 2
        Path(file.name).write_bytes(
            arrays.pack(SourcesHeader(), texts=columns.text_column(texts), numbers=numbers)
        )
        with array_blocks.ArrayFile(SourcesHeader, file.name) as stored:
            assert stored.texts("texts", rows) == [texts[row] for row in rows]
            assert stored.take("numbers", rows).tolist() == numbers[rows].tolist()


def test_a_dataset_up_to_the_limit_is_used_whole(tmp_path):
    dataset = prepared(fill(tmp_path / "images", {"a": 75, "b": 75})).dataset
    assert sampling.sample_of(dataset) is dataset
    assert len(counted_rows(dataset, "validation")) == dataset.count("validation") > RANDOM["validation"]


@pytest.mark.parametrize("name", ["train.index", "sources.npz", "groups.npz"])
def test_damage_is_reported(tmp_path, name):
    dataset = prepared(fill(tmp_path / "images", {"a": 80, "b": 80})).dataset
    data = bytearray(Path(dataset.location, name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 40] = b"\xff" * 40
    Path(dataset.location, name).write_bytes(data)
    with pytest.raises(CorruptDataError, match=name):
        with_copy_in_train(Images(sampling.sample_of(dataset)).dataset)


def test_a_copy_in_train_is_a_leak_even_if_it_is_outside_the_sample(tmp_path):
    for number in range(120):
        put(tmp_path, f"images/train/{number % 2}/{number}.jpg", saved(scene(number)))
        if number < 50:
            put(
                tmp_path,
                f"images/test/{number % 2}/{number}.jpg",
                saved(scene(number + 1000 * (number % 3)), 70),
            )
    whole = prepared(tmp_path / "images").dataset
    sample = sampling.sample_of(whole)
    leaked = with_copy_in_train(sample)
    assert leaked.sum() > 3 and leaked.tolist() == with_copy_in_train(whole)[sample.places].tolist()


def test_two_weeks_of_runs_judge_both_models_on_the_same_stated_sample(tmp_path, monkeypatch):
    runs = Runs(tmp_path / "out", with_a_rare_class(tmp_path / "images"))
    first, tested = runs.run(), runs.dataset.count("test")
    sizes, rows = first.sample.test, predictions(first, "test")
    assert (first.outcome, sizes.images, sizes.random, len(rows)) == (
        "promoted",
        tested,
        30,
        30 + sizes.added,
    )
    assert all(f"/{row['label']}/" in row["path"] and row["predicted"] == row["label"] for row in rows)
    assert (first.metrics.count, first.metrics.accuracy_interval) == (30, accuracy_interval(1, 30))
    assert first.metrics.per_class["cyan"].count == min(
        6, runs.dataset.labels("test").counts(5)[runs.dataset.classes.index("cyan")]
    )
    said = f"30 of {tested} test images (plus {sizes.added} of rare classes)"
    assert said in str(first.reasons) and said in Path(first.report).read_text()
    assert "of 294 images was audited" in Path(first.review).read_text()
    assert json.loads(json.dumps(first.result()))["sample"]["validation"]["random"] == 12
    assert runs.registry.champion().lineage.class_counts == runs.dataset.class_counts()
    assert not has_new_data(runs.registry.champion(), runs.dataset)
    again = shardline.evaluate(first.model, first.dataset, trust_code=True)
    assert (again.count, again.sample.test.images, said in str(again.warnings)) == (30, tested, True)

    Path(runs.data, "red/black.png").write_bytes(saved(Image.new("RGB", (30, 24))))
    draw(runs.data, per_class=3, seed=1)
    runs.prepare()
    shown, with_pictures = [], run_report._with_pictures
    monkeypatch.setattr(
        run_report, "_with_pictures", lambda *given: shown.append(with_pictures(*given)) or shown[0]
    )
    second = runs.run(blind=["cyan"], model={"trained_on": runs.dataset.index("train")["image_id"]})
    assert second.outcome == "rejected" and "has lost 'cyan' outright" in str(second.reasons)
    later = predictions(second, "test")
    assert second.metrics.accuracy == np.mean([row["label"] != "cyan" for row in later[:30]])
    assert len({row["image_id"] for row in rows} - {row["image_id"] for row in later}) <= 5
    assert has_new_data(runs.registry.champion(), runs.dataset)
    assert shown[0].found.added == 13 and shown[0].strangest[0][1].endswith("red/black.png")


def test_overall_figures_of_several_labels_come_from_the_random_images(tmp_path):
    marks = np.random.default_rng(0).random((200, 10)) < 0.6 ** np.arange(1, 11)
    sample = sampling.sample_of(indexed(str(tmp_path), [np.array(list("abcdefghij"))[row] for row in marks]))
    logits = marks[sample.rows["test"]] + np.random.default_rng(1).normal(size=(sample.count("test"), 10))
    scores = sample.task.scores(
        [logits],
        Decoding(sample.classes, [], sample.task.default_decision(10)),
        sample.targets("test"),
        sample.task.metric,
    )
    both, random = (
        counted(scores, sample, Sample.of(sample, "test", with_copy_in_train(sample)), sample.task.metric),
        scores.take(np.arange(30)),
    )
    assert (both.metrics().headline.value, both.standing.interval) == (
        random.standing.value,
        random.standing.interval,
    )
    assert both.standing.tested == scores.standing.tested > random.standing.tested
    comparison = both.compare(scores, np.zeros(len(logits), bool), frozenset(), Settings())
    assert (comparison.count, {change.name for change in comparison.per_class}) == (
        30,
        scores.standing.tested,
    )
    assert both.report(both.metrics(), comparison).values["shown"]


def test_a_packed_source_is_not_read_again(tmp_path):
    archive = shutil.make_archive("images", "zip", draw(tmp_path / "images", per_class=50))
    runs = Runs(tmp_path / "out", archive)
    Path(archive).unlink()
    record = runs.run()
    assert (record.outcome, record.sample.stored_copies, record.incomplete) == ("promoted", True, False)
    assert "Their stored copies were scored" in Path(record.report).read_text()


def test_training_and_the_audit_embed_only_the_sample_and_only_once(tmp_path):
    whole, backbone = prepared(with_a_rare_class("images")).dataset, tiny_backbone(tmp_path / "backbone")
    sample, out = sampling.sample_of(whole), "out/image-classifier"
    settings = {"embedding_model": backbone, "image_size": 32}
    model = run(job_for(whole, out, model="auto", code="none", **settings))
    summary = model.completion.training
    assert (summary.embedded, summary.epochs[0].validation_count) == (sample.count("train") + 12, 12)
    assert summary.validation_accuracy == 1 and len(model.trained_on()) == whole.count("train")
    assert (
        f"sample of {sample.count('train')} of {whole.count('train')} training" in summary.candidates[0].note
    )

    audit = shardline.audit("images", "out", **settings)
    assert audit.sample.train.images == whole.count("train") and "Only a fixed sample" in audit.summary
    stored = [np.load(file)["image_ids"] for file in Path(out, "datasets/embeddings").glob("*/*.npz")]
    assert sorted(np.concatenate(stored)) == sorted(Images(sample).index["image_id"])

    named = run(job_for(whole, out, epochs=1, **settings)).completion.training
    assert (
        6 < named.epochs[0].validation_count <= 12 and "sample of 12 of" in named.sample
    )  # less near copies


def test_from_a_bucket_no_shard_is_downloaded(tmp_path, bucket, monkeypatch):
    runs = Runs(f"{bucket}/out", draw(tmp_path / "images", per_class=40))
    monkeypatch.setattr(storage, "download", lambda shard, *_: pytest.fail(f"{shard} was downloaded"))
    settings = {"embedding_model": tiny_backbone(tmp_path / "backbone"), "disk_cache_gb": 0.00005}
    job = job_for(runs.dataset, runs.workspace.location, model="auto", code="none", **settings)
    assert run(job).completion.training.validation_accuracy == 1
    plan = runs.planned(**settings)
    job.save(plan.file("job.json"))
    evaluate_run(plan, dsl.Metrics(), dsl.ClassificationMetrics())
    record = register_run(plan)
    assert (record.outcome, record.incomplete, record.metrics.accuracy) == ("promoted", False, 1)
    assert record.export and "was audited" in record.audit


def test_the_search_budget_counts_only_the_embedded_images():
    settings = Settings(hardware="l4", max_hours=100)
    few, many = (candidates_for(settings, images) for images in (60_000, 120_000))
    assert many[0].seconds == pytest.approx(few[0].seconds)
    assert many[-1].seconds == pytest.approx(2 * few[-1].seconds)

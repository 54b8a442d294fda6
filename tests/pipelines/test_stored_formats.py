"""Every format that tests/fixtures/v1 lacks must open in every later release. Never regenerate v2 or v3."""

import csv
import functools
import importlib
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shardline
import tests.fixtures.v2.speck  # noqa: F401
from components.audit.findings import Findings
from components.audit.vectors import space_for, vectors_of
from components.datasets.browsing import Images
from components.datasets.listing import Listing
from components.datasets.originals import Originals
from components.datasets.prepare import prepare
from components.datasets.staging import load_chunks
from components.datasets.state import State
from components.evaluation.new_images import new_images
from components.evaluation.outputs import Outputs
from components.evaluation.prediction_cache import scores_of
from components.platforms.platform import platform_of_run
from components.records.deployed import Deployed
from components.records.overview import overviews
from components.records.registry import FolderRegistry, Lineage
from components.records.run_plan import RunPlan
from components.records.run_record import Evaluation, find_record
from components.sources import archives
from tests.support import CHECKOUT
from tests.support.channels import draw_lights
from tests.support.colours import outputs_of
from tests.support.image_sets import contents, picture, prepared, put
from tests.support.training import assert_same_weights, run
from trainer import embeddings, storage
from trainer.data.dataset import Dataset
from trainer.data.groups import ImageGroups, with_copy_in_train
from trainer.data.loader import Loader
from trainer.errors import CorruptDataError, InputError
from trainer.export.onnx_folder import Description
from trainer.export.runtime import Runtime
from trainer.launch.crash_loop import Starts
from trainer.prediction.calibration import Calibration, Threshold
from trainer.prediction.classifier import Classifier
from trainer.prediction.predictor import Predictor
from trainer.session.checkpoint_file import Snapshot
from trainer.storage import columns
from trainer.storage.arrays import pack, unpack
from trainer.tasks.costs import CostTable
from trainer.tasks.task import TASKS
from trainer.trainers import near_copies
from trainer.workspace import Workspace
from trainer.workspace.candidates import CandidateList
from trainer.workspace.failure import find_failure
from trainer.workspace.model_folder import ModelFolder

FIXTURES = CHECKOUT / "tests/fixtures"
WRITTEN_IN = "/tmp/fixture"
PACKAGES = ("trainer", "components", "pipelines", "shardline")


@functools.cache
def formats():
    """Each format's class or module, by its name. Found in the source, so that a new one cannot be forgotten."""
    owners = []
    for file in (file for package in PACKAGES for file in (CHECKOUT / package).rglob("*.py")):
        if re.search(r"^ *FORMAT(_VERSION)?\b.*=", file.read_text(), re.MULTILINE):
            name = ".".join(file.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            owners += [module, *(item for item in vars(module).values() if isinstance(item, type))]
    return {owner.FORMAT: owner for owner in owners if "FORMAT" in vars(owner)}


def header_of(file):
    data = file.read_bytes()
    if data.startswith(b"PK"):
        return json.loads(bytes(np.load(file).get("header", b"{}")))
    if file.suffix == ".safetensors":
        return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__", {})
    return json.loads(data) if file.suffix == ".json" and data.startswith(b"{") else {}


def stored(*folders):
    """Each file that names a format, with its header."""
    files = sorted(file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file: header for file in files if "format" in (header := header_of(file))}


@pytest.fixture
def moved(tmp_path):
    return Path(shutil.copytree(FIXTURES / "v2", tmp_path / "v2"))


@pytest.fixture
def third(tmp_path):
    return Path(shutil.copytree(FIXTURES / "v3", tmp_path / "v3"))


def done_again(*_, **__):
    pytest.fail("stored work was done again")


@pytest.fixture
def no_loading(monkeypatch):
    """Whatever makes answers or embeddings has to load images."""
    monkeypatch.setattr(Loader, "__init__", done_again)


class PastRun:
    """A stored run, where it lies now."""

    def __init__(self, moved, model_name, run_id):
        self.workspace = Workspace.of(f"{moved}/out", model_name)
        self.folder = Path(self.workspace.run(run_id))
        self.plan = RunPlan.of_run(str(self.folder)).model_copy(update={"root": f"{moved}/out"})
        self.record = find_record(self.workspace, run_id)
        self.dataset, self.model = Dataset.open(self.record.dataset), ModelFolder.open(self.record.model)

    def predictions(self, split):
        with open(self.folder / "predictions.csv", encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.DictReader(file) if row["split"] == split]


def unpacked(moved):
    with tarfile.open(moved / "colours.tar.gz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_every_format_has_a_fixture_at_its_current_version():
    headers = stored(*FIXTURES.glob("v[0-9]*")).values()
    kept = {(header["format"], int(header["format_version"])) for header in headers}
    current = {(name, owner.FORMAT_VERSION) for name, owner in formats().items()}
    assert not current - kept, "add a fixture of each, as tests/fixtures/v2/write.py says"
    assert {name for name, _ in kept} == formats().keys()


def lost(then, now, place=""):
    """Where `now` lacks a value that `then` has."""
    if isinstance(then, list) and isinstance(now, list):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [at for key in then for at in lost(then[key], now.get(key, ...), f"{place}/{key}")]
    return [] if then == now else [place]


def test_no_stored_value_is_lost_in_reading():
    """A renamed field that has a default would open without complaint."""
    for file, header in stored(FIXTURES / "v2", FIXTURES / "v3").items():
        if file.suffix != ".safetensors":
            read = formats()[header["format"]].from_bytes(json.dumps(header).encode(), str(file))
            renamed = {
                "/accuracy",
                "/metrics/accuracy",
                "/metrics/accuracy_interval/0",
                "/metrics/accuracy_interval/1",
            }
            allowed = {"/format_version", *(renamed if "lights" in file.parts else ())}  # see the next test
            if header["format"] == Threshold.FORMAT and not header["promised"]:
                allowed.add("/score")
            assert set(lost(header, json.loads(read.to_bytes()))) <= allowed, file


def test_a_mean_average_precision_that_was_stored_as_accuracy_gets_its_own_name(moved):
    past = PastRun(moved, "lights", "deployed")
    then = json.loads((past.folder / "record.json").read_text())["metrics"]
    now = past.record.metrics
    assert (now.mean_average_precision, list(now.interval)) == (then["accuracy"], then["accuracy_interval"])
    assert now.accuracy == then["exact_match"]
    [file] = [file for file, header in stored(moved).items() if header["format"] == Lineage.FORMAT]
    lineage = Lineage.load(str(file))
    assert (lineage.accuracy, lineage.mean_average_precision) == (None, then["accuracy"])


def test_copies_and_typed_settings_open_as_they_were_stored(third):
    past = PastRun(third, "scenes", "named")
    images = Images(past.dataset)
    leaked = {images.short_path(row) for row in np.flatnonzero(with_copy_in_train(past.dataset))}
    assert leaked == {"val/a/mirrored.jpg", "test/b/saved-again.jpg"}
    assert (
        "epochs" in past.plan.settings.model_fields_set and "seed" not in past.plan.settings.model_fields_set
    )
    job = past.plan.job().model_copy(update={"output": past.workspace.location})
    assert job.backbone.image_size and near_copies.stored(job) is not None
    again = prepared(third / "scenes", third / "out", model_name="scenes")
    assert (again.converted, again.dataset) == (0, past.dataset)
    assert len(State.read(past.workspace.datasets)[0].edited_copies) >= 1


def raise_version(file, version):
    header = header_of(file)
    if file.suffix == ".safetensors":
        tensors = safetensors.numpy.load(file.read_bytes())
        safetensors.numpy.save_file(tensors, file, header | {"format_version": str(version)})
        return
    data = json.dumps(header | {"format_version": version}).encode()
    if file.suffix != ".json":
        arrays, packed = dict(np.load(file)) | {"header": np.frombuffer(data, np.uint8)}, io.BytesIO()
        np.savez(packed, **arrays)
        data = packed.getvalue()
    file.write_bytes(data)


def scores_in(past, split):
    outputs = outputs_of(past.plan, past.model, past.dataset)
    return scores_of(past.plan, outputs, split, past.dataset.task.metric, "")


def test_a_newer_version_of_each_format_is_refused(moved, third):
    lights = PastRun(moved, "lights", "deployed")
    readers = {
        "shardline.calibration": lambda file: Calibration.of(str(file.parent)),
        "shardline.checkpoint": lambda file: Snapshot.parse(file.read_bytes(), str(file)),
        "shardline.dataset-state": lambda file: State.read(str(file.parent)),
        "shardline.embeddings": lambda file: embeddings.gather(str(file.parent), np.ones(1, np.uint64)),
        "shardline.groups": lambda file: ImageGroups.of(Dataset.open(file.parent)),
        "shardline.listing": lambda file: Listing.load(str(file)),
        "shardline.logits": lambda file: scores_in(lights, file.stem.partition("-")[2]),
        "shardline.pool": lambda file: shardline.select(
            (folder := file.parents[4]) / "model",
            folder / "images",
            count=1,
            out=folder / "out",
            trust_code=True,
        ),
        "shardline.sources": lambda file: Images(Dataset.open(file.parent)),
        "shardline.staged-chunk": lambda file: list(load_chunks([str(file.with_suffix(""))])),
    }
    files = {header["format"]: file for file, header in stored(third, moved).items()}
    assert files.keys() == formats().keys()
    del files["shardline.tar-index"]  # it is made again instead
    for name, file in files.items():
        owner, before = formats()[name], file.read_bytes()
        raise_version(file, newer := owner.FORMAT_VERSION + 1)
        said = f"{re.escape(str(file))} has format version {newer}.* Upgrade Shardline"
        with pytest.raises(InputError, match=said) as refused:
            owner.load(str(file)) if file.suffix == ".json" else readers[name](file)
        assert not isinstance(refused.value, CorruptDataError), "a damaged file may be replaced"
        file.write_bytes(before)


def test_the_runs_open_as_they_ended(moved):
    trial, first, second = (PastRun(moved, "colours", name) for name in ("trial", "first", "second"))
    outcomes = [(past.run_id, past.outcome) for past in overviews(first.workspace)]
    assert outcomes == [("trial", "trial"), ("first", "promoted"), ("second", "rejected")]
    assert FolderRegistry(first.workspace).champion().model == trial.record.model
    evaluation = Evaluation.load(trial.plan.file("evaluation.json"))
    assert evaluation.is_trial and evaluation.metrics == trial.record.validation and not trial.record.metrics
    right = [row["label"] == row["predicted"] for row in trial.predictions("validation")]
    assert trial.record.validation.accuracy == np.mean(right)
    assert "without one of its networks" in second.plan.preparation().warnings[-1]


def test_the_audit_names_what_was_planted(moved):
    first = PastRun(moved, "colours", "first")
    findings = Findings.load(first.plan.file("audit.json"))
    assert findings.summary == first.record.audit
    assert ("wrong.jpg", "red") in [
        (Path(item.path).name, item.suggested) for item in findings.suspect_labels
    ]
    [group] = [group for group in findings.near_duplicates if f"{first.plan.data}/red/copy.jpg" in group]
    assert f"{first.plan.data}/red/0.jpg" in group
    assert [pair.classes for pair in findings.confused_classes] == [["green", "lime"]]
    images = Images(first.dataset)
    paths = {int(id_): images.short_path(row) for row, id_ in enumerate(images.index["image_id"])}
    assert paths == {image.image_id: name for name, image in contents(first.dataset).items()}


@pytest.mark.parametrize("model_name, run_id", [("colours", "first"), ("lights", "deployed")])
def test_the_model_and_its_export_answer_as_they_did(moved, model_name, run_id):
    past = PastRun(moved, model_name, run_id)
    rows, predictor = past.predictions("test"), Predictor(past.model.location, as_stored=True)
    files = unpacked(moved) | {file.name: file.read_bytes() for file in (moved / "lights").iterdir()}
    names = [re.sub(r".*(\.tar\.gz|lights)/", "", row["path"]) for row in rows]
    squares = np.stack([predictor.square(files[name]) for name in names])
    assert isinstance(predictor.engine, Runtime)
    np.testing.assert_allclose(
        predictor.engine.outputs(squares)[0], Classifier(past.model.location).outputs(squares)[0], atol=1e-3
    )
    answers, trust = predictor.answers(list(squares)), past.record.calibration
    said = [past.dataset.task.name_of(past.dataset.classes[id_] for id_ in answer.ids) for answer in answers]
    assert said == [row["predicted"] for row in rows]
    assert [answer.confidence for answer in answers] == pytest.approx(
        [float(row["confidence"]) for row in rows], abs=0.01
    )
    assert not trust.promised and all(answer.unsure for answer in answers)
    assert predictor.calibration.header.temperature == trust.temperature != 1


@pytest.mark.parametrize("model_name, run_id", [("colours", "first"), ("lights", "deployed")])
def test_stored_answers_give_the_recorded_metrics(moved, no_loading, model_name, run_id):
    past = PastRun(moved, model_name, run_id)
    scores = scores_in(past, "test")
    measured, recorded = scores.metrics(), past.record.metrics
    assert (measured.accuracy, measured.log_loss) == pytest.approx((recorded.accuracy, recorded.log_loss))
    assert [list(scores.named(row)) for row in range(recorded.count)] == [
        [row["label"], row["predicted"]] for row in past.predictions("test")
    ]


def test_the_champions_look_at_new_images_is_reused_and_its_calibration_gives_the_same(moved, monkeypatch):
    second = PastRun(moved, "colours", "second")
    champion = FolderRegistry(second.workspace).champion()
    with monkeypatch.context() as patch:
        patch.setattr(Outputs, "of", done_again)
        kept = new_images(second.plan, champion, Originals(second.dataset))
    assert (kept.added, kept.comparison.summary) == (4, second.record.drift)
    next(moved.rglob("*-new.json")).unlink()
    again = new_images(second.plan, champion, Originals(second.dataset))
    assert kept.strangest and dict(again.strangest) == pytest.approx(dict(kept.strangest), rel=0.05)


def test_embeddings_are_found_again_and_are_the_backbones(moved, no_loading):
    second = PastRun(moved, "colours", "second")
    settings = second.plan.settings.model_copy(update={"embedding_model": f"{moved}/backbone"})
    space, images = space_for(settings, second.dataset, second.workspace), Images(second.dataset)
    assert space == embeddings.EmbeddingSpec.of_model(second.model)
    vectors = vectors_of(images, space, second.workspace, settings)
    linear = f"{second.workspace.checkpoints(storage.name(second.model.location))}/models/linear"
    predictor, files = Predictor(linear, as_stored=True), unpacked(moved)
    names = [images.path(row).partition(".tar.gz/")[2] for row in range(len(vectors))]
    answers = predictor.answers([predictor.square(files[name]) for name in names])
    np.testing.assert_allclose(vectors, [answer.features for answer in answers], atol=0.02)


def test_a_contest_resumes_to_the_same_models(moved):
    def embedded():
        return {file: file.stat().st_mtime_ns for file in moved.rglob("embeddings/*/*.npz")}

    trial = PastRun(moved, "colours", "trial")
    file = trial.folder / "job.json"
    file.write_text(file.read_text().replace(WRITTEN_IN, str(moved)))
    job, before = trial.plan.job(), embedded()
    assert job.lineup == CandidateList.load(f"{job.checkpoints}/lineup.json").candidates
    finished = Path(job.model).rename("finished")
    candidates = Path(job.checkpoints, "models").rename("candidates")
    resumed = run(job)
    tuned = ModelFolder.open(f"{job.checkpoints}/models/backbone")
    assert 0 < tuned.completion.training.resumed_from_step < tuned.completion.training.steps
    losses = [epoch.loss for epoch in ModelFolder.open(candidates / "backbone").completion.training.epochs]
    assert [epoch.loss for epoch in tuned.completion.training.epochs] == pytest.approx(losses, abs=1e-3)
    assert_same_weights(resumed, str(finished), tolerance=1e-3)
    # It counts what wanted.json lists, though it had nothing left to embed.
    assert resumed.completion.training.embedded == trial.record.training.embedded > 0
    assert embedded() == before


def test_the_frozen_listing_and_corrections_give_the_same_dataset(moved):
    second = PastRun(moved, "colours", "second")
    listing = Listing.load(second.plan.file("listing"))
    assert (listing.fingerprint, listing.source) == (second.plan.data_fingerprint, second.plan.source)
    assert [container.location for container in listing.containers] == [second.plan.data]
    again = prepare(listing, second.plan.settings, second.workspace, second.plan.corrections())
    assert (again.dataset, again.converted) == (second.dataset, 0)
    assert contents(again.dataset)["blue/mended.jpg"].label == "red"


def test_new_and_edited_images_leave_the_old_ones_in_their_splits(moved):
    before = contents(PastRun(moved, "colours", "second").dataset)
    edited = [name for name, image in before.items() if image.split == "test" and name.startswith("lime")]
    for name, data in (unpacked(moved) | {name: picture(name) for name in [*edited, "red/new.jpg"]}).items():
        put(moved / "loose", name, data)
    grown = prepared(moved / "loose", moved / "out", model_name="colours")
    after = contents(grown.dataset)
    assert edited and grown.converted == len(edited) + 1
    assert [name for name, image in before.items() if after[name].split != image.split] == []


def test_new_images_leave_sets_of_labels_as_they_were(moved):
    def rows(dataset):
        images = Images(dataset)
        names = [dataset.label_names[label] for label in images.index["label"]]
        return {images.short_path(row): (images.splits[row], name) for row, name in enumerate(names)}

    before = rows(PastRun(moved, "lights", "deployed").dataset)
    assert (before["0.png"][1], before["5.png"][1]) == ("(no label)", "blue|red")
    grown = prepared(draw_lights(moved / "lights", 8, start=32)[0], moved / "out", model_name="lights")
    assert grown.converted == 8 and before.items() < rows(grown.dataset).items()


def test_staged_pixels_are_not_converted_again(moved):
    done = prepared(moved / "damaged", moved / "out", model_name="stopped", max_reject_fraction=0.5)
    assert (done.converted, len(contents(done.dataset))) == (0, 6)


def test_a_tars_list_is_made_again_if_it_lacks_repeated_names_or_is_newer(moved, monkeypatch):
    location, [index] = f"{moved}/colours.tar.gz", moved.rglob("indexes/*.npz")
    # A list goes by its tar's place and stamp, and a copy has neither.
    file, index = storage.stat(location), index.rename(index.with_stem(f"{columns.hash64(location):016x}"))
    header = archives.TarIndex(size=file.size, stamp=file.stamp)
    index.write_bytes(pack(header, **unpack(archives.TarIndex, index.read_bytes(), "")[1]))
    archives.open_archive(location, file, str(index.parent))
    with monkeypatch.context() as patch:
        patch.setattr(archives.tars, "index", done_again)
        listed = archives.open_archive(location, file, str(index.parent))
    assert dict(archives.read_members(listed, list(listed.members))) == unpacked(moved)
    raise_version(index, newer := archives.TarIndex.FORMAT_VERSION + 1)
    assert archives.open_archive(location, file, str(index.parent)) == listed
    assert header_of(index)["format_version"] < newer


def test_a_false_start_opens_with_its_cause(moved):
    [folder] = (moved / "out/stopped/runs").iterdir()
    failure = find_failure(str(folder))
    assert (failure.kind, failure.exit_status) == ("false_start", 1) and "KeyError" in failure.message
    [kind] = Starts.load(f"{folder}/starts.json").replicas[0].failures
    assert kind.startswith("KeyError in false_start_loops.py")


def test_a_version_that_passed_its_try_out_is_not_tried_again(moved, endpoints):
    from components.platforms.vertex.rollout import roll_out

    lights = PastRun(moved, "lights", "deployed")
    plan, deployed = lights.plan, Deployed.load(f"{lights.folder}/endpoint.json")
    assert (deployed.traffic, deployed.endpoint) == (
        {"1": 100},
        f"{platform_of_run(plan).parent}/endpoints/shop",
    )
    [lineage] = [file for file, header in stored(moved).items() if header["format"] == Lineage.FORMAT]
    registry = platform_of_run(plan).open_registry(lights.workspace)
    version = registry.add(Lineage.load(str(lineage)), lights.record.metrics, plan.deployment)
    assert version.lineage.weights_sha256 == lights.model.weights_sha256
    # It asked after the upload that an earlier attempt had noted, before it sent its own.
    first = next(
        request for request in endpoints.api.requests if re.search("upload|operations", request.path)
    )
    assert first.path.endswith("/models/lights/operations/1")
    assert roll_out(registry, platform_of_run(plan).parent, plan.settings, plan.deployment) == deployed
    assert not endpoints.api.sent("POST", ":predict")


def test_a_stored_cost_decision_gives_the_same_answers():
    decision, table = (
        Calibration.of(str(FIXTURES / "v3/costs")).header,
        CostTable.load(str(FIXTURES / "v3/costs/costs.json")),
    )
    assert decision.costs == table.entries(["green", "red"]) == [(1, 0, 20)]
    assert TASKS["single_label"].decide(np.array([[0.99, 0.01], [0.8, 0.2]]), decision)[0].ids.tolist() == [
        0,
        1,
    ]


def test_a_stored_scale_gives_the_same_numbers():
    decision = Description.load(str(FIXTURES / "v3/regression/export.json"))
    found = TASKS["regression"].estimates(np.array([[-0.3], [5.0]]), decision)
    assert pytest.approx(np.array([[1, 1, 2.184], [4, 3.516, 4]]), abs=1e-3) == np.array(found).T


def test_a_stored_pool_is_not_embedded_again(third):
    folder = third / "pool"
    chosen = shardline.select(
        folder / "model", folder / "images", count=4, out=folder / "out", trust_code=True
    )
    assert (chosen.embedded, len(chosen.images)) == (0, 4)

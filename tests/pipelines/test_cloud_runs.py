import hashlib
import io
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from google.cloud.aiplatform_v1 import CustomJob, Schedule

from components.datasets.corrections import id_text
from components.run.runtime import running, start_run
from components.template_config import TemplateConfig
from pipelines.compiler import compile_template
from pipelines.config import load_config
from pipelines.template import Template
from tests.support import CHECKOUT
from tests.support.colours import Runs, draw
from tests.support.image_sets import fill, put
from tests.support.new_labels import answers, id_of, row
from tests.support.services.project import PROJECT, REGION
from tests.support.services.vertex_pipelines import spec_of
from trainer import storage
from trainer.data.dataset import Dataset
from trainer.errors import InputError
from trainer.typed_text import parse_overrides
from trainer.workspace.failure import find_crash, find_failure, record_crash, record_failure

pytest_plugins = ["tests.support.services.project"]

ROOT = f"gs://{PROJECT}-shardline/shardline"
DATA = f"gs://{PROJECT}-shardline/images"
ACCOUNT = f"shardline-run@{PROJECT}.iam.gserviceaccount.com"
NETWORK = "projects/42/global/networks/private"
KEY = f"projects/{PROJECT}/locations/{REGION}/keyRings/r/cryptoKeys/k"
CPU_IMAGE = f"{REGION}-docker.pkg.dev/{PROJECT}/shardline-images/cpu"
CPU_DIGEST = f"sha256:{hashlib.sha256(b'cpu').hexdigest()}"
IMAGES = ["--cpu-image", f"{CPU_IMAGE}@{CPU_DIGEST}", "--gpu-image", f"example.com/gpu@sha256:{'0' * 64}"]
APPLY = ("schedule", "apply", DATA, "--time-zone", "Europe/Amsterdam", "--cron")


@pytest.fixture
def pipelines(project, cli):
    project.artifacts.push(f"{CPU_IMAGE}:1", b"cpu")
    file = Path("shardline.toml")
    text = file.read_text().replace("# team", "team")
    file.write_text(f'network = "{NETWORK}"\nencryption_key = "{KEY}"\n{text}')
    cli("publish", *IMAGES, "--tag", "latest", "--tag", "V1.0", "--tag", "a", seed=7, flip=False)
    return project.pipelines


def only(resources):
    (resource,) = resources.values()
    return resource


def assert_runs_as_configured(job):
    assert (job.service_account, job.network, job.encryption_spec.kms_key_name) == (ACCOUNT, NETWORK, KEY)
    assert (job.labels["team"], job.labels["shardline-model"]) == ("vision", "image-classifier")
    assert "/shardline-templates/shardline/sha256:" in job.template_uri


def test_from_an_empty_project_to_a_run_and_a_schedule(project, cli):
    assert "Console: https://" in cli("publish", "--email", "me@example.com", as_json=False)
    started = cli("submit", DATA, model_name="my_flowers", epochs="3", batch_size=64)
    run = only(project.pipelines.runs)
    assert run.name == started["name"] and f"/locations/{REGION}/pipelineJobs/my-flowers-" in run.name
    values = dict(run.runtime_config.parameter_values)
    values.pop("overrides", None)
    assert values == {"data": DATA, "root": ROOT, "model_name": "my_flowers", "epochs": 3, "batch_size": "64"}
    assert "Created: image-classifier  active  TZ=Europe/Amsterdam" in cli(*APPLY, "0 2 * * 1", as_json=False)


def test_submit_sends_the_configuration_and_keeps_the_templates_other_settings(pipelines, cli):
    cli("submit", DATA, mixup=0.2, flip=True, label_column='a "b", c')
    assert_runs_as_configured(run := only(pipelines.runs))
    overrides = parse_overrides(run.runtime_config.parameter_values["overrides"])
    assert overrides == {"seed": "7", "flip": "True", "mixup": "0.2", "label_column": 'a "b", c'}


def test_a_blank_setting_leaves_the_templates_default(pipelines, cli):
    cli("submit", DATA, seed="", mixup=0.2)
    assert "seed=7" in only(pipelines.runs).runtime_config.parameter_values["overrides"]


def test_each_task_keeps_its_own_caching_setting(pipelines, cli):
    spec = yaml.safe_load(
        compile_template(load_config(None).template_config(cpu_image=IMAGES[1], gpu_image=IMAGES[3]))
    )
    assert not spec["components"]["comp-steps"]["dag"]["tasks"]["plan"]["cachingOptions"]
    next(task for name, task in spec["root"]["dag"]["tasks"].items() if name != "plan")["cachingOptions"] = {
        "enableCache": True
    }
    Path("mixed.yaml").write_text(yaml.safe_dump(spec))
    cli("submit", DATA, "--template", "mixed.yaml")
    cli(*APPLY, "0 2 * * *", "--template", "mixed.yaml")
    scheduled = only(pipelines.schedules).create_pipeline_job_request.pipeline_job
    assert spec_of(only(pipelines.runs)) == spec_of(scheduled) == spec


def test_a_users_pipeline_is_published_submitted_and_scheduled(pipelines, cli):
    checked = f"{CHECKOUT}/examples/pipelines/own_check.py:checked_training"
    published = cli("publish", *IMAGES, "--pipeline", checked, "--tag", "v1", seed=7)["template"]
    assert "/checked-training/sha256:" in published
    cli(*APPLY, "0 2 * * *", "--template", "checked-training:v1", "--parameter", "most_megabytes=5", epochs=2)
    scheduled = only(pipelines.schedules).create_pipeline_job_request.pipeline_job
    assert scheduled.template_uri == published
    assert dict(scheduled.runtime_config.parameter_values) == {
        "data": DATA,
        "root": ROOT,
        "overrides": "epochs=2, seed=7",
        "most_megabytes": 5,
    }
    cli("submit", DATA, "--pipeline", checked, model_name="cats")
    run = only(pipelines.runs)
    assert (run.labels["shardline-model"], run.service_account) == ("cats", ACCOUNT)
    executors = spec_of(run)["deploymentSpec"]["executors"]
    assert executors["exec-fits-the-device"]["container"]["image"] == IMAGES[1]


def test_what_cannot_run_is_not_submitted(pipelines, cli):
    Path("bare.yaml").write_text(compile_template(TemplateConfig()))
    Path("far.yaml").write_text(compile_template(load_config(None).template_config(cpu_image=IMAGES[3])))
    Path("other.yaml").write_text("a: [")
    for arguments, cause in [
        ((DATA, "--template", "bare.yaml"), "compiled without images"),
        ((DATA, "--template", "far.yaml"), "No model can be registered"),
        ((DATA, "--template", "other.yaml"), "not a Shardline template"),
        ((DATA, "--template", "gone.yaml"), "no template file"),
        ((DATA, "--template", "v2"), "Its tags are: V1.0, a, latest."),
        ((DATA, "--custom-loop"), "`shardline publish --custom-loop` first"),
        ((DATA, "--set", "entry_point=a.b:c"), "--custom-loop"),
        ((DATA, "--set", "hardware=v5e-8"), "no TPU image"),
        ((DATA, "--set", "initial_weights=gone.pt"), "is not a file"),
        ((DATA, "--prebuilt-image", "some/image"), "Add --package"),
        (("images",), "on this machine"),
        (("s3://photos/all",), "only gs:// locations, and not s3://photos/all"),
        ((DATA, "--set", "corrections=s3://photos/c.csv"), "only gs:// locations"),
    ]:
        assert cause in cli("submit", *arguments, status=2)["error"]
    assert not pipelines.runs


def test_local_images_of_new_labels_are_uploaded_or_refused_before_a_run(pipelines, cli, tmp_path):
    pool = [put(tmp_path, f"pool/{number}.jpg") for number in range(3)]
    ids, rows = (
        list(map(id_of, pool)),
        [row(pool[0], "'=cat"), ("", "pool/1.jpg", "dog", ""), row(pool[2], "dog")],
    )
    put(tmp_path, "pool/2.jpg", b"changed")
    in_bucket = answers(*rows, file=f"{DATA}-labels.csv")
    assert "line 2, names" in cli(*APPLY, "0 2 * * *", new_labels=in_bucket, status=2)["error"]
    lacking = answers(*rows, ("", "gone.jpg", "dog", ""), file="lacking.csv")
    assert "line 5" in cli("submit", DATA, "--dry-run", new_labels=lacking, status=2)["error"]
    assert not (pipelines.runs or pipelines.schedules or list(storage.list_files(f"{ROOT}/_uploads")))

    cli("submit", DATA, new_labels=answers(*rows))
    uploaded = parse_overrides(only(pipelines.runs).runtime_config.parameter_values["overrides"])[
        "new_labels"
    ]
    shutil.rmtree("pool")
    result = cli(
        "prepare", fill(tmp_path / "own", {"=cat": 4, "dog": 4}), "--out", "out", new_labels=uploaded
    )
    train = Dataset.open(result["dataset"]).index("train")
    labels = {id_text(image_id): label for image_id, label in train[["image_id", "label"]].tolist()}
    assert (result["new_labels"], [labels.get(key) for key in ids]) == (2, [0, 1, None])


def test_a_configuration_that_has_left_the_template_behind_is_refused(pipelines, cli):
    file = Path("shardline.toml")
    published = file.read_text()
    for name, value in (("service_account", ACCOUNT), ("network", NETWORK), ("encryption_key", KEY)):
        file.write_text(published.replace(value, f"x{value}" if value == ACCOUNT else f"{value}2"))
        said = [cli(*command, status=2)["error"] for command in (("submit", DATA), (*APPLY, "0 2 * * *"))]
        said.append(cli("doctor", status=2, as_json=False))
        assert all(f"{name} is " in text and "publish again" in text for text in said)
    assert not pipelines.runs and not pipelines.schedules


def test_the_custom_loop_gets_only_its_own_parameters(pipelines, cli):
    cli("publish", *IMAGES, "--custom-loop", entry_point="mine.loop:train")
    cli("submit", DATA, "--custom-loop", image_size=64)
    values = only(pipelines.runs).runtime_config.parameter_values
    assert parse_overrides(values["overrides"]) == {"image_size": "64"}


def test_a_missing_bucket_is_named(pipelines, cli):
    assert "gs://elsewhere does not exist" in cli("submit", "gs://elsewhere/images", status=2)["error"]
    file = Path("shardline.toml")
    file.write_text(file.read_text().replace(f"gs://{PROJECT}-shardline", "gs://misspelt"))
    assert "gs://misspelt does not exist" in cli("submit", DATA, status=2)["error"]
    assert not pipelines.runs


def test_a_lost_reply_starts_one_run(pipelines, cli):
    pipelines.api.fail("POST", "/pipelineJobs", 503, times=1, applied=True)
    assert cli("submit", DATA)["name"] == only(pipelines.runs).name


def test_submit_with_a_package_changes_only_the_training_job(pipelines, cli):
    cli("submit", DATA, "--package", "--prebuilt-image", "named/image:latest")
    run = only(pipelines.runs)
    deployment = Template(spec_of(run)).template_config
    assert storage.exists(deployment.package_uri)
    assert (deployment.prebuilt_image, deployment.cpu_image) == ("named/image:latest", IMAGES[1])
    assert not run.template_uri


def test_local_code_and_weights_travel_under_their_hash(pipelines, cli):
    Path("mine").mkdir()
    Path("mine/loop.py").write_text("def train(session): ...")
    Path("start.safetensors").write_bytes(b"weights")
    cli("publish", *IMAGES, "--custom-loop", code="mine", entry_point="mine.loop:train")

    def sent(*command, **settings):
        cli(*command, **settings)
        jobs = [s.create_pipeline_job_request.pipeline_job for s in pipelines.schedules.values()]
        job = (jobs or list(pipelines.runs.values()))[-1]
        values = Template(spec_of(job)).settings | dict(job.runtime_config.parameter_values)
        return values | parse_overrides(values.get("overrides", ""))

    default = sent("submit", DATA, "--custom-loop")["code"]
    assert zipfile.ZipFile(io.BytesIO(storage.read_bytes(default))).namelist() == ["mine/loop.py"]
    assert sent("submit", DATA, "--custom-loop", code="mine")["code"] == default
    weights = sent("submit", DATA, initial_weights="start.safetensors")["initial_weights"]
    assert weights.endswith(".safetensors") and storage.read_bytes(weights) == b"weights"
    Path("mine/loop.py").write_text("def train(session): pass")
    changed = sent(*APPLY, "0 2 * * *", "--custom-loop", code="mine")["code"]
    assert changed != default and storage.exists(changed)


def steps(state, **named):
    tasks = [{"task_id": 1, "task_name": "the-run", "state": "RUNNING"}]
    for number, (name, step) in enumerate(named.items(), 2):
        task = {"task_id": number, "parent_task_id": 1, "task_name": name, "create_time": {"seconds": number}}
        tasks.insert(0, task | {"state": step, "error": {"message": "The replica exited with 1."}})
    return {"state": f"PIPELINE_STATE_{state}", "job_detail": {"task_details": tasks}}


def test_wait_follows_the_steps_to_the_result(pipelines, cli):
    finished = Runs(ROOT, draw("images", per_class=10)).run()

    def course(run_id):
        for name in ("plan.json", "record.json"):
            content = storage.read_bytes(f"{ROOT}/image-classifier/runs/{finished.run_id}/{name}")
            storage.write_bytes(f"{ROOT}/image-classifier/runs/{run_id}/{name}", content)
        yield from [steps("RUNNING", plan="RUNNING")] * 2
        yield steps("SUCCEEDED", plan="SUCCEEDED", train="SUCCEEDED", other="NOT_TRIGGERED")

    pipelines.course = course
    pipelines.api.fail("GET", "/pipelineJobs/", 503, times=1)
    result = cli("submit", DATA, "--wait")
    assert (result["outcome"], result["version"], result["model"]) == ("promoted", 1, finished.model)
    assert cli.said.splitlines()[-3:] == ["plan: running", "plan: succeeded", "train: succeeded"]
    assert cli.said.count("plan: running") == 1


def test_wait_ends_with_the_first_real_error(pipelines, cli):
    def fails(leave_behind, status):
        def course(run_id):
            leave_behind(f"{ROOT}/image-classifier/runs/{run_id}")
            return [steps("FAILED", plan="SUCCEEDED", train="FAILED")]

        pipelines.course = course
        return cli("submit", DATA, "--wait", status=status)["error"]

    def run_out_of_capacity(folder):
        for second, message in ((2, "An echo."), (1, "Resources are insufficient."), (3, "An echo.")):
            labels = {"shardline-run": storage.name(folder)}
            job = CustomJob(labels=labels, create_time={"seconds": second}, error={"message": message})
            pipelines.custom_jobs.append(job)

    assert fails(lambda folder: record_failure(folder, InputError("One class only.")), 2) == "One class only."
    assert fails(run_out_of_capacity, 1).endswith("failed in train: Resources are insufficient.")
    crashed = fails(lambda folder: storage.write_bytes(f"{folder}/crash.txt", b"KeyError: 3\n"), 1)
    assert crashed.endswith("in train: The replica exited with 1.\nKeyError: 3")


def test_wait_offers_the_remedies_of_the_plan_step_and_the_first_is_sent(pipelines, cli):
    fill(DATA, {"cat": 3, "Cat": 2, "dog": 3})
    with pytest.raises(SystemExit):
        start_run(
            DATA, ROOT, "none", TemplateConfig(platform="local").model_dump_json(), False, "first", "", "", ""
        )
    failure = find_failure(f"{ROOT}/image-classifier/runs/first")

    def course(run_id):
        record_failure(f"{ROOT}/image-classifier/runs/{run_id}", failure.as_error())
        return [steps("FAILED", plan="FAILED")]

    pipelines.course = course
    assert cli("submit", DATA, "--wait", status=2)["remedies"][0]["settings"] == {"similar_classes": "merge"}
    command = shlex.split(next(line for line in cli.said.splitlines() if line.startswith("  shardline")))
    cli(*(word for word in command[1:] if word not in ("--wait", "--json")))
    sent = [*pipelines.runs.values()][-1].runtime_config.parameter_values["overrides"]
    assert parse_overrides(sent)["similar_classes"] == "merge"


LOW_ON_MEMORY = "Replicas low on memory: workerpool0. Specify a machine with larger memory and try again."


@pytest.mark.parametrize(
    "step, message, remedy",
    [
        ("prepare", LOW_ON_MEMORY, "workers=1"),
        ("train", LOW_ON_MEMORY, "cache=false"),
        ("train", "The replica workerpool0-0 ran out-of-memory and exited with status 137.", "cache=false"),
        ("train", "The replica workerpool0-0 exited with a non-zero status of 137.", ""),
    ],
)
def test_wait_names_a_lack_of_memory_only_on_vertexs_word(pipelines, cli, step, message, remedy):
    def course(run_id):
        storage.write_bytes(f"{ROOT}/image-classifier/runs/{run_id}/logs/begun", b"")
        ending = steps("FAILED", plan="SUCCEEDED", **{step: "FAILED"})
        error = {"code": 8, "message": message}
        if step == "train":
            labels = {"shardline-run": run_id}
            pipelines.custom_jobs.append(CustomJob(labels=labels, create_time={"seconds": 1}, error=error))
        else:
            ending["job_detail"]["task_details"][0]["pipeline_task_status"] = [{"error": error}]
        return [ending]

    pipelines.course = course
    said = cli("submit", DATA, "--wait", status=1)["error"]
    assert message in said and remedy in said
    assert (f"ran out of memory in {step}" in said) == bool(remedy)
    assert cli("runs", "list")["runs"][0]["reasons"] == ([said] if remedy else [])


def test_the_crash_on_record_is_that_of_the_step_that_failed(tmp_path):
    run = Runs(tmp_path / "out", draw("images", per_class=10)).planned().folder
    record_crash(run, "A training crash that a retry mended")
    with pytest.raises(KeyError), running(run):
        raise KeyError("in evaluate")
    assert find_crash(run).endswith("KeyError: 'in evaluate'\n")
    with running(run):
        pass
    assert find_crash(run) is None

    with pytest.raises(ValueError, match="Invalid JSON"):
        start_run("images", str(tmp_path), "none", "{", False, "r", "", "", "", model_name="m")
    assert "Invalid JSON" in find_crash(str(tmp_path / "m/runs/r"))


def test_applying_twice_leaves_one_schedule_among_many_pages(pipelines, cli):
    parent = f"projects/{PROJECT}/locations/{REGION}"
    foreign = {
        f"{parent}/schedules/{n}": Schedule(name=f"{parent}/schedules/{n}", display_name="image-classifier")
        for n in range(5)
    }
    pipelines.schedules |= foreign
    crons = ["0 2 * * 1", "0 2 * * 1", "30 4 * * *"]
    assert [cli(*APPLY, cron)["action"] for cron in crons] == ["created", "unchanged", "updated"]
    schedule = only({name: s for name, s in pipelines.schedules.items() if name not in foreign})
    assert schedule.name.startswith(parent) and schedule.cron == "TZ=Europe/Amsterdam 30 4 * * *"
    assert schedule.max_concurrent_active_run_count == 1
    assert_runs_as_configured(schedule.create_pipeline_job_request.pipeline_job)
    cli("schedule", "delete", "image-classifier")
    assert pipelines.schedules == foreign
    assert "no schedule 'image-classifier'" in cli("schedule", "pause", "image-classifier", status=2)["error"]


@pytest.mark.parametrize(
    "own", [(), ("--pipeline", f"{CHECKOUT}/examples/pipelines/own_check.py:checked_training")]
)
def test_a_second_dataset_does_not_take_over_a_schedule_or_its_champion(pipelines, cli, own):
    def apply(data, *arguments, **settings):
        return cli("schedule", "apply", data, "--cron", "0 2 * * 1", *own, *arguments, **settings)

    first, other = apply(DATA)["resource"], f"{DATA}-of-birds"
    for arguments in ((), ("--name", "birds"), ("--name", "birds", "--replace-data")):
        said = apply(other, *arguments, status=2)["error"]
        assert f"{DATA} " in said and "--set model_name=" in said
    assert "--name" in apply(other, "--name", "image-classifier", model_name="birds", status=2)["error"]
    assert list(pipelines.schedules) == [first]
    assert apply(other, model_name="birds")["action"] == "created"
    assert apply(f"{DATA}-2", "--replace-data")["action"] == "replaced"
    assert apply(f"{DATA}-2/", "--name", "nightly")["action"] == "created"


def test_list_shows_a_moved_tag_and_apply_follows_it_still_paused(pipelines, cli):
    def listed():
        return only(dict(enumerate(cli("schedule", "list")["schedules"])))

    pinned = cli(*APPLY, "0 2 * * 1", "--template", "V1.0")["template"]
    assert (listed()["tag"], listed()["tag_moved"]) == ("V1.0", False)
    newer = cli("publish", *IMAGES, "--tag", "V1.0", epochs=20)["template"]
    assert (listed()["template"], listed()["tag_moved"]) == (pinned, True)
    assert "V1.0 has moved on" in cli("schedule", "list", as_json=False)
    for _ in range(2):
        cli("schedule", "pause", "image-classifier")
    assert cli(*APPLY, "0 2 * * 1", "--template", "V1.0")["action"] == "replaced"
    assert (listed()["template"], listed()["tag_moved"], listed()["state"]) == (newer, False, "paused")
    cli("schedule", "resume", "image-classifier")
    assert listed()["state"] == "active"


@pytest.mark.parametrize(
    ("method", "status", "applied"), [("POST", 503, False), ("POST", 503, True), ("DELETE", 403, False)]
)
def test_a_failure_while_replacing_never_leaves_none(pipelines, cli, method, status, applied):
    cli(*APPLY, "0 2 * * 1")
    old = only(pipelines.schedules)
    pipelines.api.fail(method, "/schedules", status, times=1, applied=applied)
    cli(*APPLY, "0 3 * * 1", epochs=5, status=1)
    assert pipelines.schedules[old.name].state == Schedule.State.ACTIVE
    cli(*APPLY, "0 3 * * 1", epochs=5)
    job = only(pipelines.schedules).create_pipeline_job_request.pipeline_job
    assert job.runtime_config.parameter_values["epochs"] == 5

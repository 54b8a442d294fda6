"""The template for Kubeflow, its configuration, and its steps under the rules of KFP's launcher."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from kfp import dsl

import shardline
from components.jobs.search_budget import candidates_for
from components.platforms.platform import platform_of
from components.records.run_plan import RunPlan
from components.run import entries
from components.template_config import KubeflowCluster, TemplateConfig
from pipelines.compiler import compile_template
from pipelines.config import parse_config
from pipelines.platform import client_for
from pipelines.template import Template
from tests.support import CHECKOUT, refusal
from tests.support import shardline as command
from tests.support.colours import draw
from tests.support.run_parameters import plan_for
from tests.support.services.kubeflow import resources_of
from tests.support.services.kubernetes import fits_a_small_node
from tests.support.training import TINY, run
from trainer.errors import InputError
from trainer.settings import Settings

IMAGES = {"cpu_image": "r/cpu:1", "gpu_image": "r/gpu:1"}
CONFIG = '[kubeflow]\nvolume = "images"\nimage_pull_secret = "pull"\ngoogle_key_secret = "key"\n'


def on_kubeflow(**cluster):
    return parse_config(IMAGES | {"kubeflow": cluster}).template_config(platform="kubeflow")


def tasks(spec):
    found = [
        component.get("dag", {}).get("tasks", {})
        for component in (spec["root"], *spec["components"].values())
    ]
    return {name: set(task.get("dependentTasks", [])) for group in found for name, task in group.items()}


def test_it_is_the_same_graph_with_nothing_that_only_vertex_resolves():
    Path("shardline.toml").write_text(CONFIG)
    command("compile", "--platform", "kubeflow", "--out", "k.yaml", "--cpu-image", "r/cpu:1", hardware="cpu")
    text = Path("k.yaml").read_text()
    spec, platform = yaml.safe_load_all(text)
    assert set(re.findall(r"\{\{\$\.(\w+)", text)) == {"inputs", "pipeline_job_uuid"}
    assert "google_cloud_pipeline_components" not in text and "defaultPipelineRoot" not in spec
    form = Template(spec).form_defaults
    assert form["root"] == "/data/shardline" and "strategy" not in form
    vertex = compile_template(TemplateConfig())
    assert '"kubeflow"' not in vertex and "pipeline_google_cloud_project_id" in vertex
    assert tasks(spec) == tasks(yaml.safe_load(vertex.replace("custom-training-job", "train")))
    assert set(re.findall(r"backoffMaxDuration: (\w+)", text)) == {"31536000s"}
    assert spec["deploymentSpec"]["executors"]["exec-train"]["container"]["resources"][
        "resourceMemoryRequest"
    ]
    extras = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert extras.keys() == spec["deploymentSpec"]["executors"].keys()
    for name, executor in spec["deploymentSpec"]["executors"].items():
        assert executor["container"]["image"] == "r/cpu:1"
        assert [(each["constant"], each["mountPath"]) for each in extras[name]["pvcMount"]] == [
            ("images", "/data")
        ]
        assert extras[name]["imagePullSecret"][0]["secretName"] == "pull"
        assert (
            executor["container"]["env"][0]["value"]
            == extras[name]["secretAsVolume"][0]["mountPath"] + "/key.json"
        )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"strategy": "spot"}, "Only Vertex AI has strategy=spot"),
        ({"endpoint": "live"}, "Only Vertex AI has endpoint=live"),
        ({"hardware": "v5e-8"}, "cannot rent hardware=v5e-8"),
        ({"hardware": "n1-highmem-16"}, "cannot rent hardware=n1-highmem-16"),
        ({"hardware": "a2-highgpu-2g"}, "cannot rent hardware=a2-highgpu-2g"),
        ({"email": "a@example.com"}, "Only Vertex AI has emails"),
        ({"package_uri": "gs://b/p.tar.gz"}, "Only Vertex AI has package_uri"),
        ({"cpu_image": "r/cpu:1"}, "needs a GPU image"),
        ({"platform": "argo"}, "no platform 'argo'"),
    ],
)
def test_what_only_vertex_has_is_refused_by_name(given, words):
    with pytest.raises(InputError, match=words):
        shardline.compile("k.yaml", **{"platform": "kubeflow"} | given)
    assert not Path("k.yaml").exists()


def test_vertex_refuses_gpus_of_no_kind():
    with pytest.raises(InputError, match="gpux2 is for Kubeflow"):
        platform_of(TemplateConfig()).check_settings(Settings(hardware="gpux2"))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"kubeflow": {"volumes": "a"}}, "Did you mean 'volume'"),
        ({"kubeflow": {"memory": 32}}, "with its unit, such as 32Gi"),
        ({"kubeflow": {"mount": "data"}}, "kubeflow.mount"),
        ({"kubeflow": {"cpu_image": "a/b"}}, "above the first"),
        ({"kubeflow": {"replicas": 2}}, r"below the line \[settings\]"),
        ({"kubeflow": {"node_selector": {"a b": "c"}}}, "show-labels"),
        ({"kubeflow": {"tolerations": [{"effect": "Never"}]}}, "kubeflow.tolerations.0.effect"),
        ({"kubeflow": {"tolerations": [{"operator": "Exists", "value": "a"}]}}, "and no value"),
        ({"kubeflow": {"mount": "/app"}}, "the image needs"),
        ({"kubeflow": {"host": "localhost:8080"}}, "Begin it with http"),
        ({"volume": "a"}, r"below the line \[kubeflow\]"),
    ],
)
def test_a_fault_in_the_table_is_named(values, words):
    with pytest.raises(InputError, match=words):
        parse_config(values)


def test_a_file_with_a_project_stays_with_vertex_unless_asked():
    both = parse_config({"project": "my-project", "bucket": "gs://b-1", "kubeflow": {"Mount": "/mnt/x/"}})
    assert (client_for(both).name, client_for(both, "Kubeflow").name, both.kubeflow_root) == (
        "vertex",
        "kubeflow",
        "gs://b-1/shardline",
    )
    assert (both.template_config().kubeflow, both.kubeflow.mount) == (None, "/mnt/x")


def test_a_host_is_taken_as_a_browser_shows_it():
    pasted = parse_config({"kubeflow": {"host": "https://example.com/_/pipeline/?ns=team#/runs"}})
    assert pasted.kubeflow.host == "https://example.com/pipeline"
    with pytest.raises(InputError, match="Only Vertex AI has this"):
        pasted.require_cloud()


def test_vertex_needs_no_extension_and_keeps_its_bytes(monkeypatch):
    before = compile_template(TemplateConfig())
    assert "{{$.pipeline_root}}" in before and "{{$.pipeline_root}}" not in compile_template(on_kubeflow())
    monkeypatch.setitem(sys.modules, "kfp.kubernetes", None)
    assert compile_template(TemplateConfig()) == before
    with pytest.raises(InputError, match="pip install"):
        compile_template(on_kubeflow())


def test_a_users_pipeline_gets_the_clusters_steps():
    own = f"{CHECKOUT}/examples/pipelines/own_check.py:checked_training"
    text = compile_template(on_kubeflow(volume="images"), pipeline=own)
    assert "entries.train(" in text and "pipeline_google" not in text and "defaultPipelineRoot" not in text
    with pytest.raises(InputError, match='platform="kubeflow"'):
        compile_template(on_kubeflow(), pipeline=shardline.components().pipeline)


@pytest.mark.parametrize(
    ("cluster", "count", "expected"),
    [
        ({}, 10**6, ("3", "10Gi")),
        ({"step_memory": "40Gi"}, 9, ("3", "40Gi")),
        ({"cpus": 64}, 10**6, ("32", "128Gi")),
        ({"cpus": 8, "memory": "6G"}, 9, ("4", "6G")),
    ],
)
def test_a_step_asks_for_no_more_than_a_replica(cluster, count, expected):
    assert platform_of(on_kubeflow(**cluster)).step_resources(count, 0) == expected


def step_resources(count, **cluster):
    deployment = on_kubeflow(**cluster)
    cpu, memory = platform_of(deployment).step_resources(count, 0)
    values = {"pipelinechannel--plan-cpu": cpu, "pipelinechannel--plan-memory": memory}
    values |= {"pipelinechannel--cpu": cpu, "pipelinechannel--memory": memory}
    executors = next(yaml.safe_load_all(compile_template(deployment)))["deploymentSpec"]["executors"]
    return {
        name.removeprefix("exec-"): resources_of(each["container"], values)
        for name, each in executors.items()
    }


@pytest.mark.parametrize("cluster", [{}, {"cpus": 30, "memory": "200Gi"}, {"memory": "1.5Gi"}])
def test_the_steps_fit_a_small_node_whatever_the_size_of_the_data_and_the_replicas(cluster):
    steps = step_resources(10**6, **cluster)
    assert all(fits_a_small_node(steps[name]) for name in ("convert", "prepare", "evaluate"))


def test_step_memory_is_reserved_for_every_step_that_holds_data():
    steps = step_resources(9, step_memory="40Gi")
    assert {steps[name]["requests"]["memory"] for name in ("plan", "prepare", "evaluate")} == {"40960Mi"}
    assert steps["prepare"]["limits"]["memory"] == "40Gi" and steps["train"]["requests"]["memory"] == "512Mi"


def test_the_template_holds_only_what_older_servers_know():
    """They read it strictly: a user came with 2.16, and a deadline for the whole run with 2.17."""
    spec, platform = yaml.safe_load_all(compile_template(on_kubeflow(volume="images")))
    assert platform["platforms"]["kubernetes"].keys() == {"deploymentSpec"}
    extras = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert [name for name, each in extras.items() if "activeDeadlineSeconds" in each] == ["exec-plan"]
    assert "securityContext" not in str(extras)
    for executor in spec["deploymentSpec"]["executors"].values():
        assert str(executor["container"]["command"]).count("umask 002") == 1


def test_the_clusters_images_have_a_notebooks_user_and_those_of_vertex_keep_root():
    stages = re.findall(r"(?ms)^FROM \S+ AS (\S+)(.*?)(?=^FROM |\Z)", (CHECKOUT / "Dockerfile").read_text())
    users = {name: re.findall(r"(?m)^USER (.+)", text) for name, text in stages}
    assert (
        users["kubeflow-cpu"] == users["kubeflow-gpu"] == ["1000:100"] and users["cpu"] == users["gpu"] == []
    )


def test_auto_reckons_with_the_clusters_own_cpus():
    def seconds(cpus):
        return candidates_for(Settings(hardware="cpu"), 1000, replica_cpus=cpus)[0].seconds

    assert seconds(platform_of(on_kubeflow(cpus=2)).replica_cpus) == 8 * seconds(0)


def planned(data, root=None, **settings):
    cluster = KubeflowCluster(volume="images", mount=str(Path("volume").absolute()))
    arguments = {"data": data, "root": f"{cluster.mount}/out" if root is None else root, "custom_loop": False}
    arguments |= {
        "deployment": TemplateConfig(**IMAGES, kubeflow=cluster).model_dump_json(),
        "run_id": "uuid",
    }
    overrides = ", ".join(f"{name}={value}" for name, value in settings.items()) or "none"
    return entries.plan(
        entries.STEPS_VERSION, **arguments, overrides=overrides, pipeline_root="", project="", region=""
    )


def artifact(kind, name):
    """The cluster keeps its own artifacts in S3, for which the steps have no keys."""
    made = kind(uri=f"s3://mlpipeline/{name}")
    made.set_path(str(Path(name).absolute()))
    return made


def test_the_steps_leave_their_files_where_the_launcher_looks(kubernetes, capsys):
    data, code = draw(Path("volume/images").absolute()), Path("volume/tiny_models.py").absolute()
    code.write_text(Path(TINY["code"]).read_text())
    folder = planned(data, **TINY | {"code": code, "workers": 0}).run
    plan = RunPlan.of_run(folder)
    pages = [artifact(dsl.HTML, name) for name in ("data.html", "run.html")]
    dataset, model, champion = (
        artifact(dsl.Dataset, "dataset"),
        artifact(dsl.Model, "model"),
        artifact(dsl.Model, "champion"),
    )
    entries.prepare(folder, pages[0], dataset)
    assert not kubernetes.created  # the plan step only asked
    run(plan.job())
    assert entries.train(folder) == "" and not kubernetes.created  # nor does a finished model need a job
    metrics = artifact(dsl.Metrics, "metrics")
    entries.evaluate(folder, dataset, model, metrics, artifact(dsl.ClassificationMetrics, "matrix"), pages[1])
    assert Path("run.html").read_bytes() == Path(folder, "report.html").read_bytes()
    assert entries.register(folder, model, "") == "promoted"
    assert tuple(entries.result(folder, champion)) == ("promoted", 1, False)
    assert "<html" in Path("data.html").read_text() and "accuracy" in metrics.metadata
    assert all(each.uri.startswith("s3://") for each in (*pages, dataset, model, champion))
    assert (
        json.loads(Path("champion").read_text()).items() >= {"folder": plan.job().model, "version": 1}.items()
    )
    assert dataset.metadata["folder"] == plan.job().data and not Path("s3:").exists()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"root": "auto"}, "Set root to"),
        ({"root": "minio://mlpipeline/out"}, "minio://mlpipeline/out"),
        ({"data": "/elsewhere"}, "data must be under"),
        ({"data": "projects/my-project/locations/us-central1/datasets/1"}, "managed datasets"),
        ({"corrections": "/home/c.csv"}, "corrections must be under"),
        ({"strategy": "spot"}, "Only Vertex AI has strategy"),
        ({}, "rights of KFP's pipeline-runner role"),
    ],
)
def test_the_plan_step_refuses_before_anything_is_converted(kubernetes, capsys, given, words):
    kubernetes.refusals["jobs"] = 'jobs.batch is forbidden: User "x" cannot create resource "jobs"'
    with pytest.raises(SystemExit, match="2"):
        planned(**{"data": draw(Path("volume/images").absolute(), per_class=12)} | given)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("there", "hours"), [(None, 91), (0, 0), (3600, 1)])
def test_the_plan_step_gives_the_run_a_deadline_unless_it_has_one(kubernetes, there, hours):
    kubernetes.workflow["spec"] = {} if there is None else {"activeDeadlineSeconds": there}
    platform_of(on_kubeflow()).check_admission(plan_for(Settings(), on_kubeflow()))
    assert kubernetes.workflow["spec"] == {"activeDeadlineSeconds": hours * 3600}


def test_the_runs_deadline_allows_for_a_queue_and_for_much_data(kubernetes):
    queued = on_kubeflow(queue="gpus")
    platform_of(queued).check_admission(plan_for(Settings(), queued, data_count=5_000_000))
    assert kubernetes.workflow["spec"]["activeDeadlineSeconds"] > (7 * 24 + 2 * 100) * 3600


def test_a_run_that_may_not_set_its_deadline_goes_on(kubernetes, capsys):
    kubernetes.refusals["workflows"] = 'User "x" cannot get resource "workflows"'
    platform_of(on_kubeflow()).check_admission(plan_for(Settings(), on_kubeflow()))
    assert "has no deadline" in capsys.readouterr().err


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="Only root can give a folder away")
@pytest.mark.parametrize(("folder", "mode"), [("volume", 0o755), ("volume/out/image-classifier", 0o700)])
def test_a_root_that_another_user_owns_gives_one_message(folder, mode):
    """The step is root without capabilities, as it is from KFP 2.16."""
    data, folder = draw(Path("volume/images").absolute(), per_class=12), Path(folder).absolute()
    folder.mkdir(mode, parents=True, exist_ok=True)
    os.chown(folder, 1000, 100)
    step = f"import sys; sys.path.insert(0, {str(CHECKOUT)!r}); from {__name__} import planned; planned({str(data)!r})"
    without_rights = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    ended = subprocess.run([*without_rights, sys.executable, "-c", step], capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert f"{folder}. It belongs to uid 1000 " in line and "runs as uid 0." in line and ended.returncode == 2


def test_a_preset_warns_that_it_chooses_no_card():
    def warnings(hardware, **cluster):
        return platform_of(on_kubeflow(**cluster)).announce(Settings(hardware=hardware), "run")

    assert "any kind" in warnings("a100x4")[0]
    assert not (warnings("gpux4") or warnings("cpu") or warnings("a100x4", node_selector={"card": "a100"}))


def test_the_registry_of_a_volume_that_is_not_here_says_so():
    Path("shardline.toml").write_text('[kubeflow]\nvolume = "images"\nmount = "/not-mounted"')
    assert "/not-mounted/shardline on the cluster's volume" in refusal("models", "list")

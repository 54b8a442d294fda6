"""`shardline doctor` for Kubeflow. It changes nothing, and looks at the cluster itself where a kubeconfig lets it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kfp_server_api import HealthzServiceApi

from components.hardware import gpus_of
from components.platforms.kubeflow import job_spec
from components.platforms.kubeflow.viewer import NoView, can_hold
from components.platforms.platform import platform_of
from components.run.plan import files_named_by
from components.template_config import UNPUBLISHED_IMAGE, KubeflowCluster, TemplateConfig
from pipelines.config import Config, KubeflowTable
from pipelines.kubeflow import runs, versions
from pipelines.kubeflow.run_pods import RunPods, viewer_for
from pipelines.kubeflow.schedules import Schedules
from pipelines.kubeflow.server import Server, Unreachable
from pipelines.remote.reporting import Finding, Findings, findings_of
from pipelines.template import Template, is_file, is_template, name_and_version, publish_command
from trainer import storage
from trainer.errors import InputError
from trainer.settings import Settings, parse_settings
from trainer.workspace import Workspace

LEAST_VERSION, ADVISED_VERSION = (2, 5), (2, 14)


def examine(
    config: Config, raw_settings: Mapping[str, Any], data: str | None, reference: str, custom_loop: bool
) -> list[dict[str, Any]]:
    """The findings of every check. `reference` names the template."""
    doctor = _Doctor(config, raw_settings, data, reference, custom_loop)
    checks = {
        "server": doctor.connect,
        "template": doctor.read_template,
        "images": doctor.images,
        "locations": doctor.locations,
        "volume": doctor.volume,
        "hardware": doctor.hardware,
        "running": doctor.running,
        "schedules": doctor.schedules,
    }
    return [found for name, check in checks.items() for found in findings_of(name, _with_outages(check))]


def _with_outages(check: Callable[[], Findings]) -> Callable[[], Findings]:
    def findings() -> Findings:
        try:
            yield from check()
        except Unreachable as error:
            yield Finding("problem", str(error), outage=True)
        except NoView as error:
            yield Finding("warning", f"Not checked against the cluster, which needs a kubeconfig: {error}.")

    return findings


@dataclass
class _Doctor:
    """The checks. Those that need the server are skipped without it, since each would repeat the same finding."""

    config: Config
    raw_settings: Mapping[str, Any]
    data: str | None
    reference: str
    custom_loop: bool
    server: Server | None = None
    template: Template | None = None

    @property
    def table(self) -> KubeflowTable:
        return self.config.kubeflow or KubeflowTable()

    @property
    def namespace(self) -> str | None:
        return self.server.namespace if self.server else self.table.namespace

    @property
    def template_config(self) -> TemplateConfig:
        return (
            self.template.template_config
            if self.template
            else self.config.template_config(platform="kubeflow")
        )

    @property
    def cluster(self) -> KubeflowCluster:
        return self.template_config.kubeflow or KubeflowCluster()

    @property
    def settings(self) -> Settings:
        return parse_settings((self.template.settings if self.template else {}) | dict(self.raw_settings))

    def connect(self) -> Findings:
        server = Server(self.table)
        listing = server.client.experiments.experiment_service_list_experiments
        server.call(listing, namespace=server.namespace, page_size=1)  # the health check needs no login
        self.server, version = server, _version_of(server)
        numbers = tuple(map(int, re.findall(r"\d+", version)[:2])) if re.match(r"v?\d+\.\d", version) else ()
        if numbers and numbers < LEAST_VERSION:
            raise InputError(
                f"Kubeflow Pipelines {version} cannot run the template. Upgrade to 2.14 or later."
            )
        if numbers and numbers < ADVISED_VERSION:
            yield Finding(
                "warning",
                f"Kubeflow Pipelines {version} retries no step from plan to register, and lets an autoscaler "
                "evict the train step. Upgrade to 2.14 or later.",
            )
        else:
            yield Finding("ok", f"Kubeflow Pipelines answers. Its version is {version}.")

    def read_template(self) -> Findings:
        if is_file(self.reference):
            template, name = Template.load(self.reference), self.reference
        elif self.server:
            pipeline, wanted = name_and_version(self.reference, self.custom_loop)
            if not (version := versions.Versions(self.server, pipeline).find(wanted)):
                raise InputError(
                    f"Kubeflow has no version {wanted} of the pipeline {pipeline}. {publish_command(pipeline)} "
                    "makes one."
                )
            template, name = versions.template_of(self.server, version), version.display_name
        else:
            return
        if (cluster := template.template_config.kubeflow) is None:
            raise InputError(
                "That template is for Vertex AI. Compile or publish one with --platform kubeflow."
            )
        self.template = template
        runs.refuse_stale(self.config, cluster)
        yield Finding("ok", f"{name} agrees with [kubeflow].")

    def images(self) -> Findings:
        if not self.template_config.published:
            raise InputError(
                "No image is named. Build the Dockerfile's targets kubeflow-cpu and kubeflow-gpu, push them, and "
                "name them as cpu_image and gpu_image in shardline.toml."
            )
        for key in ("cpu_image", "gpu_image"):
            used, named = getattr(self.template_config, key), getattr(self.config, key)
            if named and named != used:
                yield Finding("warning", f"{key} is {named}, but the template has {used}. Publish again.")
            elif used != UNPUBLISHED_IMAGE:
                yield Finding("ok", f"{key} is {used}. Only a run shows whether the cluster can pull it.")

    def locations(self) -> Findings:
        root = self.config.kubeflow_root or self.template_config.root
        # With a bucket, this machine's files are uploaded at the start of a run.
        files = {} if storage.is_bucket(root) else files_named_by(self.settings)
        places = {"root": root} | ({"data": self.data} if self.data else {})
        places |= {} if self.settings.unlabelled == "none" else {"unlabelled": self.settings.unlabelled}
        platform_of(self.template_config).check_locations(**places | files)
        for name, location in places.items():
            where = "in a bucket" if storage.is_bucket(location) else f"on the volume {self.cluster.volume}"
            yield Finding("ok", f"{name} is {location}, {where}.")
            try:
                if storage.scheme(location) == "s3":
                    storage.exists(storage.join(location, "_"))
            except (InputError, OSError) as error:
                yield Finding("warning", f"This machine cannot read {name}, though the pods may. {error}")

    def volume(self) -> Findings:
        if not (name := self.cluster.volume):
            return
        viewer = viewer_for(self.namespace)
        claim = next((each for each in viewer.claims() if each.metadata.name == name), None)
        if claim is None:
            raise InputError(
                f"The namespace {viewer.namespace} of your kubeconfig's cluster has no PersistentVolumeClaim "
                f"{name}, so every step would stay pending. Make it, or change volume under [kubeflow]."
            )
        if "ReadWriteMany" in claim.spec.access_modes:
            yield Finding("ok", f"The claim {name} is ReadWriteMany.")
        else:
            yield Finding(
                "warning",
                f"Only one node at a time can mount the claim {name}. Use one that is ReadWriteMany.",
            )

    def hardware(self) -> Findings:
        settings, cluster = self.settings, self.cluster
        platform = platform_of(self.template_config)
        platform.check_settings(settings)
        yield from (Finding("warning", text) for text in platform.announce(settings, ""))
        step, replica = (
            job_spec.step_requests(cluster),
            job_spec.requests(cluster, gpus_of(settings)),
        )
        needs: tuple[tuple[str, dict[str, str], dict[str, str], str], ...] = (
            ("A step", step, {}, "step_memory under [kubeflow]"),
            (
                "A replica",
                replica,
                cluster.node_selector,
                "hardware, or cpus, memory or node_selector under [kubeflow]",
            ),
        )
        for who, asked, _, _ in needs:
            yield Finding(
                "ok", f"{who} needs a node that has this free: {job_spec.describe_requests(asked)}."
            )
        present = viewer_for(self.namespace).nodes()
        for who, asked, selector, keys in needs:
            if not any(can_hold(node, asked, selector) for node in present):
                yield Finding(
                    "warning",
                    f"{who} fits none of the cluster's {len(present)} nodes, and stays pending unless an "
                    f"autoscaler adds one that it fits. Change {keys}.",
                )

    def running(self) -> Findings:
        if not (server := self.server):
            return
        listed = server.every(server.client.runs.run_service_list_runs, "runs", namespace=server.namespace)
        under_way = [(run, _template_of(server, run)) for run in listed if run.state not in runs.ENDED]
        viewer, ours = (
            viewer_for(server.namespace),
            [(run, template) for run, template in under_way if template],
        )
        for run, template in ours:
            given = (run.runtime_config and run.runtime_config.parameters) or {}
            workspace = Workspace.of(*(template.plan_value(key, given) for key in ("root", "model_name")))
            troubles = RunPods(viewer, run.run_id, workspace.run(run.run_id)).troubles()
            end = (
                f"kubectl -n {viewer.namespace} patch $(kubectl -n {viewer.namespace} get workflows -o name -l "
                f'pipeline/runid={run.run_id}) --type merge -p \'{{"spec":{{"activeDeadlineSeconds":0}}}}\''
            )
            told = (
                f"The run {run.display_name} is under way. To end it, choose Terminate at "
                f"{server.link(f'runs/details/{run.run_id}')} or run `{end}`."
            )
            yield Finding("warning" if troubles else "ok", " ".join([told, *troubles]))
        if not ours:
            yield Finding("ok", "No run is under way.")

    def schedules(self) -> Findings:
        if not self.server:
            return
        active = [each for each in Schedules(self.server).describe_all() if each["state"] == "active"]
        for each in active:
            yield Finding(
                "ok",
                f"{each['name']} starts a run at `{each['cron']}`. To stop it, run `shardline schedule pause "
                f"{each['name']} --platform kubeflow`.",
            )
        if not active:
            yield Finding("ok", "No schedule is active.")


def _version_of(server: Server) -> str:
    """The server's version, read from the raw reply because the client's model has no field for it."""
    service = HealthzServiceApi(server.client.runs.api_client)
    server.call(service.healthz_service_get_healthz)
    return str(json.loads(service.api_client.last_response.data).get("tag_name") or "unknown")


def _template_of(server: Server, run: Any) -> Template | None:
    """The run's template, or None if it is not one of Shardline's."""
    reference = run.pipeline_version_reference
    if not (spec := run.pipeline_spec) and reference and reference.pipeline_version_id:
        version = versions.fetch(server, reference.pipeline_id, reference.pipeline_version_id)
        spec = version and version.pipeline_spec
    spec = spec and spec.get("pipeline_spec", spec)
    return Template(spec) if spec and is_template(json.dumps(spec).encode()) else None

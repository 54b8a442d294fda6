"""Training quota. Vertex refuses a job that asks for more than the limit, so it is best read beforehand."""

from dataclasses import dataclass

from google.api_core import exceptions

from components.platforms.vertex import clients
from components.platforms.vertex.hardware import machine_for
from trainer.errors import InputError
from trainer.settings import Settings

READ_SECONDS = 10  # a check that may be skipped is not worth a long wait
READER_ROLE = "roles/serviceusage.serviceUsageViewer"
_CHIP_IN_METRIC = {"rtx6000": "rtx_pro_6000"}


@dataclass(frozen=True)
class Need:
    """What the training job takes of one quota."""

    metric: str
    amount: int
    unit: str


def check_quota(project: str, region: str, settings: Settings) -> None:
    """Refuses a job above a limit. A limit that cannot be read refuses nothing: Vertex still enforces it."""
    for need in needs(settings):
        limit = read_limit(project, region, need.metric)
        if limit is not None and need.amount > limit:
            raise InputError(shortage(project, region, settings, need, limit))


def needs(settings: Settings) -> list[Need]:
    machine, found = machine_for(settings), []
    prefix = "custom_model_training_" + ("" if settings.strategy == "standard" else "preemptible_")
    chip = _CHIP_IN_METRIC.get(machine.chip, machine.chip.replace("-", "_"))
    if machine.accelerator != "cpu":
        metric = f"nvidia_{chip}_gpus" if machine.accelerator == "gpu" else f"tpu_{chip}"
        found.append(Need(prefix + metric, machine.devices * settings.replicas, machine.chip))
    # How other families and Spot machines count their vCPUs is not known well enough to refuse on it.
    if machine.machine_type.startswith(("n1-", "e2-")) and settings.strategy == "standard":
        cpus = int(machine.machine_type.rpartition("-")[2])
        found.append(Need(prefix + "cpus", cpus * settings.replicas, "vCPUs"))
    return found


def read_limit(project: str, region: str, metric: str) -> float | None:
    """The project's limit in that region, which may be infinite. None when it cannot be read."""
    url = (
        f"https://serviceusage.googleapis.com/v1beta1/projects/{project}/services/{clients.SERVICE}"
        f"/consumerQuotaMetrics/{clients.SERVICE}%2F{metric}"
    )
    try:
        with clients.translated():
            reply = clients.http("GET", url, seconds=READ_SECONDS, params={"view": "FULL"}).json()
    except (exceptions.GoogleAPIError, InputError, OSError):
        return None
    limits = []
    for limit in reply.get("consumerQuotaLimits", []):
        # The region's own bucket wins over the one without dimensions. JSON leaves out a limit of 0.
        stated = {
            bucket.get("dimensions", {}).get("region"): int(bucket.get("effectiveLimit", 0))
            for bucket in limit.get("quotaBuckets", [])
            if bucket.get("dimensions", {}) in ({}, {"region": region})
        }
        if (value := stated.get(region, stated.get(None))) is not None:
            limits.append(float("inf") if value < 0 else value)
    return min(limits, default=None)


def shortage(project: str, region: str, settings: Settings, need: Need, limit: float) -> str:
    return (
        f"hardware={settings.hardware} with replicas={settings.replicas} needs {need.amount} {need.unit}, and "
        f"the quota {need.metric} of {project} in {region} is {limit}. {clients.QUOTA_REMEDY}"
    )

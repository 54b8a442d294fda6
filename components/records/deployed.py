"""endpoint.json: what a run's deploy step left on the endpoint. Nothing here needs Google's client."""

from trainer.settings import Settings
from trainer.storage.documents import Document
from trainer.trainers.trainer import trainer_for

DEPLOYED = "endpoint.json"  # in the run's folder


class Deployed(Document):
    FORMAT = "shardline.deployed"

    endpoint: str  # its resource name
    version: int
    changed: bool
    traffic: dict[str, int]  # percent of the endpoint's requests, for each of this model's versions on it
    removed: list[int]
    try_out: str  # blank when the version was serving already
    summary: str
    warnings: list[str]


def default_machine(region: str) -> str:
    """The default machine for prediction. The Tel Aviv region offers N1 machines only with a GPU."""
    return "n2-standard-4" if region == "me-west1" else "n1-standard-4"


def deploys(settings: Settings) -> bool:
    """Whether a run with these settings deploys its champion, on a platform that can."""
    return settings.endpoint != "none" and not settings.trial and trainer_for(settings).uses_dataset


def custom_loop_warnings(settings: Settings) -> list[str]:
    """An endpoint is only a warning, because one shardline.toml serves both the classifier and a custom loop."""
    if settings.endpoint == "none" or settings.trial or trainer_for(settings).uses_dataset:
        return []
    return [f"A custom loop registers no model, so nothing is deployed to the endpoint {settings.endpoint}."]


def billing(settings: Settings, region: str) -> str:
    replicas = "1" if settings.endpoint_replicas == "auto" else settings.endpoint_replicas
    machine = default_machine(region) if settings.endpoint_machine == "auto" else settings.endpoint_machine
    is_auto = "auto" in (settings.endpoint_replicas, settings.endpoint_machine)
    kept = " (or the machines that it has now)" if is_auto else ""
    twice = " Two versions share the traffic, and each is billed." if settings.endpoint_traffic < 100 else ""
    return (
        f"{settings.endpoint}: {replicas} x {machine}{kept}, billed all day, with or without requests, "
        f"until `shardline undeploy`.{twice}"
    )

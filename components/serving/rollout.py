"""Brings an endpoint to a version: try it, deploy it, move the traffic, remove what has none.

Each stage goes by what Vertex shows and not by a journal, so any later attempt finishes an earlier one.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator

from google.api_core import exceptions
from google.cloud import aiplatform_v1 as api

from components.deployment import Deployment
from components.platforms.vertex import clients
from components.registry import Registry, Version, lease
from components.serving import traffic
from components.serving.endpoint import Endpoint, labelled
from components.serving.record import DEFAULT_MACHINE, Deployed
from components.serving.traffic import Placed
from components.serving.try_out import Passed, examination_for, try_out
from trainer import storage
from trainer.errors import InputError, PermanentError
from trainer.host import progress
from trainer.settings import Settings, digest

FOLDER = "endpoint"  # in the workspace
TRY_OUT_LABEL = "shardline-try-out"
UNFINISHED = "Machines without traffic may still be billed. `shardline deploy` or the next run removes them."


def roll_out(
    registry: Registry,
    parent: str,
    settings: Settings,
    deployment: Deployment,
    run_id: str = "",
    version: int | None = None,
) -> Deployed:
    """Without `version`, whichever is the default when the traffic moves. Without `run_id`, a person asks."""
    holder = f"run {run_id}" if run_id else f"`shardline deploy` {secrets.token_hex(4)}"
    # Not the registry's lease: a rollback must not wait the half hour that this can take.
    with lease.held(registry.workspace, holder, guarding=FOLDER) as confirm_lease:
        rollout = _Rollout(registry, parent, settings, deployment, confirm_lease)
        try:
            with _translated(settings.endpoint):
                return rollout.run(version, by_hand=not run_id)
        except lease.LeaseLost:
            raise  # what is there now is the other writer's
        except Exception:
            rollout.tidy_after_failure()
            raise
        except KeyboardInterrupt:
            progress.warn(UNFINISHED)
            raise


def check_endpoint(parent: str, settings: Settings) -> None:
    """What can be refused before training."""
    with _translated(settings.endpoint):
        found = Endpoint(f"{parent}/endpoints/{settings.endpoint}").read()
    traffic.own_share(settings.endpoint, found.traffic_split, _placed(found, settings.model_name))


class _Rollout:
    def __init__(
        self,
        registry: Registry,
        parent: str,
        settings: Settings,
        deployment: Deployment,
        confirm_lease: Callable[[], None],
    ) -> None:
        self.registry, self.parent, self.settings, self.deployment = registry, parent, settings, deployment
        self.confirm_lease = confirm_lease
        self.endpoint = Endpoint(f"{parent}/endpoints/{settings.endpoint}", confirm_lease)
        self.labels = {"shardline-model": settings.model_name}
        self.try_out_mark = digest(registry.workspace.location)

    def run(self, number: int | None, by_hand: bool) -> Deployed:
        self._remove_try_outs()
        before = self.endpoint.settled()
        version = self._wanted(number)
        while True:
            passed = self._place(version)
            if (latest := self._wanted(number)).version == version.version:
                break
            progress.say(f"Version {latest.version} has become the default meanwhile.")
            version = latest

        def split_for(found: api.Endpoint) -> dict[str, int]:
            if (new := self._find(found, version)) is None:
                raise OSError(
                    f"Version {version.version} was taken off {self.endpoint.id} meanwhile. Try again."
                )
            ours, percent = self._ours(found), self.settings.endpoint_traffic
            # A weekly run must not undo a share that a person has raised.
            return traffic.split_for(self.endpoint.id, found.traffic_split, ours, new, percent, by_hand)

        self.endpoint.shift(split_for)
        self._remove_idle()
        return self._described(before, latest, passed)

    def tidy_after_failure(self) -> None:
        for remove in (self._remove_try_outs, self._remove_idle):
            try:
                with _translated(self.endpoint.id):
                    remove()
            except (PermanentError, OSError) as error:  # the first fault is the one to raise
                progress.warn(f"{error} {UNFINISHED}")

    def _wanted(self, number: int | None) -> Version:
        version = self.registry.champion() if number is None else self.registry.get(number)
        if version is None:
            raise InputError("There is no default version to deploy: no run has been promoted yet.")
        return version

    def _place(self, version: Version) -> Passed | None:
        """Has the version on the endpoint, tried, and with no more traffic than it had."""
        found = self.endpoint.read()
        ours = self._ours(found)
        traffic.own_share(self.endpoint.id, found.traffic_split, ours)
        model = api.DeployedModel(
            model=f"{self.parent}/models/{self.settings.model_name}@{version.version}",
            display_name=f"{self.settings.model_name}-{version.version}",
            dedicated_resources=self._machines(found),
        )
        serving = any(placed.version == version.version and placed.percent for placed in ours)
        passed = None if serving else self._tried(version, model)
        if self._find(found, version) is None:
            progress.say(f"Deploying version {version.version} to the endpoint {self.endpoint.id}")
            self.endpoint.create(self.deployment, self.labels)
            self.endpoint.deploy(model, lambda now: self._find(now, version) is not None)
        return passed

    def _tried(self, version: Version, model: api.DeployedModel) -> Passed:
        """On an endpoint of its own, because a shared endpoint lets nobody ask a model that has no traffic."""
        identity = digest(version.model, version.lineage and version.lineage.created)  # numbers can be reused
        name = f"version-{version.version}-{identity}.json"
        location = storage.join(self.registry.workspace.location, FOLDER, name)
        if passed := Passed.find(location):
            return passed
        examination = examination_for(version)
        # A new id each time: whether a deleted endpoint's id is free at once is not documented.
        apart = Endpoint(
            f"{self.parent}/endpoints/{TRY_OUT_LABEL}-{secrets.token_hex(6)}", self.confirm_lease
        )
        progress.say(f"Trying version {version.version} on the temporary endpoint {apart.id}")
        single = api.DeployedModel(model)
        single.dedicated_resources = api.DedicatedResources(
            machine_spec=model.dedicated_resources.machine_spec, min_replica_count=1
        )
        apart.create(self.deployment, self.labels | {TRY_OUT_LABEL: self.try_out_mark})
        apart.deploy(single, lambda now: bool(now.deployed_models))
        apart.shift(lambda now: {now.deployed_models[0].id: 100})
        passed = try_out(version.version, examination, apart.predict)
        passed.save(location)
        apart.delete()
        return passed

    def _machines(self, found: api.Endpoint) -> api.DedicatedResources:
        """Those of the busiest version unless a setting says otherwise, so that scaling set in the console lasts."""
        machines = api.DedicatedResources(machine_spec={"machine_type": DEFAULT_MACHINE}, min_replica_count=1)
        if ours := self._ours(found):
            busiest = _resources(found, max(ours, key=lambda placed: placed.percent))
            machines = api.DedicatedResources(busiest or machines)
        if self.settings.endpoint_machine not in ("auto", machines.machine_spec.machine_type):
            machines.machine_spec = api.MachineSpec(machine_type=self.settings.endpoint_machine)
        if self.settings.endpoint_replicas not in ("auto", machines.min_replica_count):
            machines.min_replica_count = machines.max_replica_count = int(self.settings.endpoint_replicas)
            machines.required_replica_count = 0
        return machines

    def _find(self, found: api.Endpoint, version: Version) -> Placed | None:
        """The version's busiest copy on machines that suit the settings."""
        copies = [
            placed
            for placed in self._ours(found)
            if placed.version == version.version
            and self.settings.endpoint_machine
            in ("auto", _resources(found, placed).machine_spec.machine_type)
            and self.settings.endpoint_replicas in ("auto", _resources(found, placed).min_replica_count)
        ]
        return max(copies, key=lambda placed: placed.percent, default=None)

    def _ours(self, found: api.Endpoint) -> list[Placed]:
        return _placed(found, self.settings.model_name)

    def _remove_try_outs(self) -> None:
        for name in labelled(self.parent, TRY_OUT_LABEL, self.try_out_mark):
            Endpoint(name, self.confirm_lease).delete()

    def _remove_idle(self) -> None:
        for placed in self._ours(self.endpoint.settled()):
            if not placed.percent:
                progress.say(f"Removing version {placed.version}, which has no traffic")
                self.endpoint.undeploy(placed.id)

    def _described(self, before: api.Endpoint, version: Version, passed: Passed | None) -> Deployed:
        then, now = set(self._ours(before)), set(self._ours(self.endpoint.read()))
        shares = {
            number: sum(placed.percent for placed in now if placed.version == number)
            for number in sorted({placed.version for placed in now}, reverse=True)
        }
        removed = sorted({placed.version for placed in then} - shares.keys())
        served = " and ".join(f"version {number} ({percent}%)" for number, percent in shares.items())
        summary = f"{self.endpoint.id} {'still' if then == now else 'now'} serves {served}."
        summary += "".join(f" Version {number} was removed." for number in removed)
        warnings = list(passed.warnings) if passed else []
        if len(shares) > 1:
            warnings.append(
                f"{len(shares)} versions are deployed, and each is billed. `shardline deploy --set "
                f"endpoint={self.endpoint.id} --set endpoint_traffic=100` leaves only the default."
            )
        if not version.default:
            warnings.append(
                f"Version {version.version} is not the default, so the next run with this endpoint replaces it. "
                f"`shardline models promote {version.version}` makes it stay."
            )
        for warning in warnings:
            progress.warn(warning)
        return Deployed(
            endpoint=self.endpoint.name,
            version=version.version,
            changed=then != now,
            traffic={str(number): percent for number, percent in shares.items()},
            removed=removed,
            try_out=passed.summary if passed else "",
            summary=summary,
            warnings=warnings,
        )


def _placed(found: api.Endpoint, model_name: str) -> list[Placed]:
    """Vertex writes the project's number where we write its id, so the endpoint's own name is the one to match."""
    ours = f"{found.name.rpartition('/endpoints/')[0]}/models/{model_name}"
    return [
        Placed(model.id, int(model.model_version_id), found.traffic_split.get(model.id, 0))
        for model in found.deployed_models
        if _same_model(model.model.partition("@")[0], ours)
    ]


def _same_model(one: str, other: str) -> bool:
    (_, project, *rest), (_, other_project, *other_rest) = one.split("/"), other.split("/")
    comparable = project.isdecimal() == other_project.isdecimal()
    return rest == other_rest and (project == other_project or not comparable)


def _resources(found: api.Endpoint, placed: Placed) -> api.DedicatedResources:
    return next(model for model in found.deployed_models if model.id == placed.id).dedicated_resources


@contextlib.contextmanager
def _translated(endpoint: str) -> Iterator[None]:
    try:
        with clients.translated():
            yield
    except exceptions.Conflict as error:  # another change is in flight
        raise OSError(f"Vertex is busy with the endpoint {endpoint}: {clients.reason(error)}") from error
    except exceptions.GoogleAPICallError as error:
        raise InputError(
            f"Vertex refused a step of deploying to the endpoint {endpoint}: {clients.reason(error)} "
            "Mend that, then use `shardline deploy` or run again."
        ) from None

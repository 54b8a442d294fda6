"""One Vertex endpoint. Every change can be asked for again, whatever became of the last attempt."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from google.api_core import exceptions
from google.cloud import aiplatform_v1 as api

from components.deployment import Deployment
from components.platforms.vertex import clients
from components.platforms.vertex.clients import operations
from trainer.host import progress

OPERATION_SECONDS = 3 * 3600  # Vertex gives a deployment at most two hours
PATIENCE_SECONDS = 120  # for a request to be accepted
MOST_REQUEST_BYTES = 1_400_000  # a shared endpoint takes 1.5 MB


class Endpoint:
    def __init__(self, name: str, confirm_lease: Callable[[], None] = lambda: None) -> None:
        self.name = name
        self.parent, _, self.id = name.rpartition("/endpoints/")
        self._confirm_lease = confirm_lease
        self._client = _client(name)

    def read(self) -> api.Endpoint:
        """One that does not exist has no name, and nothing on it."""
        try:
            return self._client.get_endpoint(name=self.name, **clients.PATIENT)
        except exceptions.NotFound:
            return api.Endpoint()

    def settled(self) -> api.Endpoint:
        """After whatever is in flight. A deployment outlives the process that asked for it, and shows only then."""
        try:
            unfinished = operations.under_way(self.name)
        except exceptions.NotFound:
            unfinished = []
        except exceptions.ClientError as error:
            # At worst a version is deployed twice, and the copy without traffic is removed later.
            progress.warn(
                f"The operations of the endpoint {self.id} cannot be listed: {clients.reason(error)}"
            )
            unfinished = []
        for operation in unfinished:
            progress.say(f"Waiting for an earlier change to the endpoint {self.id}")
            with contextlib.suppress(exceptions.NotFound):  # it went with its endpoint
                operations.wait(operation, OPERATION_SECONDS)
        return self.read()

    def create(self, deployment: Deployment, labels: Mapping[str, str]) -> None:
        endpoint = api.Endpoint(display_name=self.id, labels={**deployment.labels, **labels})
        if deployment.encryption_key:
            endpoint.encryption_spec = api.EncryptionSpec(kms_key_name=deployment.encryption_key)
        request = api.CreateEndpointRequest(parent=self.parent, endpoint=endpoint, endpoint_id=self.id)
        self._change(self._client.create_endpoint, request, lambda found: bool(found.name))

    def deploy(self, model: api.DeployedModel, is_there: Callable[[api.Endpoint], bool]) -> None:
        """With no traffic. A split in this request would overwrite any change made in the many minutes it takes."""
        request = api.DeployModelRequest(endpoint=self.name, deployed_model=model)
        self._change(self._client.deploy_model, request, is_there)

    def shift(self, split_for: Callable[[api.Endpoint], Mapping[str, int]]) -> None:
        """Works out the split again whenever someone else changed the endpoint in between."""
        found = self.read()
        for _ in operations.polls(PATIENCE_SECONDS):
            split = dict(split_for(found))
            if split == {id_: percent for id_, percent in found.traffic_split.items() if percent}:
                return
            self._confirm_lease()
            try:
                self._client.update_endpoint(
                    endpoint=api.Endpoint(
                        name=self.name, display_name=found.display_name, traffic_split=split, etag=found.etag
                    ),
                    update_mask={"paths": ["traffic_split"]},
                    **clients.PATIENT,
                )
                return
            except exceptions.ClientError:  # which status a stale etag gets is not documented
                stale, found = found, self.read()
                if found.etag == stale.etag:
                    raise
        raise OSError(f"Something else keeps changing the endpoint {self.id}. Try again later.")

    def undeploy(self, deployed_id: str) -> None:
        """With no split, so Vertex refuses if someone has just given the model traffic."""
        self._change(
            self._client.undeploy_model,
            api.UndeployModelRequest(endpoint=self.name, deployed_model_id=deployed_id),
            lambda found: all(model.id != deployed_id for model in found.deployed_models),
        )

    def delete(self) -> None:
        """With all that is on it."""
        models = self.settled().deployed_models
        self.shift(lambda _: {})
        for model in models:
            self.undeploy(model.id)
        with contextlib.suppress(exceptions.NotFound):  # its operations may go with it
            request = api.DeleteEndpointRequest(name=self.name)
            self._change(self._client.delete_endpoint, request, lambda found: not found.name)

    def predict(self, instances: list[Any], parameters: Mapping[str, Any]) -> list[Any]:
        body = {"instances": instances, "parameters": parameters}
        reply = clients.http("POST", f"{operations.address(self.name)}:predict", json=body)
        return list(reply.json().get("predictions", []))

    def _change(
        self, send: Callable[..., Any], request: Any, is_done: Callable[[api.Endpoint], bool]
    ) -> None:
        """A reply may be lost after the request took effect, so each attempt looks before it asks."""
        fault = None
        for _ in operations.polls(PATIENCE_SECONDS):
            if is_done(self.settled()):
                return
            self._confirm_lease()
            try:
                operation = send(request, timeout=120).operation
            except Exception as error:
                if not (clients.may_pass(error) or isinstance(error, exceptions.Conflict)):
                    raise
                fault = error
                continue
            if not operation.done:
                operations.raise_for_error(operations.wait(operation.name, OPERATION_SECONDS))
            elif operation.error.code:
                raise exceptions.from_grpc_status(operation.error.code, operation.error.message)
            return
        raise OSError(f"Vertex did not take a change to the endpoint {self.id}, try again later: {fault}")


def labelled(parent: str, label: str, value: str) -> list[str]:
    """The names of the endpoints with this label."""
    request = {"parent": parent, "filter": f'labels.{label}="{value}"'}
    found = _client(parent).list_endpoints(request, **clients.PATIENT)
    # Checked again, because the caller deletes them.
    return [endpoint.name for endpoint in found if endpoint.labels.get(label) == value]


def _client(name: str) -> api.EndpointServiceClient:
    return clients.client(api.EndpointServiceClient, name.split("/")[3])

"""Clients for Google's APIs, and their errors in words that a user can act on."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import google.auth
import requests
from google.api_core import exceptions, retry
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import AuthorizedSession

from trainer.errors import InputError
from trainer.storage.bucket import SIGN_IN, is_sign_in_outage

C = TypeVar("C")

ENDPOINT_VARIABLE = "SHARDLINE_API_ENDPOINT"

_PASSING_FAULTS = retry.if_exception_type(
    exceptions.TooManyRequests,
    exceptions.InternalServerError,
    exceptions.BadGateway,
    exceptions.ServiceUnavailable,
    exceptions.GatewayTimeout,
    auth_exceptions.TransportError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)
RETRY = retry.Retry(
    lambda error: _PASSING_FAULTS(error) or is_sign_in_outage(error), initial=0.5, maximum=20, timeout=120
)
# The clients neither retry nor time out by themselves. Pass these to calls that are safe to repeat.
PATIENT: dict[str, Any] = {"retry": RETRY, "timeout": 60}


def client(client_class: type[C], region: str = "") -> C:
    """Any generated client, over REST. Only Vertex AI has a host for each region."""
    host = client_class.DEFAULT_ENDPOINT  # type: ignore[attr-defined]
    if host.startswith("aiplatform."):
        host = f"{region}-{host}"
    options = {"api_endpoint": loopback_endpoint() or host}
    return client_class(transport="rest", credentials=credentials(), client_options=options)  # type: ignore[call-arg]


def http(method: str, url: str, **options: Any) -> requests.Response:
    """For a repeatable call that has no generated client. It retries and raises as those do."""
    if endpoint := loopback_endpoint():
        url = url.replace("https://", f"{endpoint}/", 1)

    @RETRY
    def send() -> requests.Response:
        with AuthorizedSession(credentials()) as session:
            response = session.request(method, url, timeout=60, **options)
        if not response.ok:
            raise exceptions.from_http_response(response)
        return response

    return send()


def loopback_endpoint() -> str:
    """Where the tests' server stands in for every API; blank otherwise."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE, "").rstrip("/")
    if endpoint and urlsplit(endpoint).hostname not in ("127.0.0.1", "localhost", "::1"):
        raise InputError(
            f"{ENDPOINT_VARIABLE} takes a server on this machine, such as http://127.0.0.1:8080."
        )
    return endpoint


def credentials() -> Any:
    return AnonymousCredentials() if loopback_endpoint() else _default_credentials()


@functools.cache
def _default_credentials() -> Any:
    with translated():
        return google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Credential, permission and disabled-API errors become InputError, and an outage OSError."""
    try:
        yield
    except auth_exceptions.DefaultCredentialsError as error:
        detail = f" ({error.args[0]})" if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") else ""
        raise InputError(f"No Google Cloud credentials were found{detail}. {SIGN_IN}") from None
    except (auth_exceptions.RefreshError, exceptions.Unauthorized) as error:
        if is_sign_in_outage(error):
            raise OSError(f"Could not sign in to Google Cloud: {error}") from error
        raise InputError(f"Google Cloud refused your credentials. {SIGN_IN}") from None
    except exceptions.Forbidden as error:
        said = reason(error)
        if disabled := re.search(r"apis/api/([\w.]+)/overview\?project=([\w.:-]+\w)", said):
            service, project = disabled.groups()
            raise InputError(
                f"The API {service} is off. Run `gcloud services enable {service} --project {project}`."
            ) from None
        raise InputError(
            f"Permission denied. Google Cloud said: {said} `shardline init` prints the roles to grant."
        ) from None
    except exceptions.RetryError as error:
        raise OSError(f"Google Cloud could not be reached, try again later: {error.cause}") from error
    except (auth_exceptions.TransportError, exceptions.ServerError, exceptions.TooManyRequests) as error:
        raise OSError(f"Google Cloud failed, try again later: {error}") from error


def reason(error: exceptions.GoogleAPICallError) -> str:
    """The service's own words, without the method and address that the client puts before them."""
    return re.sub(r"^[A-Z]+ \S+: ", "", error.message).rstrip(".") + "."

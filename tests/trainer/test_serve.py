import base64
import contextlib
import json
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.support import refusal
from tests.support.colours import FOUR, draw, write_model
from tests.support.declared_images import png_declaring
from tests.support.services.storage import StorageService
from tests.support.serving import Server, encoded
from trainer import serve
from trainer.prediction.engine import Batcher
from trainer.serve import MAX_BODY_BYTES, MAX_REQUESTS

ROUTE = "/v1/endpoints/12/deployedModels/34"


@pytest.fixture(scope="module")
def server():
    """Started as Vertex starts it, with the model in a bucket."""
    with StorageService() as service, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", service.url)
        environment = {
            "AIP_STORAGE_URI": write_model(f"{service.create_bucket()}/copy", FOUR),
            "AIP_HTTP_PORT": "0",
            "AIP_HEALTH_ROUTE": ROUTE,
            "AIP_PREDICT_ROUTE": f"{ROUTE}:predict",
        }
        with Server([sys.executable, "-m", "trainer.serve"], **environment) as server:
            server.first_answers = server.health(), server.predict(["x"]).status_code
            yield server.ready()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = draw(tmp_path_factory.mktemp("images"), per_class=1)
    return {name: encoded(Path(folder, name, "0-0.png")) for name in FOUR}


def labels(reply):
    assert reply.status_code == 200, reply.text
    return [prediction.get("label") for prediction in reply.json()["predictions"]]


def test_it_listens_on_loopback_before_the_model_has_loaded(server):
    assert urlsplit(server.url).hostname == "127.0.0.1"
    assert server.first_answers == (503, 503)


def test_every_form_of_instance(server, images):
    text = images["red"]
    raw = base64.b64decode(text)
    forms = [
        {"b64": text},  # what a batch job makes of a list of files
        {"data": {"b64": text}},
        {"image_bytes": {"b64": text}, "key": "a"},
        {"content": text, "mimeType": "image/png"},
        text,
        f"data:image/png;base64,{text}",
        base64.encodebytes(raw).decode(),
        base64.urlsafe_b64encode(raw).decode().rstrip("="),
    ]
    reply = server.predict(forms)
    assert labels(reply) == ["red"] * len(forms)
    assert reply.json()["predictions"][2]["key"] == "a"


def test_a_large_batch_keeps_its_order_around_a_bad_image(server, images):
    instances = [images[name] for name in FOUR] * 70
    instances[130] = base64.b64encode(b"some text").decode()
    reply = server.predict(instances)
    assert labels(reply) == [None if place == 130 else name for place, name in enumerate(FOUR * 70)]
    assert reply.json()["predictions"][130] == {"error": "not an image"}


def test_top_k(server, images):
    top = server.predict([images["blue"]], top_k=9.0).json()["predictions"][0]["top"]
    scores = [entry["score"] for entry in top]
    assert (top[0]["label"], len(top), sum(scores)) == ("blue", 4, pytest.approx(1))
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (lambda: b"", 400, "not valid JSON"),
        (lambda: b"\xff\xd8\xff\xe0", 400, "not valid JSON"),
        (lambda: b"[" * 100_000, 400, "not valid JSON"),
        (lambda: b'{"instances": []}', 400, "one or more"),
        (lambda: b'{"instances": [{"pixels": 1}]}', 400, "no image found"),
        (lambda: b'{"instances": ["@@@"]}', 400, "not valid base64"),
        (lambda: b'{"instances": ["aGVsbG8="]}', 400, "not an image"),
        (lambda: b'{"instances": [{"content": "gs://a/b.jpg"}]}', 400, "does not fetch"),
        (lambda: b'{"instances": ["x"], "parameters": {"top_k": 0}}', 400, "top_k"),
        (lambda: b'{"instances": ["x"], "parameters": {"top_k": NaN}}', 400, "top_k"),
        (lambda: json.dumps({"instances": ["x"] * 1025}), 413, "at most 1,024"),
        (lambda: json.dumps({"instances": [[0] * 150_528]}), 413, "not arrays of pixels"),
        (lambda: bytes(MAX_BODY_BYTES + 1), 413, "32 MiB"),
        (lambda: (bytes(1 << 20) for _ in range(33)), 413, "32 MiB"),  # with no declared length
    ],
)
def test_a_bad_request_gets_a_clear_refusal(server, images, body, status, message):
    reply = server.post(data=body())
    assert reply.status_code == status
    assert message in reply.json()["error"]
    assert labels(server.predict([images["green"]])) == ["green"]


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["b64", "data", "key", "top_k"]), inner),
    max_leaves=6,
)


@given(JSON, JSON)
def test_no_json_breaks_the_server(server, instances, parameters):
    assert server.post(data=json.dumps({"instances": instances, "parameters": parameters})).status_code == 400


def test_a_wrong_route_names_the_right_ones(server):
    reply = requests.get(f"{server.url}/nothing")
    assert reply.status_code == 404
    assert f"POST {ROUTE}:predict" in reply.json()["error"]


def test_parallel_requests_get_their_own_answers(server, images):
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda name: server.predict([images[name]]), FOUR * 20)
    assert [labels(reply)[0] for reply in replies] == list(FOUR * 20)


def test_a_full_server_refuses_stays_healthy_and_recovers(server, images):
    def wait_for(status):
        for _ in range(100):
            if server.predict([images["red"]]).status_code == status:
                return
            time.sleep(0.1)
        pytest.fail(f"the server never answered {status}")

    with contextlib.ExitStack() as uploads:
        for _ in range(MAX_REQUESTS):
            upload = uploads.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
            upload.sendall(
                f"POST {ROUTE}:predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{{".encode()
            )
        wait_for(429)
        assert server.health() == 200
    wait_for(200)


def test_what_keeps_it_from_starting_is_one_message(server, tmp_path):
    assert "not a finished model" in refusal("serve", tmp_path, "--port", 0)
    assert "another --host or --port" in refusal(
        "serve", tmp_path, "--trust-code", "--port", urlsplit(server.url).port
    )


def test_a_request_has_a_budget_of_pixels(server, images):
    def declaring(side):
        return base64.b64encode(png_declaring(side, side)).decode()

    reply = server.predict([images["red"], *[declaring(14_000)] * 3])
    assert reply.status_code == 413
    assert "the first 3 fit" in reply.json()["error"]
    assert labels(server.predict([images["red"], declaring(30_000)])) == ["red", None]


@pytest.fixture
def in_this_process(monkeypatch):
    """The service and its address, with a short patience for headers."""
    monkeypatch.setattr(serve, "HEADER_SECONDS", 0.3)
    service = serve.Service()
    server = serve.http_server(service)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(server.run, [listener])
        yield service, listener.getsockname()
        server.should_exit = True


@pytest.mark.parametrize("sent", [b"", b"POST /pre", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /hea"])
def test_a_connection_without_headers_is_closed(in_this_process, sent):
    with socket.create_connection(in_this_process[1], timeout=4) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read().count(b"HTTP/1.1") == sent.count(b"HTTP/1.1")


@pytest.mark.parametrize(("hangs_up", "decoded"), [(True, 1), (False, 5)])
def test_work_is_dropped_only_when_its_client_has_gone(in_this_process, images, hangs_up, decoded):
    service, address = in_this_process
    begun, go_on, squares = threading.Event(), threading.Event(), []

    def square(file):
        squares.append(file)
        begun.set()
        go_on.wait(30)

    service.predictor = SimpleNamespace(
        batch_size=8, square=square, answers=lambda found, _: [[]] * len(found)
    )
    body = json.dumps({"instances": [images["red"]] * 5})
    with socket.create_connection(address, timeout=30) as client:
        client.sendall(
            f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert begun.wait(30)
        if hangs_up:
            client.close()
        with socket.create_connection(address, timeout=30) as silent:
            assert silent.recv(1) == b""  # so the wait for headers has passed for the client too
        go_on.set()
        assert hangs_up or b" 200 " in client.recv(100)
    while service._requests:
        time.sleep(0.01)
    assert len(squares) == decoded


def test_raw_images_and_forms(server, images):
    red, blue = (base64.b64decode(images[name]) for name in ("red", "blue"))
    for kind in ("image/png", "application/x-www-form-urlencoded"):
        assert labels(server.post(data=red, headers={"Content-Type": kind})) == ["red"]
    assert len(server.post(data=red, params={"top_k": 3}).json()["predictions"][0]["top"]) == 3
    files = [("image", ("é.png", red)), ("image", ("notes.txt", b"text")), ("other", ("b.png", blue))]
    reply = server.post(files=files, data={"top_k": "2"})
    assert labels(reply) == ["red", None, "blue"]
    assert [(row["key"], len(row.get("top", ()))) for row in reply.json()["predictions"]] == [
        ("é.png", 2),
        ("notes.txt", 0),
        ("b.png", 2),
    ]
    for request, words in (
        ({"files": {"name": (None, "no file")}}, "holds no file"),
        ({"data": b"--x\r\nbroken", "headers": {"Content-Type": "multipart/form-data; boundary=y"}}, "form"),
        ({"data": b"text", "headers": {"Content-Type": "image/jpeg"}}, "not an image"),
        ({"data": red, "params": {"top_k": "many"}}, "top_k must"),
    ):
        reply = server.post(**request)
        assert reply.status_code == 400 and words in reply.json()["error"]


def test_a_form_that_is_cut_off_is_refused(server, images):
    start = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
    part = start + base64.b64decode(images["red"]) + b"\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    for ending in (b"--x--", b"--x--\r\n"):
        assert labels(server.post(data=part * 2 + ending, headers=headers)) == ["red", "red"]
    for rest in (b"--x", part[:20], part[:-30], part):
        reply = server.post(data=part + rest, headers=headers)
        assert reply.status_code == 400 and "cut off" in reply.json()["error"]


def test_automls_parameters(server, images):
    def asked(**parameters):
        return server.predict([{"content": images["green"]}], **parameters).json()

    (two,) = asked(maxPredictions=2.0, confidenceThreshold=0)["predictions"]
    assert (two["displayNames"][0], two["ids"][0], len(two["confidences"])) == ("green", "1", 2)
    assert asked(confidenceThreshold=0.5)["predictions"][0]["displayNames"] == ["green"]
    assert asked(confidenceThreshold=1)["predictions"][0]["displayNames"] == []
    assert "confidenceThreshold must" in asked(confidenceThreshold=50)["error"]
    assert "maxPredictions must" in asked(maxPredictions=0)["error"]


def test_each_request_is_logged_and_counted(server, images):
    def figures():
        families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
        return Counter(
            {
                (sample.name, *sample.labels.values()): sample.value
                for family in families
                for sample in family.samples
            }
        )

    before = figures()
    server.predict([images["yellow"], images["yellow"], "!"])
    requests.get(f"{server.url}/no%0Awhere")
    grown = figures() - before
    assert (
        grown["shardline_images_total", "yellow"] == 2
        and grown["shardline_flagged_images_total", "error"] == 1
    )
    assert (
        grown["shardline_requests_total", "predict", "200"]
        == grown["shardline_requests_total", "other", "404"]
        == 1
    )
    server.log.seek(0)
    lines = [(line["path"], line["status"], line["images"]) for line in map(json.loads, server.log)]
    assert {(f"{ROUTE}:predict", 200, 3), ("/no\nwhere", 404, 0)} <= set(lines[-4:])


def test_waiting_images_share_a_batch_and_each_caller_gets_its_own_answer_or_the_error():
    busy, sizes = threading.Event(), []

    def outputs(squares):
        sizes.append(len(squares))
        busy.wait()
        return 1 / np.array([1 / value for value in squares.tolist()]), squares

    batcher = Batcher(SimpleNamespace(batch_size=4, outputs=outputs))
    with ThreadPoolExecutor(9) as pool:
        answers = [pool.submit(batcher.outputs, [np.array(2**power)]) for power in range(9)]
        while not sizes or sum(sizes) + len(batcher._waiting) < 9:
            time.sleep(0.01)
        busy.set()
    assert [answer.result() for answer in answers] == [[(2**power, 2**power)] for power in range(9)]
    assert len(sizes) == 3 and max(sizes) == 4
    with pytest.raises(ZeroDivisionError):
        batcher.outputs([np.array(0)])

import multiprocessing
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from components.platforms.vertex import clients
from tests.support.image_sets import prepared
from tests.support.services.faults import FAULTS
from trainer import storage
from trainer.errors import InputError
from trainer.storage import disk
from trainer.storage.documents import Document
from trainer.storage.gcs import client
from trainer.storage.gcs import translated as translated_for_storage

LARGE = random.Random(0).randbytes(9 << 20)  # past the size at which uploads become resumable


@pytest.fixture(params=["bucket", "s3_bucket"])
def any_bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["tmp_path", "bucket", "s3_bucket"])
def root(request):
    return f"{request.getfixturevalue(request.param)}/root"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=st.text("aé猫 #?%+&=\"'[*", min_size=1, max_size=8), data=st.binary(max_size=200))
def test_any_name_and_content_come_back(root, name, data):
    location = f"{root}/folder/{name}"
    storage.write_bytes(location, data)
    assert storage.read_bytes(location) == data
    assert storage.stat(location)[:2] == (name, len(data))
    assert [entry.path for entry in storage.list_files(root)] == [f"folder/{name}"]
    storage.delete(location)
    assert not storage.exists(location)


def test_a_missing_file(root, tmp_path):
    missing = f"{root}/missing"
    for read in (storage.read_bytes, storage.read_versioned, storage.open_read):
        with pytest.raises(FileNotFoundError):
            read(missing)
    with pytest.raises(FileNotFoundError):
        storage.download(missing, str(tmp_path / "down" / "file"))
    assert os.listdir(tmp_path / "down") == []
    assert list(storage.list_files(missing)) == storage.list_folders(missing) == []
    storage.delete(missing)
    storage.delete_folder(missing)


def test_listings_are_read_whole_and_stop_at_the_folder(root, request):
    for service in {"storage_service", "s3_service"} & set(request.fixturenames):
        request.getfixturevalue(service).page_size = 2
    names = [f"{folder}/{file}" for folder in "abcde" for file in ("1", "deep/2")]
    for name in names:
        storage.write_bytes(f"{root}/{name}", b"x")
    storage.write_bytes(f"{root}-sibling/kept", b"x")
    assert [entry.path for entry in storage.list_files(root)] == names
    assert storage.list_folders(root) == list("abcde")
    assert storage.stat(f"{root}/a") is None
    storage.delete_folder(root)
    assert list(storage.list_files(root)) == storage.list_folders(root) == []
    assert storage.exists(f"{root}-sibling/kept")


@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_any_range_comes_back(root, data):
    storage.write_bytes(f"{root}/a", data)
    with storage.open_read(f"{root}/a") as file:
        for start, size in ((0, 1), (7, 2), (3, 99), (10, 1), (50, 5)):
            file.seek(start)
            assert (
                storage.read_range(f"{root}/a", start, size) == file.read(size) == data[start : start + size]
            )
        assert file.seek(0, os.SEEK_END) == len(data)


def test_the_stamp_follows_an_overwrite_of_the_same_size(root):
    storage.write_bytes(f"{root}/a", b"one")
    before = storage.stat(f"{root}/a").stamp
    time.sleep(0.01)
    storage.write_bytes(f"{root}/a", b"two")
    assert (
        [entry.stamp for entry in storage.list_files(root)] == [storage.stat(f"{root}/a").stamp] != [before]
    )


def test_a_conditional_write_loses_to_an_earlier_one(root):
    location = f"{root}/record"
    storage.write_bytes(location, b"first", storage.ABSENT)
    with pytest.raises(storage.Conflict):
        storage.write_bytes(location, b"second", storage.ABSENT)
    _, generation = storage.read_versioned(location)
    storage.write_bytes(location, b"third", generation)
    with pytest.raises(storage.Conflict):
        storage.write_bytes(location, b"fourth", generation)
    assert storage.read_bytes(location) == b"third"
    _, generation = storage.read_versioned(location)
    storage.delete(location)
    with pytest.raises(storage.Conflict):
        storage.write_bytes(location, b"fifth", generation)


class Tally(Document):
    FORMAT = "tally"
    count: int


def test_racing_updates_that_write_the_same_bytes_are_all_counted(root):
    def add(_):
        Tally.update(f"{root}/tally", lambda tally: Tally(count=tally.count + 1 if tally else 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert Tally.load(f"{root}/tally").count == 12


def test_of_two_equal_creations_only_one_wins(root):
    storage.write_bytes(f"{root}/claim", b"same", storage.ABSENT)
    with pytest.raises(storage.Conflict):
        storage.write_bytes(f"{root}/claim", b"same", storage.ABSENT)


def test_a_conditional_write_whose_reply_was_lost_has_won(bucket, storage_service):
    with storage_service.faults(1, ["drop_reply"], match="^POST", limit=1) as spoiled:
        storage.write_bytes(f"{bucket}/claim", b"mine", storage.ABSENT)
    assert spoiled.total() == 1
    assert storage.read_bytes(f"{bucket}/claim") == b"mine"


@pytest.mark.parametrize("fault", FAULTS)
def test_every_call_outlasts_a_fault(bucket, storage_service, tmp_path, fault):
    (tmp_path / "up").write_bytes(LARGE)

    def despite(call, *arguments, match=""):
        with storage_service.faults(1, [fault], match=match, limit=1) as spoiled:
            result = call(*arguments)
        assert spoiled[fault] == 1
        return result

    def read_from_the_middle(location):
        with storage.open_read(location) as file:
            file.seek(1000)
            return file.read()

    despite(storage.write_bytes, f"{bucket}/f/small", b"small file")
    despite(storage.upload, str(tmp_path / "up"), f"{bucket}/f/large", match="^PUT")
    assert despite(storage.read_bytes, f"{bucket}/f/large") == LARGE
    assert despite(storage.read_versioned, f"{bucket}/f/small", match="alt=media")[0] == b"small file"
    assert despite(read_from_the_middle, f"{bucket}/f/large", match="alt=media") == LARGE[1000:]
    despite(storage.download, f"{bucket}/f/large", str(tmp_path / "down"), match="alt=media")
    assert (tmp_path / "down").read_bytes() == LARGE
    assert despite(storage.list_folders, bucket) == ["f"]
    assert len(despite(lambda: list(storage.list_files(bucket)))) == 2
    despite(storage.delete, f"{bucket}/f/small")
    assert despite(storage.stat, f"{bucket}/f/small") is None


def test_a_short_outage_is_waited_out(bucket, storage_service):
    storage_service.outage(0.5)
    storage.write_bytes(f"{bucket}/a", b"kept")
    assert storage_service.injected[503]
    assert storage.read_bytes(f"{bucket}/a") == b"kept"


def test_a_file_replaced_while_it_is_open_is_never_read_as_a_mixture(any_bucket):
    storage.write_bytes(f"{any_bucket}/a", LARGE)
    with storage.open_read(f"{any_bucket}/a") as file:
        file.read(10)
        storage.write_bytes(f"{any_bucket}/a", bytes(len(LARGE)))
        with pytest.raises(FileNotFoundError):
            file.read()


def test_a_forked_process_gets_its_own_connections(any_bucket, forking):
    for number in range(8):
        storage.write_bytes(f"{any_bucket}/{number}", b"%d" % number)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert b"".join(pool.map(storage.read_bytes, [f"{any_bucket}/{n}" for n in range(8)])) == b"01234567"


CALLS = [
    storage.read_bytes,
    storage.stat,
    storage.list_folders,
    lambda location: list(storage.list_files(location)),
    lambda location: storage.write_bytes(location, b"x"),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_and_a_denied_one_are_named(call, bucket, storage_service):
    with pytest.raises(InputError, match="bucket gs://no-such-bucket does not exist"):
        call("gs://no-such-bucket/file")
    storage_service.deny(bucket)
    with pytest.raises(
        InputError, match=f"Permission denied on {bucket}/file.*roles/storage.objectUser"
    ) as caught:
        call(f"{bucket}/file")
    assert storage_service.url not in str(caught.value)


class FlakyCredentials(Credentials):
    """Fails once as Compute Engine's credentials do, with the given cause."""

    def __init__(self, cause):
        super().__init__()
        self.causes = [cause]

    def refresh(self, request):
        if self.causes:
            raise RefreshError("No token.") from self.causes.pop()
        self.token = "token"


def test_a_token_that_fails_to_arrive_is_asked_for_again_and_a_refused_one_is_not(
    bucket, google_api, monkeypatch
):
    google_api.route("GET", "/example.com/thing", lambda request: {})

    def on_storage(cause):
        client()._http.credentials = FlakyCredentials(cause)
        storage.write_bytes(f"{bucket}/a", b"x")

    def on_api(cause):
        credentials = FlakyCredentials(cause)
        monkeypatch.setattr(clients, "credentials", lambda: credentials)
        with clients.translated():
            clients.http("GET", "https://example.com/thing")

    for call in (on_storage, on_api):
        with pytest.raises(InputError, match="refused your credentials"):
            call(None)
        call(TransportError("No answer."))
    assert storage.read_bytes(f"{bucket}/a") == b"x" and len(google_api.requests) == 1
    for translated in (clients.translated(), translated_for_storage(bucket)):
        with pytest.raises(OSError, match="Could not sign in"), translated:
            FlakyCredentials(TransportError("No answer.")).refresh(None)


def test_no_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    with pytest.raises(InputError, match="gcloud auth application-default login"):
        storage.read_bytes("gs://some-bucket/file")


@pytest.mark.parametrize(
    "location", ["", "az://bucket/a", "s3:/a", "gs:/bucket/a", "https://example.com/a", "gs://"]
)
def test_a_location_of_another_kind_is_refused(location):
    with pytest.raises(InputError, match="gs://BUCKET/FOLDER"):
        storage.absolute(location)


def test_a_listing_leaves_out_what_is_skipped(root):
    for name in ("a/.git/config", "a/.hidden", "a/kept"):
        storage.write_bytes(f"{root}/{name}", b"x")
    assert [entry.path for entry in storage.list_files(root, skip=lambda path: "/." in path)] == ["a/kept"]


@pytest.mark.parametrize("read", [storage.read_bytes, lambda location: storage.download(location, "file")])
def test_a_not_found_reply_that_is_cut_short_is_asked_for_again(bucket, monkeypatch, read):
    from google.cloud.storage import blob
    from requests.exceptions import ChunkedEncodingError

    report, cuts = blob._raise_from_invalid_response, [ChunkedEncodingError()]

    def cut_once(error):
        if cuts:
            raise cuts.pop()
        report(error)

    monkeypatch.setattr(blob, "_raise_from_invalid_response", cut_once)
    with pytest.raises(FileNotFoundError):
        read(f"{bucket}/missing")
    assert not cuts


def test_a_streamed_read_whose_reply_is_cut_short_loses_nothing(bucket, monkeypatch):
    from google.cloud.storage import Blob
    from requests.exceptions import ChunkedEncodingError

    download, cuts = Blob.download_as_bytes, []

    def cut_when_told(blob, **options):
        if cuts:
            raise cuts.pop()
        return download(blob, **options)

    monkeypatch.setattr(Blob, "download_as_bytes", cut_when_told)
    storage.write_bytes(f"{bucket}/large", LARGE)
    with storage.open_read(f"{bucket}/large") as file:
        start = file.read(10)
        cuts.append(ChunkedEncodingError())
        assert start + file.read() == LARGE and not cuts


class StoreOnDisk:
    """A further object store, which keeps mem://NAME under a folder."""

    def __init__(self, folder):
        self._folder = folder

    def __getattr__(self, name):
        def call(*arguments):
            local = (each.replace("mem:/", self._folder) if type(each) is str else each for each in arguments)
            return getattr(disk, name)(*local)

        return call


def test_a_further_store_needs_only_a_line_in_the_table(shapes, dataset, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Give a local path or gs://"):
        storage.absolute("mem://data")
    monkeypatch.setitem(storage.STORES, "mem", lambda: StoreOnDisk(str(tmp_path)))
    shutil.copytree(shapes, tmp_path / "data")
    stored = prepared("MEM://data/", "mem://out").dataset
    assert stored.location.startswith("mem://out/")
    assert stored.manifest.fingerprint == dataset.manifest.fingerprint

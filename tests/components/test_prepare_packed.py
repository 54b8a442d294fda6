"""Images inside zips, tars, WebDataset shards and Parquet files."""

import gzip
import io
import json
import random
import struct
import subprocess
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from components.datasets.listing import Listing, scan
from components.datasets.prepare import prepare
from components.jobs.own_data import OwnData
from components.sources import archive_members, tars
from tests.support.image_sets import contents, picture, prepared, put
from trainer import storage
from trainer.data import records
from trainer.errors import InputError
from trainer.settings import Settings, parse_settings
from trainer.storage import gcs as buckets
from trainer.workspace import Workspace

KINDS = ("zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst")


def photos(count=6, prefix="", classes=("cat", "dog")):
    return {
        f"{prefix}{name}/{n}.jpg": picture(f"{prefix}{name}{n}") for name in classes for n in range(count)
    }


def pack(files, kind="zip"):
    file = io.BytesIO()
    if kind == "parquet":
        return parquet([(data, int("dog" in name)) for name, data in files.items()], ["cat", "dog"])
    if kind == "tar.zst":
        return pa.compress(pack(files, "tar"), "zstd", asbytes=True)
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{kind[4:]}") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def parquet(rows, names=None, **more):
    table = pa.table(
        {"image": [{"bytes": data, "path": None} for data, _ in rows], "label": [label for _, label in rows]}
        | more
    )
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file := io.BytesIO(), row_group_size=5)
    return file.getvalue()


def images(result):
    return {(image.image_id, image.label) for image in contents(result.dataset).values()}


def listed(data, **settings):
    listing = scan(str(data), parse_settings(settings))
    return {
        path: listing.header.classes[label]
        for path, label in zip(listing.paths, listing.rows["label"], strict=True)
    }


@pytest.fixture
def loose(tmp_path):
    for name, data in photos().items():
        put(tmp_path / "loose", name, data)
    return prepared(tmp_path / "loose", "from-loose")


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_gives_the_dataset_of_its_folder(tmp_path, loose, kind):
    result = prepared(put(tmp_path, f"set.{kind}", pack(photos(), kind)))
    assert result.dataset.manifest.fingerprint == loose.dataset.manifest.fingerprint


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "parquet"])
def test_from_a_bucket_only_new_images_are_converted(bucket, loose, kind):
    data = put(bucket, f"set.{kind}", pack(photos(), kind))
    assert images(prepared(data)) == images(loose)
    assert prepared(data).converted == 0
    put(bucket, f"set.{kind}", pack(photos(8), kind))
    again = prepared(data)
    assert again.converted == 4 and images(again) > images(loose)


@pytest.mark.parametrize("kind", ["zip", "tar", "parquet"])
def test_other_bytes_under_the_same_name_size_and_time_are_noticed(tmp_path, kind):
    files = photos() | {"cat/0.jpg": picture("one", "BMP")}
    prepared(put(tmp_path, f"set.{kind}", pack(files, kind)))
    files["cat/0.jpg"] = picture("two", "BMP")
    assert prepared(put(tmp_path, f"set.{kind}", pack(files, kind))).converted == 1


@pytest.mark.parametrize("kind", ["zip", "tar", "parquet"])
def test_a_container_replaced_after_listing_lends_no_image_a_wrong_label(tmp_path, kind):
    listing = scan(put(tmp_path, f"set.{kind}", pack(photos(), kind)), Settings())
    put(tmp_path, f"set.{kind}", pack(photos(classes=("dog", "cat")), kind))
    with pytest.raises(InputError, match="changed after the run began"):
        prepare(listing, Settings(), Workspace.of("out", "model"))


def test_a_saved_listing_keeps_its_containers_and_sentence(tmp_path, loose):
    data = put(tmp_path, "set.zip", pack(photos()))
    scan(data, Settings()).save("listing")
    listing = Listing.load("listing")
    assert listing.source.startswith(f"Read {data} as class folders")
    assert listing.source.endswith("12 images in 2 classes (cat 6, dog 6).")
    assert images(prepare(listing, Settings(), Workspace.of("out", "model"))) == images(loose)


def test_an_unchanged_tar_is_not_opened_again(tmp_path, monkeypatch):
    files = {f"{n}.jpg": picture(n) for n in range(8)} | {f"{n}.cls": b"%d" % (n % 2) for n in range(8)}
    data, datasets = put(tmp_path, "set.tgz", pack(files, "tar.gz")), str(tmp_path / "datasets")
    first = scan(data, Settings(), datasets)
    with monkeypatch.context() as patch:
        patch.setattr(tars, "_opened", None)
        assert scan(data, Settings(), datasets).fingerprint == first.fingerprint
    put(tmp_path, "set.tgz", pack(files | {"0.cls": b"1"}, "tar.gz"))
    assert scan(data, Settings(), datasets).class_counts() == {"0": 3, "1": 5}


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_packing_the_same_files_again_is_no_change(tmp_path, kind):
    first = scan(put(tmp_path, f"set.{kind}", pack(photos(), kind)), Settings())
    backwards = dict(reversed(photos().items()))
    assert (
        scan(put(tmp_path, f"set.{kind}", pack(backwards, kind)), Settings()).fingerprint == first.fingerprint
    )


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_a_table_works_inside_an_archive_and_beside_one(tmp_path, kind):
    files = {f"images/{n}.jpg": picture(n) for n in range(12)}
    table = b"id,label\n" + b"".join(b"%d,%s\n" % (n, (b"cat", b"dog")[n % 2]) for n in range(12))
    inside = put(tmp_path, f"set.{kind}", pack(files | {"labels.csv": table}, kind))
    put(tmp_path / "beside", f"images.{kind}", pack(files, kind))
    beside = put(tmp_path / "beside", "labels.csv", table)
    found = [images(prepared(data)) for data in (inside, f"{inside}/labels.csv", tmp_path / "beside", beside)]
    assert len(found[0]) == 12 and found == [found[0]] * 4


def test_the_names_of_several_archives_give_splits_or_classes(tmp_path):
    put(tmp_path / "a", "train.zip", pack(photos()))
    put(
        tmp_path / "a",
        "test.tgz",
        pack({f"{name[:3]}/{name[4]}.jpg": picture(name) for name in photos(2)}, "tar.gz"),
    )
    stored = contents(prepared(tmp_path / "a").dataset)
    assert {name.split("/")[0] for name, image in stored.items() if image.split == "test"} == {"test.tgz"}
    assert len(stored) == 16
    for name in ("cat", "dog"):
        put(tmp_path / "b", f"{name}.zip", pack({"images/1.jpg": picture(name)}))
        put(tmp_path / "c", f"part-{name}.zip", pack(photos(1)))
    assert listed(tmp_path / "b") == {"cat.zip/images/1.jpg": "cat", "dog.zip/images/1.jpg": "dog"}
    assert sorted(listed(tmp_path / "c").values()) == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(("system", "encoding", "slash"), [(3, "utf-8", "/"), (0, "cp437", "\\")])
def test_zips_of_macos_and_windows(tmp_path, system, encoding, slash):
    name = "café".encode(encoding)
    files = photos(prefix="set/", classes=("X" * len(name), "tea"))
    files |= {
        "__MACOSX/set/tea/._1.jpg": b"fork",
        "set/.DS_Store": b"x",
        "set/tea/Thumbs.db": b"x",
        "set/": b"",
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for path, data in files.items():
            member = zipfile.ZipInfo(path.replace("/", slash))
            member.create_system = system
            archive.writestr(member, data)
    result = prepared(put(tmp_path, "set.zip", file.getvalue().replace(b"X" * len(name), name)))
    assert (result.dataset.classes, result.converted, result.rejected) == (["café", "tea"], 12, [])


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_member_paths_never_reach_the_disk(tmp_path, kind):
    files = photos() | {"../cat/up.jpg": picture("up"), "/dog/root.jpg": picture("root")}
    decoy = put(tmp_path, "cat/up.jpg", b"not an image")
    result = prepared(put(tmp_path, f"set.{kind}", pack(files, kind)))
    assert {"cat/up.jpg", "dog/root.jpg"} < contents(result.dataset).keys()
    assert [str(file) for file in tmp_path.rglob("*.jpg")] == [decoy]


def test_hard_links_are_read_and_symbolic_links_are_not_followed(tmp_path):
    data = put(tmp_path, "set.tar", pack(photos(), "tar"))
    with tarfile.open(data, "a") as archive:
        for name, kind, target in [
            ("hard", tarfile.LNKTYPE, "cat/0.jpg"),
            ("soft", tarfile.SYMTYPE, put(tmp_path, "x.jpg")),
        ]:
            member = tarfile.TarInfo(f"cat/{name}.jpg")
            member.type, member.linkname = kind, target
            archive.addfile(member)
    assert listed(data).keys() == {*photos(), "cat/hard.jpg"}
    result = prepared(data)
    assert result.converted >= 12 and not result.rejected and "cat/soft.jpg" in "".join(result.warnings)


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
def test_a_container_cut_short_is_never_read_in_part(tmp_path, kind):
    whole, draw = pack(photos(), kind), random.Random(0)
    end = len(whole.rstrip(b"\0")) - 8
    for size in [*draw.sample(range(1, end), 12), *range(512, end, 1536)]:
        with pytest.raises(InputError, match=f"set.{kind} is .*damaged"):
            listed(put(tmp_path, f"set.{kind}", whole[:size]))


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "tar.xz"])
def test_a_flipped_byte_never_changes_an_image(tmp_path, loose, kind):
    whole, draw = pack(photos(), kind), random.Random(1)
    for at in draw.sample(range(len(whole)), 8):
        data = put(tmp_path, f"set.{kind}", whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            result = prepared(data, f"out-{at}", max_reject_fraction=0.5)
        except InputError as error:
            assert data in str(error)
        else:
            assert {image for image, _ in images(result)} <= {image for image, _ in images(loose)}


def in_directory(offset, value):
    whole = pack(photos())
    at = whole.index(b"PK\x01\x02") + offset
    return whole[:at] + struct.pack("<H", value) + whole[at + 2 :]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("set.zip", in_directory(8, 1), "is encrypted. Unpack it with its password"),
        ("set.zip", in_directory(10, 9), "Deflate64.*Unpack it"),
        ("set.7z", b"7z\xbc\xaf\x27\x1c" * 9, "7z archive.*Unpack it"),
        ("set.zip", pack({}), "holds no files"),
        ("set.zip", pack({"train.zip": pack(photos())}), "train.zip lies inside an archive"),
        ("set.tar", pack(photos(), "tar") * 2, "more follows its end mark"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_gets_one_message(tmp_path, name, data, message):
    for location in (put(tmp_path / "data", name, data), tmp_path / "data"):
        with pytest.raises(InputError, match=message):
            listed(location)


CAPPED = """
import resource, sys
from components.datasets.listing import scan
from trainer.errors import InputError
from trainer.settings import Settings
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
for data in sys.argv[1:]:
    try:
        scan(data, Settings())
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_unpacks_past_the_limit_is_refused_under_a_cap_on_memory(tmp_path):
    zeros, sources = gzip.compress(bytes(1 << 20)) * 2048, []
    for kind in (tarfile.REGTYPE, tarfile.XHDTYPE):
        member = tarfile.TarInfo("cat/1.jpg")
        member.size, member.type = 2 << 30, kind
        sources.append(put(tmp_path, f"{len(sources)}.tgz", gzip.compress(member.tobuf()) + zeros))
    sources.append(put(tmp_path, "set.zip", in_directory(26, 0x7FFF)))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *sources], capture_output=True, text=True, check=True
    )
    large, header, zipped = done.stdout.splitlines()
    assert (
        "over 100 times its size" in large and "over 100 times its size" in zipped and "over 1 MiB" in header
    )


def test_a_tar_of_bare_headers_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "HEADERS_AT_A_TIME", 500)
    headers = gzip.compress(tarfile.TarInfo("cat/1.jpg").tobuf() * 2000)
    with pytest.raises(InputError, match=r"The first .* files of .*over 100 times"):
        listed(put(tmp_path, "set.tgz", headers))


def test_parquet_has_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_members, "ANY_RATIO_BYTES", 1 << 20)
    pq.write_table(
        pa.table({"image": [bytes(2 << 20)], "label": [0]}), tmp_path / "a.parquet", compression="zstd"
    )
    with pytest.raises(InputError, match="over 100 times its size"):
        listed(tmp_path / "a.parquet")


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "parquet"])
def test_an_outage_is_not_taken_for_damage(bucket, monkeypatch, kind):
    data = put(bucket, f"set.{kind}", pack(photos(), kind))
    real = buckets._Reader.read

    def read(self, size=-1):
        if self.tell() == 0 and 0 <= size <= 12:
            return real(self, size)
        raise OSError("no route")

    monkeypatch.setattr(buckets._Reader, "read", read)
    with pytest.raises(OSError, match="no route"):
        listed(data)


@pytest.mark.parametrize(("ending", "label"), [("cls", "%d\n"), ("json", '{"width": 24, "label": %d}')])
def test_webdataset_shards(tmp_path, ending, label):
    for shard, count in {"train-0": 6, "train-1": 6, "test-0": 4}.items():
        files = {"unlabelled.jpg": picture(shard)}
        for n in range(count):
            files |= {f"{n}.jpg": picture((shard, n)), f"{n}.{ending}": (label % (n % 2)).encode()}
        put(tmp_path / "data", f"{shard}.tar", pack(files, "tar"))
    put(tmp_path / "data", "classes.txt", "tench\ncarp\n")
    result = prepared(tmp_path / "data")
    stored = contents(result.dataset)
    assert result.dataset.classes == ["tench", "carp"] and len(stored) == 16
    assert all(image.label == ["tench", "carp"][int(name[-5]) % 2] for name, image in stored.items())
    assert all((image.split == "test") == name.startswith("test") for name, image in stored.items())
    assert "Left out 3 unlabelled image(s)" in "".join(result.warnings)


def test_settings_and_tables_beside_shards_are_not_passed_over(tmp_path):
    files = {f"{n}.jpg": picture(n) for n in range(4)} | {f"{n}.cls": b"%d" % (n % 2) for n in range(4)}
    data = tmp_path / "data"
    put(data, "set.tar", pack(files, "tar"))
    put(data, "fish.txt", "tench\ncarp\n")
    assert set(listed(data, class_names="fish.txt").values()) == {"tench", "carp"}
    with pytest.raises(InputError, match="test_list does not apply"):
        listed(data, test_list="fish.txt")
    table = put(data, "mended.csv", "file,label\n0.jpg,a\n1.jpg,a\n2.jpg,b\n3.jpg,b\n")
    with pytest.raises(InputError, match=r"mended\.csv was not used"):
        listed(data)
    assert list(listed(table).values()) == list("aabb")


def test_a_sample_with_a_mask_names_the_setting_that_chooses(tmp_path):
    parts = {"jpg": picture(0), "seg.png": picture(1, "PNG")}
    files = {f"{n}.{ending}": data for n in range(2) for ending, data in (parts | {"cls": b"%d" % n}).items()}
    data = put(tmp_path, "set.tar", pack(files, "tar"))
    with pytest.raises(InputError, match="path_column=jpg"):
        listed(data)
    assert listed(data, path_column="jpg") == {"set.tar/0.jpg": "0", "set.tar/1.jpg": "1"}


def test_parquet_as_hugging_face_stores_it(tmp_path):
    names = ["red", "green", "blue"]
    for split, labels in {"train": [0, 1, 2] * 5, "validation": [2, 1, 0], "test": [-1] * 4}.items():
        rows = [(picture((split, n)), label) for n, label in enumerate(labels)]
        put(tmp_path / "set", f"data/{split}-00000-of-00001.parquet", parquet(rows, names))
    put(tmp_path / "set", "README.md", "# A set")
    result = prepared(tmp_path / "set")
    stored = contents(result.dataset)
    assert result.dataset.classes == names and len(stored) == 18
    assert stored["data/validation-00000-of-00001.parquet#0"][:2] == ("validation", "blue")
    assert "Left out 4 unlabelled image(s)" in "".join(result.warnings)


def test_other_columns_of_parquet_can_be_named(tmp_path):
    rows = [(picture(n), n % 2) for n in range(12)]
    more = {"kind": list("xxxxxxyyyyyy"), "crop": [picture(f"crop {n}") for n in range(12)]}
    data = put(tmp_path, "set.parquet", parquet(rows, **more))
    assert list(listed(data, label_column="kind").values()) == more["kind"]
    assert not images(prepared(data)) & images(prepared(data, path_column="crop"))
    with pytest.raises(InputError, match=r"label_column names\. Its columns are: image, label, kind"):
        listed(data, label_column="sort")


def test_checking_a_custom_loops_files_fetches_only_their_headers(bucket, monkeypatch):
    put(bucket, "data/a.tfrecord", records.frame(bytes(100_000)))
    put(bucket, "empty", b"")
    fetched, real = [], buckets.gcs.Blob.download_as_bytes
    monkeypatch.setattr(
        buckets.gcs.Blob, "download_as_bytes", lambda *a, **k: fetched.append(real(*a, **k)) or fetched[-1]
    )
    assert OwnData.scan(f"{bucket}/data").count == 1
    assert list(map(len, fetched)) == [records.HEADER_BYTES]
    assert storage.read_start(f"{bucket}/empty", 12) == b""

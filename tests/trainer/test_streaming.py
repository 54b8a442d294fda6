"""Training on a dataset that is larger than the disk cache."""

import errno
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import training
from tests.support.image_sets import fill, prepared
from tests.support.services.storage import StorageService
from trainer import storage
from trainer.data import block_cache
from trainer.data import dataset as datasets
from trainer.data.augmentation import Augmentation
from trainer.data.dataset import Dataset
from trainer.data.loader import Loader, batches
from trainer.data.order import SampleOrder
from trainer.data.window import Window, WindowOrder
from trainer.errors import CorruptDataError, DiskFullError, InputError
from trainer.host import temporary
from trainer.launch import rank

BATCH = 6


def steps_of(count, batch_size, window, steps, *share, seed=0, drop_last=True):
    order = WindowOrder(SampleOrder(count, batch_size, seed, drop_last), window, np.arange(count))
    return list(order.steps(steps.start, steps.stop, *share))


windows = st.builds(Window, st.integers(1, 40), st.integers(1, 5))


@given(st.integers(1, 400), st.integers(1, 24), windows, st.integers(0, 2**32), st.data())
def test_an_epoch_has_each_sample_once_however_it_is_shared_or_resumed(count, batch_size, window, seed, data):
    steps, options = -(-count // batch_size), {"seed": seed, "drop_last": False}
    whole = steps_of(count, batch_size, window, range(steps + 1), **options)
    assert sorted(np.concatenate([samples.indices for samples, _ in whole[:steps]])) == list(range(count))
    start, ranks = data.draw(st.integers(0, steps)), data.draw(st.integers(1, 5))
    later = range(start, min(start + 4, steps + 1))
    shares = [steps_of(count, batch_size, window, later, one, ranks, **options) for one in range(ranks)]
    for (expected, _), *parts in zip(whole[start:], *shares, strict=False):
        assert np.array_equal(expected, np.concatenate([samples for samples, _ in parts], axis=1))


@given(st.integers(24, 400), st.integers(5, 24), windows, st.integers(1, 5))
def test_ranks_fetch_no_record_twice_and_hold_no_more_than_their_window(count, batch_size, window, ranks):
    fetched = []
    for one in range(ranks):
        held = {}
        for samples, blocks in steps_of(count, batch_size, window, range(count // batch_size), one, ranks):
            for index, first, length, offset, is_last in zip(samples.indices, *blocks, strict=True):
                assert index == (first + offset) % count
                if first not in held:
                    fetched += list(np.arange(first, first + length) % count)
                held[first] = length
                assert sum(held.values()) <= window.images(len(samples.indices))
                if is_last:
                    del held[first]
        assert not held
    assert len(fetched) == len(set(fetched)) == count // batch_size * batch_size


def test_a_class_that_is_stored_last_is_spread_over_each_epoch_in_another_way():
    count, window = 64_000, Window(20, 2)
    epochs = np.array([samples.indices for samples, _ in steps_of(count, 32, window, range(4000))])
    late = (epochs >= 0.9 * count).reshape(40, -1).mean(axis=1)
    assert late.min() > 0.08 and late.max() < 0.12  # blocks in a plain shuffle give 0.05 to 0.16
    when = np.argsort(epochs.reshape(2, -1), axis=1)
    assert abs(np.corrcoef(when)[0, 1]) < 0.06
    assert abs(np.corrcoef(when[0], np.arange(count))[0, 1]) < 0.03


def test_a_window_has_smaller_blocks_for_more_classes():
    assert Window.fitting(10**12, 32_768, 1024, 1000) == Window(64, 4)
    assert Window.fitting(3 * 4000 * 30_000, 30_000, 100, 10) == Window(40, 1)
    assert Window.fitting(3 * 4000 * 30_000, 30_000, 100, 200) == Window(5, 8)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """One dataset with a late class, on a disk and in a bucket."""
    folder = tmp_path_factory.mktemp("streaming")
    with StorageService() as service, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", service.url)
        prepared(fill(folder / "images", {"cat": 130, "dog": 130}), folder / "out")
        local = prepared(fill(folder / "images", {"owl": 60}), folder / "out").dataset
        root, bucket = Path(local.location).parent, service.create_bucket()
        for file in (*root.glob("shards/*"), *Path(local.location).iterdir()):
            storage.upload(str(file), f"{bucket}/{file.relative_to(root)}")
        yield service, local, f"{bucket}/{Path(local.location).name}"


class Traffic:
    """The bytes of shards that were fetched, and the most that the temporary folder held."""

    def __init__(self, stored, monkeypatch, folder):
        self.service, self.local, self.location = stored
        self.sizes, self.most_held, self.folder = [], 0, folder
        read_range = storage.read_range

        def counting(location, start, size):
            self.sizes.append(size)
            self.look()
            return read_range(location, start, size)

        folder.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        monkeypatch.setattr(storage, "read_range", counting)
        monkeypatch.setattr(storage, "download", lambda shard, _: pytest.fail(f"{shard} was fetched whole"))

    def look(self):
        sizes = []
        for file in self.folder.glob("shardline-blocks-*/*"):
            try:
                sizes.append(file.stat().st_size)
            except FileNotFoundError:
                return
        self.most_held = max(self.most_held, sum(sizes))

    def gb(self, images):
        return images * self.local.image_bytes / 1e9

    def open(self, images, downloads=""):
        return Dataset.open(self.location, downloads, self.gb(images))


@pytest.fixture
def traffic(stored, monkeypatch, tmp_path):
    return Traffic(stored, monkeypatch, tmp_path / "temporary")


def read_epochs(dataset, window, steps, look=lambda: None, workers=0, on_wait=lambda: None):
    with Loader(dataset, ["train"], BATCH, 16, workers, False, on_wait=on_wait) as loader:
        order = SampleOrder(dataset.count("train"), BATCH, 0)
        requests = loader.shuffled(order, window, steps, Augmentation(0.5), "crop")
        return torch.cat([(look(), images.clone())[1] for images, _ in loader.read(requests)])


def test_streaming_gives_the_local_pixels_and_fetches_each_record_once_within_the_cache(traffic):
    window, steps, at_step = Window(4, 2), traffic.local.count("train") // BATCH, []

    def look():
        traffic.look()
        at_step.append(len(traffic.sizes))

    streamed = read_epochs(traffic.open(80), window, range(2 * steps), look, workers=1)
    assert torch.equal(streamed, read_epochs(traffic.local, window, range(2 * steps)))
    assert 0.98 < sum(traffic.sizes) / (2 * steps * BATCH * traffic.local.image_bytes) < 1.02
    assert len(traffic.sizes) < 0.35 * len(streamed) and at_step[0] <= 2 * BATCH + 1
    assert traffic.gb(40) < traffic.most_held / 1e9 <= traffic.gb(80)
    assert not list(traffic.folder.iterdir())


def test_a_window_that_outgrows_the_cache_is_fetched_again_and_never_hangs(traffic):
    window, steps = Window(4, 3), range(5, 25)
    streamed = read_epochs(traffic.open(40), window, steps, traffic.look)
    assert torch.equal(streamed, read_epochs(traffic.local, window, steps))
    assert traffic.most_held / 1e9 <= traffic.gb(40)


@pytest.mark.parametrize("split", ["train", "test"])
def test_batches_gives_every_image_once_from_a_small_cache(traffic, split):
    options = {"batch_size": BATCH, "image_size": 16, "workers": 0, "disk_cache_gb": traffic.gb(72)}
    streamed, local = (
        torch.cat([labels for _, labels in batches(location, split, **options)])
        for location in (traffic.location, traffic.local.location)
    )
    assert torch.equal(streamed, local) == (split == "test")
    assert sorted(streamed) == sorted(local)
    assert sum(traffic.sizes) == traffic.local.index(split)["length"].sum()


def test_auto_streams_what_the_free_disk_or_the_reserved_part_cannot_hold(stored, monkeypatch):
    _, local, location = stored
    assert not Dataset.open(location).is_streamed
    monkeypatch.setenv(datasets.AUTO_CACHE_VARIABLE, str(local.size / 2e9))
    assert Dataset.open(location).is_streamed and not Dataset.open(location, disk_cache_gb=1).is_streamed
    monkeypatch.delenv(datasets.AUTO_CACHE_VARIABLE)
    usage = datasets.shutil.disk_usage(".")._replace(free=local.size)
    monkeypatch.setattr(datasets.shutil, "disk_usage", lambda _: usage)
    assert Dataset.open(location).is_streamed and not Dataset.open(local.location).is_streamed


def test_ranks_map_one_copy_of_a_large_index_and_clear_a_killed_ranks_cache(traffic, monkeypatch):
    monkeypatch.setattr(datasets, "MAPPED_FROM_IMAGES", 1)
    live = temporary.TemporaryFolder("blocks-", str(traffic.folder))
    (left := traffic.folder / "shardline-blocks-x").mkdir()
    (left / temporary.LOCK).touch()
    before, expected = len(traffic.service.requests), read_epochs(traffic.local, Window(4, 1), range(2))
    for _ in range(2):
        dataset = traffic.open(80, str(traffic.folder))
        assert torch.equal(read_epochs(dataset, Window(4, 1), range(2)), expected)
    assert sum("train.index" in path for _, path in traffic.service.requests[before:]) == 1
    assert os.path.exists(live.path) and not left.exists()


def test_a_throttled_store_is_retried_and_a_slow_one_is_no_stall(traffic, monkeypatch):
    dataset, beats, window = traffic.open(80), [], Window(4, 1)
    monkeypatch.setattr(block_cache, "WAIT_SECONDS", 0.01)
    with traffic.service.faults(1, (429, 503, "cut"), latency=0.05, match="tfrecord", limit=3) as spoiled:
        streamed = read_epochs(dataset, window, range(2), on_wait=lambda: beats.append(time.monotonic()))
    assert spoiled.total() == 3 and len(beats) > 2
    assert torch.equal(streamed, read_epochs(traffic.local, window, range(2)))


@pytest.mark.parametrize("damage", ["is missing", "cut short", "fails its checksum"])
def test_a_damaged_shard_is_named(traffic, damage):
    shard = Dataset.open(traffic.location).shard_locations("test")[0]
    whole = storage.read_bytes(shard)
    storage.delete(shard)
    if damage != "is missing":
        storage.write_bytes(shard, whole[:-9] if damage == "cut short" else whole[:-9] + bytes(9))
    try:
        with pytest.raises(CorruptDataError, match=f"{shard}.*{damage}"):
            list(batches(traffic.open(40), "test", batch_size=BATCH, image_size=16, workers=0))
    finally:
        storage.write_bytes(shard, whole)


def job_for(traffic, out, images):
    size = traffic.gb(images) if isinstance(images, int) else images
    return training.job_for(traffic.location, out, batch_size=BATCH, disk_cache_gb=size)


def test_a_resume_with_another_cache_keeps_the_window_and_the_weights(traffic, tmp_path):
    unbroken = training.run(job_for(traffic, tmp_path / "unbroken", 120))
    assert sum(traffic.sizes) < 2 * traffic.local.size and traffic.most_held / 1e9 <= traffic.gb(120)
    first = job_for(traffic, tmp_path / "broken", 120)
    first.settings = first.settings.model_copy(update={"checkpoint_every_steps": 10})
    training.interrupt(first, 30)
    with pytest.raises(InputError, match="window of 36 images") as refusal:
        job_for(traffic, tmp_path / "broken", 20)
    larger, anew = (remedy["settings"] for remedy in refusal.value.remedies)
    assert anew == {"force": "true"}
    resumed = training.run(job_for(traffic, tmp_path / "broken", larger["disk_cache_gb"]))
    assert resumed.completion.training.resumed_from_step
    training.assert_same_weights(unbroken, resumed)


def test_a_dataset_that_fits_or_is_on_a_disk_keeps_the_full_shuffle(stored, tmp_path):
    _, local, location = stored
    in_place = training.train(local, tmp_path / "disk", epochs=1, disk_cache_gb=1e-9)
    options = {"epochs": 1, "checkpoint_every_steps": 2}
    training.interrupt(training.job_for(location, tmp_path, disk_cache_gb=local.size / 1e9, **options), 14)
    with pytest.raises(InputError, match="began with a full shuffle"):
        training.job_for(location, tmp_path, disk_cache_gb=local.size / 2e9, **options)
    training.assert_same_weights(in_place, training.train(location, tmp_path, **options))


def test_a_cache_too_small_is_refused_before_training_and_by_the_trainer(traffic, tmp_path):
    with pytest.raises(InputError, match=r"too small. Each machine needs [\d.]+ GB") as refusal:
        job_for(traffic, tmp_path, 2)
    (remedy,) = refusal.value.remedies
    job = job_for(traffic, tmp_path, remedy["settings"]["disk_cache_gb"])
    job.settings = job.settings.model_copy(update={"disk_cache_gb": traffic.gb(2)})
    with pytest.raises(InputError, match=re.escape(str(refusal.value))) as late:
        rank.train(job)
    assert late.value.remedies == [remedy]


def test_a_full_disk_stops_with_one_message(traffic, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(block_cache, "open", lambda file, _: full(os.close(file)), raising=False)
    with pytest.raises(DiskFullError, match=r"shardline-blocks.*disk_cache_gb"):
        training.run(job_for(traffic, tmp_path, 120))

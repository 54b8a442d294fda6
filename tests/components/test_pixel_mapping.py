"""One mapping keeps the signal of a whole dataset, from its preparation to the export."""

import io
import json
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from components.datasets import convert
from components.datasets.listing import scan
from components.datasets.mapping import is_stored_wrongly
from components.datasets.state import State
from tests.support.image_sets import contents, fill, prepared, put
from trainer.data.images import UnreadableImage, to_pixels
from trainer.errors import InputError
from trainer.export import example
from trainer.networks import models
from trainer.pixel_mapping import PixelMapping
from trainer.prediction.predictor import square_of
from trainer.settings import Settings, parse_settings

DATASETS = "out/image-classifier/datasets"


def marks(seed):
    """Blocks at both sides, so that no image is a copy of another."""
    blocks = np.random.default_rng(seed).random((8, 8)) < 0.5
    blocks[:, 2:6] = False
    return blocks.repeat(3, axis=0).repeat(3, axis=1)


def frame(seed, floor, rise, kind="u2", bands=()):
    """A square that is `rise` above a noisy floor."""
    values = floor + np.random.default_rng(seed).normal(0, abs(rise) / 40, (24, 24, *bands))
    values[6:18, 6:18] += rise
    values[marks(seed)] += rise
    return values.astype(kind)


def file_of(values, ending=".tif", *options):
    return cv2.imencode(ending, values, options)[1].tobytes()


def frames(floor, rise, kind="u2", ending=".tif", bands=(), edit=lambda values: None, numbers=range(12)):
    for name, share in (("dim", 0.5), ("bright", 1)):
        for number in numbers:
            values = frame(zlib.crc32(f"{name}{number}".encode()), floor, share * rise, kind, bands)
            edit(values)
            put(Path("data"), f"{name}/{number}{ending}", file_of(values, ending))


def levels(dataset, label):
    """The stored grey of the floor and of the square."""
    stored = [image.jpeg for image in contents(dataset).values() if image.label == label]
    pixels = np.mean([np.asarray(Image.open(io.BytesIO(jpeg)).convert("L")) for jpeg in stored], axis=0)
    return pixels[20:, 8:16].mean(), pixels[9:15, 9:15].mean()


def assert_signal(dataset):
    (floor, dim), (same_floor, bright) = levels(dataset, "dim"), levels(dataset, "bright")
    assert abs(floor - same_floor) < 3 and dim - floor > 45 and bright - dim > 45


def refusal(**settings):
    with pytest.raises(InputError) as caught:
        prepared("data", **settings)
    return caught.value


def hot_pixel(values):
    values[2, 2] = values[0] = 30_000


def no_readings(values):
    values[:3], values[3], values[4] = np.nan, np.inf, -9999


def black_border(values):
    values[:4] = 0


@pytest.mark.parametrize(
    "form",
    [
        {"floor": 300, "rise": 3000, "ending": ".png", "edit": hot_pixel},
        {"floor": 51_000, "rise": 100, "ending": ".png", "edit": black_border},
        {"floor": 51_000, "rise": 100, "ending": ".png", "bands": (3,)},
        {"floor": 51_000, "rise": 100, "bands": (3,)},
        {"floor": -900, "rise": 800, "kind": "i2"},
        {"floor": -20, "rise": 60, "kind": "f4", "edit": no_readings},
        {"floor": 1e-4, "rise": 1e-4, "kind": "f4"},
    ],
)
def test_one_range_keeps_the_signal_and_the_export_sees_what_predict_does(form):
    frames(**form)
    result = prepared("data")
    assert (result.converted, result.rejected) == (24, [])
    assert_signal(result.dataset)
    rules = models.describe_for(Settings(model="own:model", image_size=24), result.dataset).preprocessing
    file, fields = next(Path("data/bright").iterdir()), json.loads(rules.model_dump_json())
    seen = square_of(file.read_bytes(), rules)
    assert abs(seen[9:15, 9:15].mean() - levels(result.dataset, "bright")[1]) < 4
    assert np.array_equal(example.square(example.opened(str(file), fields), fields), seen)


@pytest.mark.parametrize("form", [(".png",), (".tif",), (".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1)])
def test_sixteen_bit_colours_are_read_exactly(form):
    low = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint16)
    pixels = to_pixels(file_of(low + 900, *form), 64, "#ffffff", PixelMapping(value_range=(900, 1155)))
    assert np.array_equal(pixels, low[..., ::-1])


def test_a_turned_sixteen_bit_photo_is_turned_in_both_its_bytes():
    low = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint16)
    planar, orientation = b"\x1c\x01\x03\0\x01\0\0\0\x01", b"\x12\x01\x03\0\x01\0\0\0\x06"
    Path("a.tif").write_bytes(
        file_of(low + 900, ".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1).replace(planar, orientation)
    )
    rules = models.describe(
        "own:model", ["a"], 32, 64, "#ffffff", mapping=PixelMapping(value_range=(900, 1155))
    ).preprocessing
    upright = np.rot90(low[..., ::-1], -1)
    assert np.array_equal(to_pixels(Path("a.tif").read_bytes(), 64, "#ffffff", rules), upright)
    assert np.array_equal(example.opened("a.tif", rules.model_dump()), upright)


def test_the_range_is_remembered_and_images_far_outside_it_stop_the_run():
    frames(300, 3000)
    assert prepared("data").dataset.manifest.value_range == (0, 4095)
    frames(300, 3700, numbers=[12])
    grown = prepared("data")
    assert (grown.converted, grown.dataset.manifest.value_range) == (2, (0, 4095))
    frames(300, 9000, numbers=[13])
    assert "far outside value_range" in str(refusal())
    wider = prepared("data", **refusal().remedies[0]["settings"])
    assert (wider.converted, wider.rejected) == (28, []) and wider.dataset.manifest.value_range[1] > 9300
    assert prepared("data").dataset == wider.dataset


def test_new_images_of_twelve_bits_among_sixteen_stop_the_run_and_one_dark_class_does_not():
    frames(5000, 50_000)
    prepared("data")
    for number in range(20, 26):
        put(Path("data"), f"night/{number}.tif", file_of(frame(number, 300, 3000)))
    assert prepared("data").converted == 6
    frames(300, 3000, numbers=range(20, 24))
    assert "at most 12 bits" in str(refusal())
    assert prepared("data", **refusal().remedies[0]["settings"]).dataset.manifest.value_range == (0, 65535)


def test_a_range_for_images_of_eight_bits_is_refused():
    fill(Path("data"), {"dim": 8, "bright": 8})
    error = refusal(value_range="0:4095")
    assert "value_range does not apply" in str(error)
    assert sum(prepared("data", **error.remedies[0]["settings"]).dataset.class_counts().values()) == 16


def test_a_dead_frame_is_left_out_and_has_no_say():
    frames(51_000, 100)
    put(Path("data"), "dim/dead.tif", file_of(frame(0, 20, 5)))
    for _ in range(2):
        result = prepared("data")
        assert [reject.reason for reject in result.rejected] == [convert.OUT_OF_RANGE]
    assert_signal(result.dataset)


def test_a_model_refuses_values_far_outside_its_own_and_not_those_that_its_window_clips():
    frames(300, 3000)
    dataset = prepared("data", value_range="0:1000").dataset
    rules = models.describe_for(Settings(model="own:model", image_size=24), dataset).preprocessing
    assert square_of(file_of(frame(0, 300, 3000)), rules).max() == 255
    with pytest.raises(UnreadableImage, match="far outside the 0:4095"):
        square_of(scaled := file_of(frame(0, 300, 3000) * 16), rules)
    assert square_of(scaled, rules, clips=True).min() > 200


def test_a_typed_window_may_clip_but_not_miss_the_images():
    frames(300, 3000)
    assert prepared("data", **refusal(value_range="5000:6000").remedies[0]["settings"]).converted == 24
    result = prepared("data", value_range="0:1000")
    assert (result.converted, levels(result.dataset, "dim")[1]) == (24, 255)
    assert convert.conversion_key(Settings(value_range="0:1000")) != convert.conversion_key(Settings())


@pytest.mark.parametrize("text", ["4095", "9:1", "0:inf", "nan:1", "0:1:2", "a:b"])
def test_a_range_is_two_rising_numbers(text):
    with pytest.raises(InputError, match="such as 0:4095"):
        parse_settings({"value_range": text})


def test_ordinary_images_have_no_mapping_and_a_later_deep_one_converts_alone():
    first = prepared(fill(Path("data"), {"dim": 8, "bright": 8})).dataset
    rules = models.describe_for(Settings(model="own:model"), first).preprocessing
    assert "value_range" not in Path(first.location, "manifest.json").read_text() + rules.model_dump_json()
    frames(300, 3000, numbers=[20])
    grown = prepared("data")
    assert (grown.converted, grown.dataset.manifest.value_range) == (2, (0, 4095))
    assert prepared("data").dataset == grown.dataset


def stored_unmeasured(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(convert.PixelRules, "fault", lambda *_: "")
        dataset = prepared("data").dataset
    state, generation = State.read(DATASETS)
    state.header.is_measured = False
    state.commit(DATASETS, generation)
    return dataset


def needs_preparing():
    return is_stored_wrongly(scan("data", Settings()), Settings(), str(Path(DATASETS).absolute()))


def test_images_that_were_stored_nearly_black_are_converted_again(monkeypatch):
    frames(300, 3000)
    dark = stored_unmeasured(monkeypatch)
    assert levels(dark, "bright")[1] < 15 and needs_preparing()
    assert_signal(mended := prepared("data").dataset)
    assert np.array_equal(mended.index("test")["image_id"], dark.index("test")["image_id"])
    assert not needs_preparing()


@pytest.mark.parametrize("plans_first", [False, True])
@pytest.mark.parametrize("form", [(5000, 50_000), (0.1, 0.7, "f4")])
def test_images_that_fill_their_types_range_stay_as_they_were_stored(form, plans_first, monkeypatch):
    frames(*form)
    before = stored_unmeasured(monkeypatch)
    assert not (plans_first and needs_preparing())
    for _ in range(2):
        again = prepared("data")
        assert (again.converted, again.dataset) == (0, before)


def with_alpha(colours, alpha):
    for number in range(24):
        bands = np.dstack([colours(number), alpha(number)])
        put(Path("data"), f"{['dim', 'bright'][number % 2]}/{number}.png", file_of(bands, ".png"))


@pytest.mark.parametrize("was_stored", [False, True])
def test_white_shapes_on_transparency_ask_for_a_background(was_stored, monkeypatch):
    def shape(number):
        return np.where(marks(number), 255, np.pad(np.full((12, 12), 255, "u1"), 6))

    with_alpha(lambda _: np.full((24, 24, 3), 255, "u1"), shape)
    if was_stored:
        stored_unmeasured(monkeypatch)
    floor, square = levels(prepared("data", **refusal().remedies[0]["settings"]).dataset, "dim")
    assert square - floor > 100


def scene(number):
    return frame(number, 30, 80 * (1 + number % 2), "u1", (3,))


def test_a_fourth_band_that_is_a_measurement_hides_nothing():
    with_alpha(scene, lambda number: frame(number, 10, 40, "u1"))
    dataset = prepared("data", **refusal().remedies[1]["settings"]).dataset
    assert_signal(dataset)
    assert prepared("data").dataset == dataset
    rules = models.describe_for(Settings(model="own:model", image_size=24), dataset).preprocessing
    seen, fields = square_of(Path("data/dim/0.png").read_bytes(), rules), rules.model_dump()
    assert np.array_equal(seen, scene(0)[..., ::-1])
    assert np.array_equal(example.square(example.opened("data/dim/0.png", fields), fields), seen)
    assert levels(prepared("data", background="#000000").dataset, "dim")[0] < 5


@pytest.mark.parametrize("was_stored", [False, True])
def test_soft_transparency_stops_the_run_until_it_is_named(was_stored, monkeypatch):
    with_alpha(scene, lambda number: frame(number, 10, 100, "u1"))
    if was_stored:
        stored_unmeasured(monkeypatch)
    error = refusal()
    assert "data/bright/1.png" in str(error)
    assert levels(prepared("data", **error.remedies[0]["settings"]).dataset, "dim")[0] > 240
    put(Path("data"), "dim/new.png", file_of(np.dstack([scene(30), frame(30, 10, 100, "u1")]), ".png"))
    assert prepared("data").converted == 1
    assert_signal(prepared("data", alpha="Ignore").dataset)


def test_a_cut_out_keeps_its_transparency():
    with_alpha(scene, lambda number: np.where(marks(number), 255, 0).astype("u1"))
    assert levels(prepared("data").dataset, "dim")[0] > 250

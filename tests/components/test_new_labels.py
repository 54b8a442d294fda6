import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

import shardline
from components.datasets.browsing import Images
from components.datasets.corrections import COLUMNS, id_text
from components.datasets.large_listing import LargeListing
from components.datasets.listing import Listing
from components.datasets.new_labels import answered_ids
from components.datasets.new_labels_file import escaped
from components.datasets.originals import Originals
from components.datasets.prepare import prepare
from components.datasets.state import State
from components.datasets.work_units import convert_units
from components.run.plan import plan_run
from components.sources import in_parts
from components.template_config import TemplateConfig
from tests.components.test_prepare_packed import pack, parquet
from tests.support.image_sets import fill, picture, put, saved, scene
from tests.support.new_labels import answers, id_of, row
from trainer import storage
from trainer.data import records
from trainer.data.dataset import SPLITS, Dataset
from trainer.errors import InputError
from trainer.settings import Settings
from trainer.workspace import LISTING, UNITS, Workspace

PLAIN = ("path", "label")


def stored(result):
    """Each image's split and label, by its id."""
    dataset = Dataset.open(result.dataset) if isinstance(result.dataset, str) else result.dataset
    return {
        id_text(image_id): (split, dataset.label_names[label])
        for split in SPLITS
        for image_id, label in dataset.index(split)[["image_id", "label"]].tolist()
    }


def held_out(result):
    return {key: value for key, value in stored(result).items() if value[0] != "train"}


def again(data="images", out="out", **settings):
    return shardline.prepare(str(data), out, **settings)


def planned(run_id, data="images", **typed):
    settings = Settings(model="resnet18", **typed)
    return plan_run(str(data), storage.absolute("out"), settings, TemplateConfig(), run_id, "", "")[0]


def remembered():
    return set(map(id_text, answered_ids(Workspace.of("out", "image-classifier")).tolist()))


@pytest.fixture
def images(tmp_path):
    return fill(tmp_path / "images", {"roses": 12, "=1+1": 12})


@pytest.fixture
def pool(tmp_path):
    return [put(tmp_path, f"pool/{number}.jpg") for number in range(6)]


def test_answers_join_train_and_outlast_the_file_the_pool_and_clean(images, pool):
    bare, ids = stored(again(out="bare")), list(map(id_of, pool))
    rows = [row(pool[0], "Roses"), row(pool[1], "'=1+1"), row(pool[2], "Tulips"), row(pool[3], "tulips")]
    first = again(new_labels=answers(*rows, row(pool[4], action="skip")))
    labels = ("roses", "=1+1", "Tulips", "Tulips")
    expected = bare | {key: ("train", label) for key, label in zip(ids, labels, strict=False)}
    assert (stored(first), first.new_labels, remembered()) == (expected, 4, set(ids[:5]))
    assert "4 training image(s) come from new labels" in Path(first.report).read_text()
    assert [text for text in first.warnings if "no image of" in text] == []
    assert "'Tulips', which is therefore learnt but untested" in " ".join(first.warnings)

    second = [
        row(pool[0], "=1+1"),
        row(pool[5], "roses"),
        row(pool[5], "TULIPS"),
        row(pool[1], "", "withdraw"),
    ]
    expected |= {ids[0]: ("train", "=1+1"), ids[5]: ("train", "Tulips")}
    del expected[ids[1]]
    assert stored(again(new_labels=answers(*second))) == expected and ids[1] not in remembered()

    shutil.rmtree("pool")
    shardline.clean(out="out", keep=0, abandoned_after=0)
    shutil.move("out", "moved")
    assert stored(again(out="moved", new_labels="labels.csv")) == expected
    converted = again(out="moved", new_labels="none", stored_size=16)
    assert (stored(converted), converted.converted) == (expected, len(expected))


def webdataset(rows):
    files = {f"{name}.jpg": item["image"] for name, item in rows.items()}
    labels = {f"{name}.cls": b"%d" % item["label"] for name, item in rows.items()}
    return pack(dict(sorted((files | labels).items())), "tar")


PACKERS = {
    "parquet": lambda rows: parquet([tuple(item.values()) for item in rows.values()], ["a", "b"]),
    "tar": webdataset,
    "tfrecord": lambda rows: b"".join(records.frame(records.encode_example(item)) for item in rows.values()),
}


@pytest.mark.parametrize("kind", ["csv", *PACKERS])
def test_a_large_source_of_any_kind_is_frozen_with_them_and_converted_by_workers(
    kind, pool, tmp_path, monkeypatch
):
    lines = []
    for shard in ("train-0", "train-1", "train-2", "test-0"):
        rows = {f"{shard}-{n}": {"image": picture((shard, n)), "label": n % 2} for n in range(16)}
        if kind == "csv":
            lines += [(f"{name}.jpg", item["label"], shard[:-2]) for name, item in rows.items()]
            answers(*lines, file="data/labels.csv", header=(*PLAIN, "split"))
            for name, item in rows.items():
                put(tmp_path, f"data/{name}.jpg", item["image"])
        else:
            put(tmp_path, f"data/{shard}.{kind}", PACKERS[kind](rows))
    bare = again("data", "bare")
    for name, value in {"WHOLE_ROWS": 20, "PART_ROWS": 32, "MARGIN": 4}.items():
        monkeypatch.setattr(in_parts, name, value)
    monkeypatch.setattr("components.datasets.scanning._may_read_whole", lambda *_: False)
    plan = planned("run", "data", new_labels=answers(*(row(path, "c") for path in pool)), prepare_workers=2)
    shutil.rmtree("pool")
    assert sum(convert_units(plan.file(UNITS), worker, plan.settings) for worker in range(2)) == 70
    listing = Listing.load(plan.file(LISTING))
    result = prepare(listing, plan.settings, plan.workspace, plan.corrections())
    assert isinstance(listing, LargeListing) and (result.converted, result.new_labels.images) == (0, 6)
    assert stored(result) == stored(bare) | dict.fromkeys(remembered(), ("train", "c"))
    originals = Originals(result.dataset)
    list(originals.map(len, "train", np.arange(result.dataset.count("train"))))
    assert not originals.stand_ins


def test_an_archive_and_sets_and_numbers_take_them(images, pool):
    with zipfile.ZipFile("images.zip", "w") as archive:
        for file in images.glob("*/*"):
            archive.write(file, file.relative_to(images))
    zipped = again("images.zip", "zipped", new_labels=answers(row(pool[0], "roses")))
    assert stored(zipped)[id_of(pool[0])] == ("train", "roses")

    for task, cells, given, names in (
        ("multi_label", ["a", "b", "a|b"], ["c|B", "(no label)"], ["b|c", "(no label)"]),
        ("regression", range(24), ["'-2.50", "3,5"], ["-2.5", "3.5"]),
    ):
        lines = [(file, cells[at % len(cells)]) for at, file in enumerate(sorted(images.glob("*/*")))]
        table = answers(*lines, file=f"{task}.csv", header=PLAIN)
        result = again(table, task, task=task, new_labels=answers(*map(row, pool, given)))
        assert [stored(result)[id_of(path)] for path in pool[:2]] == [("train", name) for name in names]
        assert held_out(result) == held_out(again(table, f"bare-{task}", task=task))
    with pytest.raises(InputError, match="line 2, has the label 'many', which is no number"):
        again(table, task, task=task, new_labels=answers(row(pool[0], "many")))
    with pytest.raises(InputError, match=r"line 2, has the label 'a, d'.*written as a\|b"):
        again(
            "multi_label.csv",
            "multi_label",
            task="multi_label",
            new_labels=answers((pool[0], "a, d"), header=PLAIN),
        )
    a_row_each = answers((pool[2], "a"), (pool[3], "a"), (pool[2], "B"), header=PLAIN)
    sets = stored(again("multi_label.csv", "multi_label", task="multi_label", new_labels=a_row_each))
    assert [sets[id_of(path)][1] for path in pool[2:4]] == ["a|b", "a"]
    other = again(out=task, task="single_label")
    assert other.new_labels == 0 and "2 new label(s) are for another task" in " ".join(other.warnings)


def look_alike(seed):
    """As from a fixed camera."""
    image = scene("camera")
    image.paste(scene(seed, (14, 14)), (random.Random(seed).randrange(140), 50))
    return saved(image)


@pytest.mark.parametrize("draw", [picture, look_alike])
def test_they_have_no_say_in_any_split_now_or_later(draw, tmp_path):
    for week in range(3):
        for name in ("cat", "dog", "ant")[: 2 + (week > 0)]:
            for number in range(20 if week else 60):
                put(tmp_path, path := f"images/{name}/{week}{number:02}.jpg", draw(path))
        new = [put(tmp_path, path := f"pool/{week}-{number}.jpg", draw(path)) for number in range(12)]
        result = again(new_labels=answers(*map(row, new, ["cat", "ant", "bee"] * 4)))
        assert held_out(result) == held_out(again(out="bare")) and result.new_labels >= 9 * (week + 1)


def test_no_copy_of_a_held_out_image_is_learnt_and_no_copy_of_a_learnt_one_is_held_out(tmp_path):
    scenes = {put(tmp_path, f"images/{'ab'[n % 2]}/{n}.jpg", saved(scene(n))): scene(n) for n in range(30)}
    before = stored(again())
    tested, trained = ([path for path in scenes if before[id_of(path)][0] == at] for at in ("test", "train"))
    copies = [
        saved(scenes[tested[0]], 60),
        saved(ImageOps.mirror(scenes[tested[1]])),
        Path(tested[0]).read_bytes(),
    ]
    new = [put(tmp_path, f"pool/{n}.jpg", data) for n, data in enumerate(copies)]
    fresh = [put(tmp_path, f"pool/new-{n}.jpg", saved(scene(f"new {n}"))) for n in range(12)]
    rows = [
        *(row(path, "only copies") for path in (new[0], new[2], trained[0])),
        *(row(path, "a") for path in fresh),
    ]
    result = again(new_labels=answers(*rows, row(new[1], "b" if before[id_of(tested[1])][1] == "a" else "a")))
    assert stored(result) == before | {id_of(path): ("train", "a") for path in fresh}
    assert result.classes == ["a", "b"] and len(result.rejected) == 4
    assert "2 (the data has this image under another label); 2 (a copy of a validation" in " ".join(
        result.warnings
    )

    moved = [put(tmp_path, f"images/b/moved-{n}.jpg", Path(fresh[n]).read_bytes()) for n in range(6)]
    moved += [put(tmp_path, f"images/b/again-{n}.jpg", saved(scene(f"new {n}"), 60)) for n in range(6, 12)]
    later = stored(again(test_fraction=0.4, validation_fraction=0.4))
    assert {later[id_of(path)] for path in moved} == {("train", "b")}


def test_a_copy_that_the_user_holds_out_later_counts_as_seen_by_earlier_models(tmp_path):
    fill(tmp_path / "images", {f"{split}/{name}": 3 for split in ("train", "test") for name in "ab"})
    new = put(tmp_path, "pool/0.jpg", saved(scene(0)))
    workspace = Workspace.of("out", "image-classifier")
    assert again(new_labels=answers(row(new, "a"))).new_labels == 1
    copy = put(tmp_path, "images/test/a/copy.jpg", saved(scene(0), 60))
    assert again().new_labels == 0
    originals = State.read(workspace.datasets)[0].originals(answered_ids(workspace))
    assert list(map(id_text, originals.tolist())) == [id_of(copy)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("{label}/x{group}-{shot}.jpg", {"group_pattern": "^(x[0-9]+)-"}),
        ("{label}/x{group}/{shot}.jpg", {"group_pattern": "^[^/]+/(x[0-9]+)/"}),
        ("{label}/patient{group}_{shot}.jpg", {}),
        ("{label}/patient_{group}/{shot}.jpg", {}),
        ("{group}{shot}.jpg", {"group_column": "ward"}),
    ],
)
def test_a_held_out_group_gets_none_and_a_learnt_group_is_never_held_out(name, settings, tmp_path):
    def shots(folder, groups, shot):
        paths = {n: name.format(label="ab"[n % 2], group=n, shot=shot) for n in groups}
        return [(put(tmp_path, f"{folder}/{path}"), "ab"[n % 2], f"w{n}") for n, path in paths.items()]

    def data(rows):
        return answers(*rows, file="data.csv", header=header) if "group_column" in settings else "images"

    header, own = (*PLAIN, "ward"), shots("images", range(16), "a") + shots("images", range(16), "b")
    before, new = stored(again(data(own), **settings)), shots("pool", range(26), "c")
    result = again(data(own), new_labels=answers(*new, header=header), **settings)
    unused = [id_of(path) not in stored(result) for path, *_ in new]
    assert unused == [before[id_of(path)][0] != "train" for path, *_ in own[:16]] + [False] * 10
    assert f"{sum(unused)} (in the group of a validation or test image)" in " ".join(result.warnings)
    own += shots("images", range(16, 26), "a")
    assert held_out(again(data(own), test_fraction=0.4, **settings)) == held_out(result)


def test_only_other_answers_change_the_signature_and_trials_and_plans_keep_nothing(images, pool):
    bare, file = planned("bare"), answers(row(pool[0], "roses"))
    trial = again(new_labels=file, trial=True)
    assert shardline.plan("images", "out", new_labels=file, model="resnet18").images == 25
    assert trial.new_labels == 1 and not Path("out/image-classifier/new-labels").exists()
    assert planned("after").signature == bare.signature
    first = planned("first", new_labels=file)
    assert again().dataset == trial.dataset
    same = [planned("same", new_labels=shutil.copy(file, "renamed.csv")), planned("without")]
    assert {plan.signature for plan in same} == {first.signature} != {bare.signature}
    assert planned("other", new_labels=answers(row(pool[0], "=1+1"))).signature != first.signature


def test_corrections_reach_them_and_give_the_datas_images_a_new_class(images, pool):
    own, ids = id_of(images / "roses/0.jpg"), list(map(id_of, pool))
    again(new_labels=answers(*map(row, pool, ["roses", "roses", "tulips"])))
    rows = [(ids[0], "", "roses", "relabel", "=1+1"), (ids[1], "", "roses", "drop", "")]
    result = again(corrections=answers(*rows, (own, "", "roses", "relabel", "tulips"), header=COLUMNS))
    after = stored(result)
    assert (after[ids[0]], ids[1] in after, after[own][1]) == (("train", "=1+1"), False, "tulips")
    browsed = Images(Dataset.open(result.dataset))
    assert all(map(storage.exists, map(browsed.path, range(len(after))))) and result.new_labels == 2


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_changed_file_does_not_get_the_label_and_a_gone_one_stops_nothing(images, pool, has_ids):
    ids = list(map(id_of, pool))
    if has_ids:
        file = answers(*(row(path, "roses") for path in pool[:2]))
    else:
        shutil.copy(pool[1], "pool/tw\u00efn.jpg")
        lines = [
            ("../pool/0.jpg", "roses"),
            ("..\\pool\\twi\u0308n.jpg", "roses"),
            (pool[1], "roses"),
            (pool[2], "N/A"),
        ]
        file = answers(*lines, file="firm/labels.csv", header=("File name", "Class"))
        assert "1 row(s) of new_labels have no label" in " ".join(again(new_labels=file).warnings)
    Path(pool[0]).write_bytes(picture("another"))
    result = again(new_labels=file)
    assert id_of(pool[0]) not in stored(result) and ids[1] in stored(result)
    assert (ids[0] in stored(result)) != has_ids
    assert [text for text in result.warnings if "changed" in text and pool[0] in text]
    shutil.rmtree("pool")
    assert again(new_labels=file).dataset == result.dataset


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "path,label\npool/0.jpg,roses\npool/gone.jpg,roses",
            "cannot be read(?s:.*)line 3, .*gone.jpg: missing",
        ),
        ("path,label\npool/0.jpg,?", "line 2, .*leave the cell blank"),
        ("path,label\npool/0.jpg,Skip", "line 2, .*leave the cell blank"),
        ("path,label\npool/0.jpg,roses\npool/0.jpg,tulips", "'roses' on line 2, and 'tulips' on line 3"),
        ("path,label\npool/0.jpg,rosses", "line 2, .*Did you mean 'roses'"),
        ('path,label\npool/0.jpg,"roses\nor not"', "line 2, .*a line break"),
        ("path,label\npool/0.jpg,roses|tulips", "line 2, .*has one class"),
        ("path,label\npool/0.jpg,roses,tulips", "line 2, has more cells"),
        ("path,label\nhttps://example.com/0.jpg,roses", "line 2, has a path that cannot be read"),
        ("path,label\npool/0.jpg,", "no label in any row"),
        ("pool/0.jpg,roses", "has no header"),
        ("image_id,path,label,action\n1.2E+15,pool/0.jpg,roses,add", "line 2, has the image_id"),
        ("path,label,action\npool/0.jpg,roses,keep", "line 2, .*Use add, skip or withdraw"),
        ("path,label,action\npool/0.jpg,,add", "line 2, has the action add and no label"),
        ("path,label,action\npool/0.jpg,roses,skip", "line 2, has a label and the action skip"),
    ],
)
def test_a_bad_file_is_named_and_nothing_of_it_is_remembered(images, pool, text, words):
    Path("bad.csv").write_text(text)
    with pytest.raises(InputError, match=f"bad.csv.*{words}"):
        again(new_labels="bad.csv")
    assert not remembered()


@pytest.mark.parametrize("broken", [b"<html>Not found</html>", saved(scene(0))[:900]], ids=["page", "half"])
def test_an_image_that_does_not_decode_is_named_and_counts_once_it_is_mended(images, pool, broken):
    whole, file = Path(pool[0]).read_bytes(), answers((pool[0], "roses"), (pool[1], "roses"), header=PLAIN)
    Path(pool[0]).write_bytes(broken)
    with pytest.raises(InputError, match=f"line 2, {pool[0]}"):
        again(new_labels=file)
    assert again().new_labels == 0
    Path(pool[0]).write_bytes(whole)
    assert again(new_labels=file).new_labels == 2


def test_a_class_that_the_data_renames_does_not_live_on_in_the_answers(images, pool):
    file = answers(row(pool[0], "roses"), row(pool[1], "tulips"))
    again(new_labels=file)
    (images / "roses").rename(images / "rosa")
    renamed = again(new_labels=file)
    assert {label for _, label in stored(renamed).values()} == {"=1+1", "rosa", "tulips"}
    assert "1 new label(s) have a class that has left the data ('roses')" in " ".join(renamed.warnings)
    assert stored(again(new_labels=answers(row(pool[0], "rosa"))))[id_of(pool[0])] == ("train", "rosa")


@pytest.mark.parametrize("trial", [False, True])
def test_the_page_can_name_any_file(images, tmp_path, trial):
    odd = [
        put(tmp_path, f"pool/{name}", picture(len(name)))
        for name in ("caf\udce9.jpg", "b.jpg ", "two\nlines.jpg")
    ]
    file = answers(*((id_of(path), escaped(path), "roses", "add") for path in odd))
    assert again(new_labels=file, trial=trial).new_labels == 3


def test_each_pages_file_under_the_other_setting_names_the_right_one(images, pool):
    dropped = id_of(images / "roses/0.jpg")
    fixes = answers((dropped, "", "roses", "drop", ""), file="fixes.csv", header=COLUMNS)
    for typed in ({"new_labels": fixes}, {"corrections": answers(row(pool[0], "roses"))}):
        with pytest.raises(
            InputError, match=r"Give it as (corrections=.*fixes|new_labels=.*labels).csv"
        ) as error:
            again(**typed)
        result = again(**typed | error.value.remedies[0]["settings"])
    assert dropped not in stored(result) and result.new_labels == 1
    with pytest.raises(InputError, match=r"A custom loop reads its own data.*Leave out new_labels"):
        planned("loop", entry_point="mine:train", new_labels="labels.csv")


def test_the_file_and_the_workspace_may_lie_inside_the_data(images, pool):
    file = answers(row(pool[0], "roses"), row(images / "roses/0.jpg", "roses"), file=images / "labels.csv")
    first = again(out="images/out", new_labels=file)
    assert len(stored(first)) == 25 and again(out="images/out").dataset == first.dataset

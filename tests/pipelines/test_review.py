"""`shardline audit`, and a run after it. tests/browser tries the review page itself."""

from pathlib import Path

import pytest

from tests.support import shardline
from tests.support.backbones import tiny_backbone
from tests.support.colours import draw

SCRIPT, FORMULA = "<script>", "=1+1"
TRUTH = {"a.png": FORMULA, "b.png": FORMULA, "c.png": "blue", "d.png": "blue"}


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """Four images lie in the class <script>, where they do not belong."""
    folder = tmp_path_factory.mktemp("audited")
    images = Path(draw(folder / "images", ("red", "green", "blue"), per_class=30))
    (images / "red").rename(images / SCRIPT)
    (images / "green").rename(images / FORMULA)
    for number, (name, label) in enumerate(TRUTH.items()):
        (images / label / f"0-{number}.png").rename(images / SCRIPT / name)
    settings = {"embedding_model": tiny_backbone(folder / "backbone"), "image_size": 32, "hardware": "cpu"}
    return images, folder / "out", settings, shardline("audit", images, "--out", folder / "out", **settings)


def suspects(findings):
    return {Path(suspect["path"]).name: suspect["suggested"] for suspect in findings["suspect_labels"]}


def test_a_run_finds_what_the_command_found_and_embeds_nothing_again(audited, monkeypatch):
    images, out, settings, found = audited
    assert suspects(found) == TRUTH and not list(out.glob("*/models"))
    run = shardline("run", images, "--out", out, **settings)
    assert (run["audit"], run["training"]["embedded"]) == (found["summary"], 0)
    assert "4 suspect labels" in Path(run["report"]).read_text()
    assert all(Path(run[key]).exists() for key in ("review", "data_report", "predictions"))
    assert f",'{FORMULA}," in Path(run["predictions"]).read_text("utf-8-sig")


def test_the_page_shows_the_suspects_and_names_the_data(audited):
    images, _, _, found = audited
    page = Path(found["report"]).read_text("utf-8")
    assert f">{images}</p>" in page and "<script>/" not in page
    assert all(f'id="picture-{suspect["image_id"]}"' in page for suspect in found["suspect_labels"])

"""The whole loop: select, label in a browser, and run again with the download."""

from pathlib import Path

import shardline
from tests.pipelines.test_select import fill
from tests.support.backbones import tiny_backbone


def test_a_class_that_was_missing_is_chosen_labelled_and_learnt(browser):
    settings = {"candidates": "layers", "image_size": 32, "hardware": "cpu"}
    settings["embedding_model"] = tiny_backbone("backbone")
    shardline.run(fill("images", dict.fromkeys(("red", "green", "blue"), 70), start=0), "runs", **settings)
    fill("pool", dict.fromkeys(("red", "green", "blue"), 20) | {"yellow": 8})
    selection = shardline.select("default", "pool", count=12, out="runs")

    browser.open(selection.page)
    browser.press("?")
    for image in selection.images[1:]:
        assert browser.in_view() == image.image_id
        colour = Path(image.path).parent.name
        if colour == image.guess:
            browser.press("Enter")
        else:
            browser.press(colour, "Enter" if colour in browser.texts("#choices span") else "Shift+Enter")
    assert browser.in_view() == "end"

    result = shardline.run("images", "runs", new_labels=browser.download(), **settings)
    assert (result.outcome, result.version, result.new_labels) == ("promoted", 2, 11)
    unseen = shardline.predict("default", fill("later", {"yellow": 5}, start=200), out="runs").predictions
    assert {row.label for row in unseen} == {"yellow"}
    assert shardline.select("default", "pool", count=12, out="runs").already_labelled == 12

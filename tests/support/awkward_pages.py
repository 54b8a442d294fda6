"""Reports whose names are hard to lay out, and a check of a page's layout that runs in a browser."""

import csv
from pathlib import Path
from unittest import mock

import shardline
from tests.support.colours import COLOURS, TRAINING, Runs, draw
from tests.support.loop_runs import LoopRuns
from trainer.tasks.decision import Scale
from trainer.workspace.model_folder import CandidateResult, CurvePoint

LONG = "Tomato_leaf_with_late_blight_seen_from_{}_in_the_greenhouse_at_noon_stage_{}"
NAMES = [
    LONG.format("above", 1),
    LONG.format("above", 2),
    LONG.format("below", 1),
    "ひまわりの葉（うどんこ病・初期）",
]
SHORT_NAMES = ["dandelion", "sunflowers", "ひまわり", "たんぽぽ"]
SEARCH = TRAINING.model_copy(
    update={
        "candidates": [
            CandidateResult(
                name=f"vit_small_patch14_dinov2.lvd142m {kind}",
                model="vit",
                image_size=224,
                validation_accuracy=0.68,
                cross_validated_accuracy=0.7,
                chosen=kind == "frozen",
                hours=0.1,
            )
            for kind in ("frozen", "fine-tuned")
        ],
        "learning_curve": [CurvePoint(images=20, accuracy=0.6), CurvePoint(images=40, accuracy=0.68)],
    }
)
# An expression for the browser. It gives a sentence for each fault of the page's layout.
LAYOUT_FAULTS = r"""(() => {
  const faults = [], page = document.documentElement, width = page.clientWidth;
  document.querySelectorAll("details").forEach((details) => { details.open = true; });
  if (page.scrollWidth > width) faults.push(`the page is ${page.scrollWidth} px wide`);
  for (const element of document.querySelectorAll("main *:not(svg *)")) {
    const style = getComputedStyle(element), text = element.textContent.trim().slice(0, 40);
    if (style.overflowX !== "visible" && element.scrollWidth > element.clientWidth + 1) faults.push(`cut off: ${text}`);
    if (new DOMMatrix(style.transform).a < 0) faults.push(`upside down: ${text}`);
  }
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/(?<![\w./-])[A-Za-z]{2,14}(?![\w./-])/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      const isBroken = new Set([...range.getClientRects()].map((box) => Math.round(box.top))).size > 1;
      if (isBroken && !texts.currentNode.parentElement.closest("svg")) faults.push(`broken word: ${word[0]}`);
    }
  }
  return faults;
})()"""


def awkward_pages(folder):
    """Writes a report of each kind under `folder`, and returns their paths by name."""
    folder, colours = Path(folder), list(COLOURS.values())[:4]
    with mock.patch.dict(COLOURS, zip(NAMES + SHORT_NAMES, 2 * colours, strict=True)):
        images = Path(draw(folder / "images", NAMES, per_class=12))
        (images / NAMES[0] / f"{NAMES[1]}.png").write_bytes(b"not an image")
        single = Runs(folder / "single", images)
        single.run(max_class_drop=1)
        compared = single.run(NAMES[:1], {"training": SEARCH})
        short = Runs(folder / "short", draw(folder / "short-images", SHORT_NAMES, per_class=6))

        files = sorted(images.glob("*/0-*.png"))
        sets = ["|".join({file.parent.name, NAMES[at % 2]}) for at, file in enumerate(files)]
        multi = Runs(folder / "multi", _table(images / "sets.csv", files, sets), task="multi_label")
        numbers = Runs(
            folder / "numbers", _table(images / "ages.csv", files, range(len(files))), task="regression"
        )
        scale = Scale(centre=20, spread=1, least=0, most=47)
        drift = shardline.drift(compared.model, images, report=folder / "drift.html", trust_code=True)
        pages = {
            "single label": compared.report,
            "short names": short.run().report,
            "multi-label": multi.run(model={"task": "multi_label"}).report,
            "regression": numbers.run(model={"task": "regression", "scale": scale}).report,
            "custom loop": LoopRuns(folder).run({"values": dict.fromkeys(NAMES, [1, 1, 0] * 9)}).report,
            "data": compared.data_report,
            "data of numbers": f"{numbers.dataset.location}/report.html",
            "drift": drift.report,
        }
    return {name: Path(page) for name, page in pages.items()}


def _table(path, files, labels):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *zip(files, labels, strict=True)])
    return path

"""AutoGluon's image classifier, run in an environment of its own.

python autogluon_peer.py FOLDER SEED SECONDS, where FOLDER holds train, val and test. It trains for SECONDS, so its
start and its predictions come on top. Prints each test file's predicted class.
"""

import json
import sys
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor

PRESET = (
    "medium_quality"  # mobilenetv3_large_100. The larger presets' networks take minutes an epoch on a CPU.
)


def table(folder: Path) -> pd.DataFrame:
    return pd.DataFrame(
        {"image": str(file), "label": file.parent.name} for file in sorted(folder.glob("*/*"))
    )


def main() -> None:
    train, validation, test = (table(Path(sys.argv[1], split)) for split in ("train", "val", "test"))
    predictor = MultiModalPredictor(label="label", eval_metric="accuracy", presets=PRESET, verbosity=2)
    predictor.fit(train, tuning_data=validation, seed=int(sys.argv[2]), time_limit=round(float(sys.argv[3])))
    answers = predictor.predict(test[["image"]])
    print("\n" + json.dumps(dict(zip(test["image"], answers, strict=True))))


if __name__ == "__main__":
    main()

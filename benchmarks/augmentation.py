"""What it costs to neither crop nor mirror by default: a pretrained ResNet-18 under each augmentation."""

import argparse
import statistics
import tempfile

import shardline

ARMS = {
    "The default": {},
    "The whole image, never varied": {"augment": "photo", "min_crop_area": 1, "flip": False},
    "`augment=photo`": {"augment": "photo"},
    "`augment=photo`, `fit=crop`": {"augment": "photo", "fit": "crop"},
}
TRAINING = {"model": "resnet18", "image_size": 128, "epochs": 6, "hardware": "cpu"}
SPLITS = {"validation_fraction": 0.15, "test_fraction": 0.25}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", type=int, nargs="+", default=range(len(ARMS)), help="By number, from 0")
    options = parser.parse_args()
    print("| Data | Training | Validation | Test | Test, by seed |")
    for data in options.data:
        with tempfile.TemporaryDirectory() as out:
            dataset = shardline.prepare(data, out, **SPLITS).dataset
            for name in (list(ARMS)[number] for number in options.arms):
                validation, test = [], []
                for seed in range(options.seeds):
                    trained = shardline.train(
                        dataset, out, in_process=True, seed=seed, **TRAINING, **ARMS[name]
                    )
                    validation.append(trained.epochs[trained.best_epoch - 1].validation_accuracy)
                    test.append(shardline.evaluate(trained.model, dataset).accuracy)
                means = (f"{statistics.fmean(scores):.3f}" for scores in (validation, test))
                each = ", ".join(f"{score:.3f}" for score in test)
                print(f"| {data} | {name} | {' | '.join(means)} | {each} |", flush=True)


if __name__ == "__main__":
    main()

"""What a careful person writes without Shardline: timm, ImageFolder and one cycle of AdamW.

python plain_timm.py FOLDER SEED, where FOLDER holds train, val and test. Prints each test file's predicted class.
"""

import copy
import json
import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

MODEL, SIZE, EPOCHS, BATCH, RATE = "resnet18", 224, 5, 32, 1e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_BF16 = torch.cuda.is_bf16_supported() if DEVICE == "cuda" else torch.cpu._is_avx512_bf16_supported()


def loader(folder: Path, is_training: bool) -> DataLoader:
    width, height = Image.open(next(folder.glob("*/*"))).size
    is_long = width >= 1.8 * height  # a centre crop would cut such images in half
    if is_training:
        usual = width / height if is_long else 1
        crop = [
            v2.RandomResizedCrop(SIZE, (0.4, 1), (usual * 3 / 4, usual * 4 / 3)),
            v2.RandomHorizontalFlip(),
        ]
    else:
        crop = [v2.Resize((SIZE, SIZE))] if is_long else [v2.Resize(round(SIZE / 0.875)), v2.CenterCrop(SIZE)]
    scale = [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    images = ImageFolder(folder, v2.Compose([v2.ToImage(), *crop, *scale]))
    workers = os.cpu_count() - 1 if DEVICE == "cuda" else 0  # on a CPU they would only take the model's cores
    return DataLoader(images, BATCH, shuffle=is_training, drop_last=is_training, num_workers=workers)


def scores(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=IN_BF16):
        return network(images.to(DEVICE, memory_format=torch.channels_last)).float()


@torch.no_grad()
def predictions(network: torch.nn.Module, batches: DataLoader) -> list[int]:
    network.eval()
    return torch.cat([scores(network, images).argmax(1) for images, _ in batches]).tolist()


def accuracy(network: torch.nn.Module, batches: DataLoader, classes: list[str]) -> float:
    pairs = zip(predictions(network, batches), batches.dataset.samples, strict=True)
    return sum(classes[predicted] == Path(file).parent.name for predicted, (file, _) in pairs) / len(
        batches.dataset
    )


def main() -> None:
    folder = Path(sys.argv[1])
    torch.manual_seed(int(sys.argv[2]))
    train, validation, test = (loader(folder / split, split == "train") for split in ("train", "val", "test"))
    network = timm.create_model(MODEL, pretrained=True, num_classes=len(train.dataset.classes))
    network.to(DEVICE, memory_format=torch.channels_last)
    body = [parameter for name, parameter in network.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": network.fc.parameters()}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [RATE, 10 * RATE], EPOCHS * len(train), pct_start=0.15
    )
    best = (-1.0, network.state_dict())
    for _ in range(EPOCHS):
        network.train()
        for images, labels in train:
            loss = torch.nn.functional.cross_entropy(
                scores(network, images), labels.to(DEVICE), label_smoothing=0.1
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if (reached := accuracy(network, validation, train.dataset.classes)) >= best[0]:
            best = reached, copy.deepcopy(network.state_dict())
    network.load_state_dict(best[1])
    answers = zip(test.dataset.samples, predictions(network, test), strict=True)
    print(json.dumps({file: train.dataset.classes[predicted] for (file, _), predicted in answers}))


if __name__ == "__main__":
    main()

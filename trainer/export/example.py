"""Classifies image files: python example.py PHOTO...

Needs onnxruntime, pillow and numpy, and the two other files of this folder.
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps


def opened(path: str, rules: dict) -> Image.Image:
    """Upright, in sRGB, opaque, and at most four times the model's size, as `shardline predict` reads it."""
    with Image.open(path) as file:
        is_deep = file.mode.startswith(("I", "F"))
        if is_deep and not rules.get("value_range"):
            raise ValueError("over 8 bits of grey; use `shardline predict` or `shardline serve`")
        is_deep = is_deep or (
            file.mode in ("RGB", "RGBA") and ";16" in str(file.tile[:1]) and file.format in ("PNG", "TIFF")
        )
        if file.format == "PNG" and "transparency" in file.info and file.tile[0][3] in ("L;2", "L;4"):
            raise ValueError("Pillow misreads its transparency; use `shardline predict` or `shardline serve`")
        side = 4 * int(rules["image_size"] / rules["crop_fraction"])
        scale = min(1, side / min(file.size), 10 * side / max(file.size))
        short, long = sorted(max(1, round(length * scale)) for length in file.size)
        step = next(step for step in (8, 4, 2, 1) if step * scale <= 1)
        file.draft(None, (max(1, file.width // step), max(1, file.height // step)))  # only a JPEG heeds it
        image = ImageOps.exif_transpose(file)
    if is_deep and rules.get("value_range"):
        image = in_eight_bits(image, path, *rules["value_range"])
    if rules.get("ignores_alpha") and image.mode == "RGBA":
        image = image.convert("RGB")
    canvas = Image.new("RGB", image.size, rules["background"])
    canvas.paste(in_srgb(image), mask=image.convert("RGBA").getchannel("A"))
    return shrunk(canvas, *((long, short) if image.width > image.height else (short, long)))


def in_eight_bits(image: Image.Image, path: str, black: float, white: float) -> Image.Image:
    """Maps values of over 8 bits by the model's `value_range`."""
    values = np.asarray(image).astype(float)
    if image.mode.startswith("RGB"):
        values = values[..., :3] * 256 + low_bytes(path)
    levels = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black))
    mapped = Image.fromarray(np.rint(levels).astype(np.uint8))
    if image.mode == "RGBA":
        mapped.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        differs = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
        mapped.putalpha(Image.fromarray(differs).convert("L"))
    mapped.info["icc_profile"] = image.info.get("icc_profile")
    return mapped


def low_bytes(path: str) -> np.ndarray:
    """Pillow keeps the high byte of a 16-bit colour. Told the opposite byte order, it keeps the low one."""
    with Image.open(path) as file:
        tiles: list = file.tile
        old = tiles[0].args if file.format == "PNG" else tiles[0].args[0]
        is_grey, is_big = old == "LA;16B", old[-1] == "B" or (old[-1] == "N" and sys.byteorder == "big")
        new = "RGBA" if is_grey else old[:-1] + ("L" if is_big else "B")
        file.tile = [
            tile._replace(args=new if file.format == "PNG" else (new, *tile.args[1:])) for tile in tiles
        ]
        return np.asarray(ImageOps.exif_transpose(file))[..., slice(1, 2) if is_grey else slice(3)]


def in_srgb(image: Image.Image) -> Image.Image:
    colours = image if image.mode == "CMYK" else image.convert("RGBA").convert("RGB")
    try:
        profile, srgb = io.BytesIO(image.info.get("icc_profile") or b""), ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(profile, srgb, colours.mode, "RGB").apply(colours)
    except (ImageCms.PyCMSError, OSError):  # it has no usable profile
        return colours.convert("RGB")


def shrunk(image: Image.Image, width: int, height: int) -> Image.Image:
    """By OpenCV's filters: the mean over each new pixel's area or, up to a halving, a blur and linear sampling."""
    ratio = max(image.width / width, image.height / height)
    pixels: np.ndarray = np.asarray(image, np.float32)
    for length in (height, width):
        old = len(pixels)
        if ratio > 2.1:
            sums = np.concatenate([np.zeros_like(pixels[:1]), pixels.cumsum(axis=0)])
            pixels = np.diff(rows_at(sums, np.linspace(0, old, length + 1)), axis=0) * (length / old)
        else:
            if ratio > 1.05:
                weight = min(0.25, (ratio * ratio - 1) / 12)
                padded = np.pad(pixels, ((1, 1), (0, 0), (0, 0)), "reflect")
                pixels = weight * (padded[:-2] + padded[2:]) + (1 - 2 * weight) * pixels
            pixels = rows_at(pixels, (np.arange(length) + 0.5) * old / length - 0.5)
        pixels = pixels.swapaxes(0, 1)
    return Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))


def rows_at(pixels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolates between rows."""
    above = positions.astype(int)
    below, share = np.minimum(above + 1, len(pixels) - 1), (positions - above).astype(np.float32)
    return pixels[above] + (pixels[below] - pixels[above]) * share[:, None, None]


def square(image: Image.Image, rules: dict) -> np.ndarray:
    size = rules["image_size"]
    width = height = size
    if rules["fit"] == "crop":
        width, height = (
            int(int(size / rules["crop_fraction"]) * side / min(image.size)) for side in image.size
        )
        corner = -round((width - size) / 2), -round((height - size) / 2)
    else:
        if rules["fit"] == "pad":
            width, height = (max(1, round(side / (max(image.size) / size))) for side in image.size)
        corner = (size - width) // 2, (size - height) // 2
    canvas = Image.new("RGB", (size, size), tuple(round(255 * level) for level in rules["mean"]))
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
    return np.asarray(canvas)


def cheapest(probabilities: np.ndarray, about: dict) -> int:
    """The class with the least expected cost. A mistake that `costs` does not list costs 1."""
    weights = np.array(about["label_weights"])
    chances = probabilities * weights
    expected = np.where(weights > 0, chances.sum() - chances, np.inf)
    for label, predicted, cost in about["costs"]:
        expected[predicted] += chances[label] * (cost - (label != predicted))
    return int(expected.argmin())


def number(output: float, scale: dict) -> dict:
    """The value and its 90% interval, from the one output of a model with task=regression."""
    estimate = min(max(scale["centre"] + scale["spread"] * output, scale["least"]), scale["most"])
    value = scale["grades"][int(np.searchsorted(scale["cuts"], estimate))] if scale["cuts"] else estimate
    if scale["margin"] is None:
        return {"value": value, "low": None, "high": None}
    low, high = min(estimate - scale["margin"], value), max(estimate + scale["margin"], value)
    if scale["grades"]:
        low, high = max(low, scale["least"]), min(high, scale["most"])
    return {"value": value, "low": max(low, 0.0) if scale["least"] >= 0 else low, "high": high}


if __name__ == "__main__":
    about = json.loads(Path(__file__).with_name("export.json").read_text())
    session, rules = (
        onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx")),
        about["preprocessing"],
    )
    status = 0
    for path in sys.argv[1:]:
        try:
            pixels = square(opened(path, rules), rules)
        except (OSError, ValueError) as error:
            print(json.dumps({"path": path, "error": str(error)}))
            status = 2
            continue
        (probabilities,) = session.run(["probabilities"], {"images": pixels[None]})[0]
        if about["scale"]:
            print(json.dumps({"path": path, **number(float(probabilities[0]), about["scale"])}))
            continue
        chosen = cheapest(probabilities, about) if about["label_weights"] else probabilities.argmax()
        label, score = about["classes"][chosen], float(probabilities[chosen])
        answer, confidence = {"path": path, "label": label, "score": score}, score
        if about["thresholds"]:  # several labels for one image
            has = probabilities >= about["thresholds"]
            answer["labels"] = [about["classes"][id_] for id_ in np.argsort(-probabilities) if has[id_]]
            confidence = float(np.where(has, probabilities, 1 - probabilities).prod())
        answer["unsure"] = None if about["unsure_below"] is None else confidence < about["unsure_below"]
        print(json.dumps(answer))
    sys.exit(status)

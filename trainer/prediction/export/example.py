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
    """Upright, in sRGB and opaque."""
    image = ImageOps.exif_transpose(Image.open(path))
    profile, rgba = image.info.get("icc_profile") or b"", image.convert("RGBA")
    if profile[16:20] == b"RGB ":
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        ImageCms.profileToProfile(rgba, source, target, inPlace=True)
    return Image.alpha_composite(Image.new("RGBA", rgba.size, rules["background"]), rgba).convert("RGB")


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


if __name__ == "__main__":
    about = json.loads(Path(__file__).with_name("export.json").read_text())
    session, rules = (
        onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx")),
        about["preprocessing"],
    )
    for path in sys.argv[1:]:
        (probabilities,) = session.run(
            ["probabilities"], {"images": square(opened(path, rules), rules)[None]}
        )[0]
        label, score = about["classes"][probabilities.argmax()], float(probabilities.max())
        answer, confidence = {"path": path, "label": label, "score": score}, score
        if about["thresholds"]:  # several labels for one image
            has = probabilities >= about["thresholds"]
            answer["labels"] = [about["classes"][id_] for id_ in np.argsort(-probabilities) if has[id_]]
            confidence = float(np.where(has, probabilities, 1 - probabilities).prod())
        answer["unsure"] = None if about["unsure_below"] is None else confidence < about["unsure_below"]
        print(json.dumps(answer))

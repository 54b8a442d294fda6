"""Images with a number each: the higher it is, the redder the image."""

from pathlib import Path

import numpy as np
from PIL import Image


def draw_shades(folder, numbers):
    Path(folder).mkdir(exist_ok=True)
    for at, number in enumerate(numbers):
        red = 40 + 170 * (number - min(numbers)) / np.ptp(numbers)
        pixels = np.array([red, 120, 250 - red]) + np.random.default_rng(at).integers(-35, 35, (24, 24, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, f"{at}.png"))
    rows = (f"{at}.png,{number}" for at, number in enumerate(numbers))
    (table := Path(folder, "labels.csv").absolute()).write_text("\n".join(["file,age", *rows]))
    return table

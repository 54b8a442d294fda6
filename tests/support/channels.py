"""Images with several labels: each of red, green and blue is lit or not."""

from pathlib import Path

import numpy as np
from PIL import Image

LIGHTS = ("red", "green", "blue")


def draw_lights(folder, count=96, start=0):
    """Returns the table, and each file's labels. The table has the images of earlier calls too."""
    Path(folder).mkdir(exist_ok=True)
    truth = {
        f"{number}.png": [name for bit, name in enumerate(LIGHTS) if number >> bit & 1]
        for number in range(start + count)
    }
    for number in range(start, start + count):
        pixels = [200 if name in truth[f"{number}.png"] else 50 for name in LIGHTS] + np.random.default_rng(
            number
        ).integers(-40, 40, (24, 24, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, f"{number}.png"))
    rows = [
        ",".join([file, *(str(int(name in labels)) for name in LIGHTS)]) for file, labels in truth.items()
    ]
    (table := Path(folder, "labels.csv").absolute()).write_text(
        "\n".join([f"file,{','.join(LIGHTS)}", *rows])
    )
    return table, truth

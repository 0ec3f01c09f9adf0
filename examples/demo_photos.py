"""Write a small crawl from the real photos that scikit-image ships: a folder per photo, with crops of it.

python examples/demo_photos.py OUT
"""

import random
import sys
from pathlib import Path

from PIL import Image
from skimage import data

CROPS = 13


def main(out: Path) -> None:
    if out.exists():
        return
    chance = random.Random(0)
    photos = {
        "astronaut": data.astronaut(),
        "cat": data.chelsea(),
        "coffee": data.coffee(),
        "motorcycle": data.stereo_motorcycle()[0],
        "rocket": data.rocket(),
    }
    for subject, pixels in photos.items():
        (out / subject).mkdir(parents=True)
        photo = Image.fromarray(pixels)
        photo.save(out / subject / f"{subject}.jpg", quality=90)
        for number in range(CROPS):
            left, top, right, bottom = (chance.uniform(0, 0.25) * side for side in photo.size * 2)
            crop = photo.crop((left, top, photo.width - right, photo.height - bottom))
            crop.save(out / subject / f"{subject}-{number}.jpg", quality=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Write a small crawl: the five real photos that scikit-image ships, each in a folder with 13 crops of it.

    python examples/demo_photos.py OUT

If OUT exists, it is left as it is.

Credits: the astronaut is by NASA and the rocket by SpaceX (both public domain), the cat is by Stefan van der Walt and
the coffee by Rachel Michetti (both CC0), and the motorcycle is from the Middlebury 2014 stereo data set
(Scharstein et al., GCPR 2014).
"""

import argparse
import random
from pathlib import Path

from PIL import Image
from skimage import data

CROPS_PER_PHOTO = 13
MAX_CROPPED_SHARE = 0.25  # of the width or height, at each edge
JPEG_QUALITY = 90


def random_crop(photo: Image.Image, rng: random.Random) -> Image.Image:
    left = rng.uniform(0, MAX_CROPPED_SHARE) * photo.width
    top = rng.uniform(0, MAX_CROPPED_SHARE) * photo.height
    right = photo.width - rng.uniform(0, MAX_CROPPED_SHARE) * photo.width
    bottom = photo.height - rng.uniform(0, MAX_CROPPED_SHARE) * photo.height
    return photo.crop((left, top, right, bottom))


def write_photos(out: Path) -> None:
    left_view, _right_view, _disparity = data.stereo_motorcycle()
    pixels_by_subject = {
        "astronaut": data.astronaut(),
        "cat": data.chelsea(),
        "coffee": data.coffee(),
        "motorcycle": left_view,
        "rocket": data.rocket(),
    }
    rng = random.Random(0)
    for subject, pixels in pixels_by_subject.items():
        folder = out / subject
        folder.mkdir(parents=True)
        photo = Image.fromarray(pixels)
        photo.save(folder / f"{subject}.jpg", quality=JPEG_QUALITY)
        for number in range(CROPS_PER_PHOTO):
            random_crop(photo, rng).save(folder / f"{subject}-{number}.jpg", quality=JPEG_QUALITY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    if out.exists():
        print(f"{out} exists already, so no photos were written")
        return
    write_photos(out)
    print(f"Wrote the sample photos to {out}")


if __name__ == "__main__":
    main()

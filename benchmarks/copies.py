"""Makes one altered copy of each picture in a folder, for `benchmarks.duplicate_quality`.

python -m benchmarks.copies photos copies    # writes copies/KIND/NAME.jpg
"""

import random
from pathlib import Path

import click
from PIL import Image, ImageOps

KINDS = ("resized", "recompressed", "cropped", "all-three")
SCALE_RANGE = (0.3, 0.75)
QUALITY_RANGE = (30, 75)
GOOD_QUALITY = 90
MOST_CROPPED = 0.08  # of the width or height, at each edge


def write_copy(original: Path, kind: str, out: Path, rng: random.Random) -> None:
    upright = ImageOps.exif_transpose(Image.open(original)).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    if kind in ("cropped", "all-three"):
        sides = (picture.width, picture.height, picture.width, picture.height)
        left, top, right, bottom = (round(side * rng.uniform(0, MOST_CROPPED)) for side in sides)
        picture = picture.crop((left, top, picture.width - right, picture.height - bottom))
    if kind in ("resized", "all-three"):
        picture = ImageOps.scale(picture, rng.uniform(*SCALE_RANGE), Image.Resampling.LANCZOS)
    quality = rng.randint(*QUALITY_RANGE) if kind in ("recompressed", "all-three") else GOOD_QUALITY
    out.parent.mkdir(parents=True, exist_ok=True)
    picture.save(out, quality=quality)


@click.command()
@click.argument("originals", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--most", type=int, help="Copy only this many pictures.")
@click.option("--seed", default=0, show_default=True)
def main(originals: Path, out: Path, most: int | None, seed: int) -> None:
    """Copy each picture in ORIGINALS to OUT. The kinds of copy take turns."""
    paths = sorted(originals.iterdir())
    rng = random.Random(seed)
    rng.shuffle(paths)
    for number, path in enumerate(paths[:most]):
        kind = KINDS[number % len(KINDS)]
        write_copy(path, kind, out / kind / f"{path.name}.jpg", rng)


if __name__ == "__main__":
    main()

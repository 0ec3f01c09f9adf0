"""Makes one altered copy of each picture in a folder, for `benchmarks.duplicate_quality`.

python -m benchmarks.copies photos copies    # writes copies/KIND/NAME.jpg
"""

import random
from pathlib import Path

import click
from PIL import Image, ImageOps

KINDS = ("resized", "recompressed", "cropped", "all-three")
SCALES = (0.3, 0.75)
QUALITIES = (30, 75)
GOOD_QUALITY = 90
MOST_CROPPED = 0.08  # of the width or height, at each edge


def write_copy(original: Path, kind: str, out: Path, chance: random.Random) -> None:
    upright = ImageOps.exif_transpose(Image.open(original)).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    if kind in ("cropped", "all-three"):
        left, top, right, bottom = (round(side * chance.uniform(0, MOST_CROPPED)) for side in picture.size * 2)
        picture = picture.crop((left, top, picture.width - right, picture.height - bottom))
    if kind in ("resized", "all-three"):
        picture = ImageOps.scale(picture, chance.uniform(*SCALES), Image.Resampling.LANCZOS)
    quality = chance.randint(*QUALITIES) if kind in ("recompressed", "all-three") else GOOD_QUALITY
    out.parent.mkdir(parents=True, exist_ok=True)
    picture.save(out, quality=quality)


@click.command()
@click.argument("originals", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--most", type=int, help="Copy only this many pictures.")
@click.option("--seed", default=0, show_default=True)
def main(originals: Path, out: Path, most: int | None, seed: int) -> None:
    """The kinds of copy take turns."""
    paths, chance = sorted(originals.iterdir()), random.Random(seed)
    chance.shuffle(paths)
    for number, path in enumerate(paths[:most]):
        kind = KINDS[number % len(KINDS)]
        write_copy(path, kind, out / kind / f"{path.name}.jpg", chance)


if __name__ == "__main__":
    main()

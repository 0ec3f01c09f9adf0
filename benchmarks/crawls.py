"""Benchmark crawls, built from any folder of photos."""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from PIL import Image

KINDS = ("small", "large", "progressive", "mix")
PICTURES = 500  # encoded; further files repeat them with a serial number, which costs a decoder the same
MIX = ["large"] * 55 + ["progressive"] * 29 + ["PNG"] * 10 + ["WEBP"] * 3 + ["GIF"] * 2 + ["broken"]


def _encode(photo, kind, number):
    """small: a 500 px JPEG. large and progressive: JPEGs of 680 to 2048 px. Other formats: 680 to 1200 px."""
    chance = random.Random(number)
    kind = MIX[number * 37 % 100] if kind == "mix" else kind
    image = Image.open(photo).convert("RGB")
    sides = (680, 1200) if kind in ("PNG", "WEBP", "GIF") else (680, 1200, 1200, 1600, 2048)
    scale = (500 if kind == "small" else chance.choice(sides)) / max(image.size)
    image = image.resize([round(side * scale) for side in image.size], Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    if kind in ("PNG", "WEBP", "GIF"):
        image.save(buffer, kind, **({"compress_level": 3} if kind == "PNG" else {}))
        return kind.lower(), buffer.getvalue()
    image.save(buffer, "JPEG", quality=92 if kind == "small" else 87, progressive=kind == "progressive")
    return "jpg", buffer.getvalue()[: buffer.tell() // 2 if kind == "broken" else None]


def build(photos, kind, count, folder):
    """Write `count` files of distinct content, 1,000 to a subfolder, unless they are there already."""
    folder = Path(folder)
    if folder.exists():
        return folder
    sources = sorted(path for path in Path(photos).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not sources:
        raise click.UsageError(f"{photos} holds no JPEG or PNG photos.")

    def write(start):
        (folder / f"{start // 1000:04d}").mkdir(parents=True)
        for number in range(start, min(start + 1000, count)):
            suffix, data = pictures[number % len(pictures)]
            serial = b"%012d" % number
            data = data[:2] + b"\xff\xfe\0\x0e" + serial + data[2:] if suffix == "jpg" else data + serial
            (folder / f"{start // 1000:04d}/{number:08d}.{suffix}").write_bytes(data)

    with ThreadPoolExecutor() as pool:
        pictures = list(pool.map(lambda n: _encode(sources[n % len(sources)], kind, n), range(min(count, PICTURES))))
        list(pool.map(write, range(0, count, 1000)))
    return folder


@click.command(help=__doc__)
@click.argument("photos")
@click.argument("out")
@click.option("--kind", type=click.Choice(KINDS), default="small")
@click.option("--count", default=60_000)
def main(photos, out, kind, count):
    build(photos, kind, count, out)


if __name__ == "__main__":
    main()

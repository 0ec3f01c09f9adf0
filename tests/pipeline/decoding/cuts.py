"""Cuts many kinds of JPEG, and checks that none is kept. The long form is `python -m tests.pipeline.decoding.cuts N`.

Each cut is given an end marker, and most are moved to where the data looks like a proper ending.
"""

import random
import sys
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import numpy as np

from pipeline.decoding import jpeg, pillow, proof
from pipeline.decoding.screen import screen
from pipeline.items import Refusal
from tests.pipeline.decoding.shards import decoded
from tests.pipeline.pictures import encode, scene

CUTS_A_FILE = 10


def before(marker, extra):
    return lambda data: data.replace(marker, extra + marker, 1)


def odd_scan_header(data):
    at = data.index(b"\xff\xda")
    last_coefficient = at + int.from_bytes(data[at + 2 : at + 4], "big")
    return data if b"\xff\xc2" in data[:at] else data[:last_coefficient] + b"\0" + data[last_coefficient + 1 :]


def spare_bytes_inside(data):
    """After the first scan or interval, if there are several."""
    start = jpeg.parse(data).scans[0].start
    at = next(at for at in range(start, len(data)) if data[at] == 0xFF and data[at + 1])
    return data[:at] + b"\1" * 12 + data[at:]


QUIRKS = {
    "none": lambda data: data,
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "spare bytes between segments": before(b"\xff\xdb", b"\0\0\7"),
    "filler before a marker": before(b"\xff\xc4", b"\xff\xff"),
    "odd scan header": odd_scan_header,
    "a broken profile": before(b"\xff\xdb", b"\xff\xe2\0\x14ICC_PROFILE\0\5\2junk"),
    "an unknown Adobe transform": before(b"\xff\xe0", b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\7"),
    "no JFIF segment, and an unknown transform": lambda data: (
        data[:2] + b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\7" + data[data.index(b"\xff\xdb") :]
    ),
    "spare bytes inside": spare_bytes_inside,
}


def whole_file(chance):
    """A JPEG, and words for how it was made."""
    size = chance.choice([40, 128, 161, 256, 333]), chance.choice([16, 48, 75, 123])
    noise = np.random.default_rng(chance.getrandbits(32)).normal(0, chance.choice([0, 3, 25]), (size[1], size[0], 3))
    pixels = np.clip(np.asarray(scene(chance.getrandbits(32), *size)) * chance.choice([0.2, 1, 3]) + noise, 0, 255)
    options = {
        "quality": chance.choice([10, 50, 75, 90, 95, 100]),
        "subsampling": chance.randrange(3),
        "optimize": chance.random() < 0.4,
        "progressive": chance.random() < 0.2,
        "restart_marker_blocks": chance.choice([0, 0, 0, 0, 1, 7, 16]),
    }
    pixels = pixels[..., 0] if chance.random() < 0.15 else pixels
    quirk = chance.choice(["none", *QUIRKS])
    with patch("PIL.ImageFile.MAXBLOCK", 1 << 20):  # Pillow's own buffer is too small for optimised noise
        data = encode(pixels.astype(np.uint8), **options)
    return QUIRKS[quirk](data), f"{pixels.shape}, {options}, {quirk}"


def cut(data, chance):
    scans = jpeg.parse(data).scans
    # Spare bytes at the very end are no loss.
    first, last = scans[0].start, len(data[: scans[-1].end].removesuffix(b"\1" * 12).removesuffix(b"\0"))
    at = chance.randrange(first, last) if chance.random() < 0.6 else max(first, last - chance.randint(1, 40))
    for length in range(at, max(first, at - chance.choice([0, 60, 60])), -1):
        with suppress(Refusal):
            shorter = screen(data[:length] + jpeg.END).plain
            if shorter and not shorter.progressive and proof.with_extra_row(shorter, "0" * 32):
                return data[:length] + jpeg.END
    return data[:at] + jpeg.END


def main(count, device="cpu", seed=0):
    """Returns what went wrong, and how many whole files went each way."""
    chance, faults, ways = random.Random(seed), [], Counter()
    for _ in range(0, count, 25 * CUTS_A_FILE):
        files, notes = [], []
        for data, note in (whole_file(chance) for _ in range(25)):
            files += [data, *(cut(data, chance) for _ in range(CUTS_A_FILE))]
            notes += [note] * (1 + CUTS_A_FILE)
        with pillow.settings():
            items, _, by_pillow = decoded(device, files, side=16, dali_progressive=False)
        for row, (item, note) in enumerate(zip(items, notes, strict=True)):
            place = row % (1 + CUTS_A_FILE)
            if place == 0:
                ways["Pillow" if row in by_pillow else "DALI"] += 1
            if (item.status == "stored") != (place == 0):
                lost = len(files[row - place]) - len(files[row])
                faults.append(f"{note}, less {lost} bytes, by Pillow {row in by_pillow}: {item.reason or 'stored'}")
    return faults, ways


if __name__ == "__main__":
    faults, ways = main(int(sys.argv[1]), seed=int(sys.argv[2]) if sys.argv[2:] else 0)
    print(*faults, f"{len(faults)} faults in {sys.argv[1]} cuts. The whole files went to {dict(ways)}.", sep="\n")

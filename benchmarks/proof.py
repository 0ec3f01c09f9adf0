"""How the JPEGs in these folders are shown to be whole: by an extra row, by their restart markers, or on the CPU."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import click

from pipeline.decoding import jpeg, libjpeg, pillow
from pipeline.decoding.screen import screen
from tests.pipeline.decoding.shards import decoded


def how_it_is_checked(data):
    parsed = jpeg.parse(data)
    with patch.object(libjpeg, "check", wraps=libjpeg.check) as check:
        result = decoded("cpu", [data])
    (item,) = result.items
    if parsed.progressive:
        return "progressive"
    if item.reason:
        return "baseline, set aside"
    if not screen(data).plain:
        return "baseline, not plain, so decoded on the CPU"
    if result.by_pillow:
        return "baseline, extra row not seen, so decoded on the CPU"
    if check.called:
        return "baseline, checked on the CPU"
    if parsed.restart_interval:
        return "baseline, no CPU check: restart markers"
    return "baseline, no CPU check: extra row"


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=Path)
def main(folders):
    files = (path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())
    with pillow.settings():
        counts = Counter(how_it_is_checked(data) for data in files if data.startswith(jpeg.START))
    for name, count in counts.most_common():
        print(f"{count:7,} {name}")


if __name__ == "__main__":
    main()

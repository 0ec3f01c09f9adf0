"""How often a top-5 tag names an object that people labelled in the photo.

pool5 extract --images coco/images --features tags --store coco-store
python -m benchmarks.tag_quality coco-store coco/labels.jsonl

Each line of the labels file is like {"image": "0009.jpg", "labels": ["bowl", "broccoli"]}.
"""

import json
import math
import re
from pathlib import Path

import click

from stores import FeatureStore


@click.command()
@click.argument("store")
@click.argument("labels", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tags", "name", default="tags", show_default=True, help="The tag set to judge.")
@click.option("--top", default=5, show_default=True)
@click.option("--misses", is_flag=True, help="List the photos that no tag got right.")
def main(store: str, labels: Path, name: str, top: int, misses: bool) -> None:
    """Counts photos with an object other than `person`. A tag must hold the object's name as whole words."""
    rows = map(json.loads, labels.read_text(encoding="utf-8").splitlines())
    truth = {row["image"]: objects for row in rows if (objects := set(row["labels"]) - {"person"})}
    right = 0
    for (image, objects), tags in zip(truth.items(), FeatureStore(store).tags(list(truth), name), strict=True):
        words = ", ".join(tag.label for tag in tags[:top])
        if any(re.search(rf"\b{re.escape(thing)}\b", words, re.IGNORECASE) for thing in objects):
            right += 1
        elif misses:
            print(f"{image}: {words}; labelled {', '.join(sorted(objects))}")
    share = right / len(truth)
    error = math.sqrt(share * (1 - share) / len(truth))
    print(f"{right} of {len(truth)} photos: {share:.3f} (standard error {error:.3f})")


if __name__ == "__main__":
    main()

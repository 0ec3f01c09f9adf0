"""The images that a report shows, each with its thumbnail, tags and activation map."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps

from pipeline.decoding import pillow
from pipeline.inputs.read import originals
from pipeline.items import Refusal
from pipeline.thumbnails import data_url, thumbnail
from stores import FeatureStore, Pool5Error, Tag
from stores.sets import TagSet

SIDE = 280
READERS = 4  # threads
LOOSE_FILE = -1  # in place of an archive's number
COPIES_TRIED = 4  # some files of an image may have been deleted since
HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])  # from weak to strong
Row = dict[str, Any]


@dataclass(frozen=True)
class Card:
    """What the page shows of one image."""

    row: Row  # of the catalog
    thumbnail: str | None  # a data URL, as is the activation map
    activation: str | None
    tags: dict[str, list[Tag]]


def with_depth(table: pa.Table) -> pa.Table:
    """Catalog rows with a column `depth`: about how many bytes of its archive must be read to reach each file."""
    archives = pc.binary_join_element_wise(table["source"], table["archive"], "/").cast(pa.large_string())
    archive_numbers = archives.combine_chunks().dictionary_encode().indices.fill_null(LOOSE_FILE).to_numpy()
    sizes = np.where(archive_numbers == LOOSE_FILE, 0, table["size"].fill_null(0).to_numpy())
    order = np.argsort(archive_numbers, kind="stable")  # the catalog lists members in their archive's order
    archive_numbers = archive_numbers[order]
    sizes = sizes[order]
    bytes_before = sizes.cumsum() - sizes
    first_members = np.searchsorted(archive_numbers, archive_numbers)
    depth = np.empty_like(bytes_before)
    depth[order] = bytes_before - bytes_before[first_members]
    return table.append_column("depth", pa.array(depth))


def make_cards(
    store: FeatureStore, stored: pa.Table, hashes: list[str], tag_sets: Mapping[str, int], map_set: str | None
) -> dict[str, Card]:
    """`stored` holds the images' catalog rows with their `depth`. `tag_sets` says how many tags of each set to show."""
    stored = stored.sort_by("depth")
    copies = [stored.filter(pc.equal(stored["content_hash"], key))[:COPIES_TRIED].to_pylist() for key in hashes]
    with pillow.settings(), ThreadPoolExecutor(READERS) as pool:
        pictures = list(pool.map(_first_readable, copies))
    cards = {}
    for key, (row, picture) in zip(hashes, pictures, strict=True):
        activation = None
        if map_set and store.arrays(map_set).has([key])[0]:
            features = store.select(map_set, [key]).read()[0]
            activation = data_url(heat_map(features, picture))
        cards[key] = Card(row, data_url(picture) if picture else None, activation, _tags(store, key, tag_sets))
    return cards


def _tags(store: FeatureStore, key: str, tag_sets: Mapping[str, int]) -> dict[str, list[Tag]]:
    tags = {}
    for name, top in tag_sets.items():
        tag_set = store.feature_set(name)
        if isinstance(tag_set, TagSet) and tag_set.has([key])[0]:
            tags[name] = tag_set.tags([key])[0][:top]
    return tags


def _first_readable(rows: list[Row]) -> tuple[Row, Image.Image | None]:
    """The first of an image's files that can still be read, and its thumbnail."""
    for row in rows:
        with suppress(Refusal, Pool5Error):  # such as an s3:// crawl, seen from a machine without s3fs
            if data := originals([row]).get(row["content_hash"]):
                return row, thumbnail(data, SIDE)
    return rows[0], None


def heat_map(features: np.ndarray, picture: Image.Image | None) -> Image.Image:
    """The length of each region's vector in an (H, W, C) map, in colour, over the picture if there is one."""
    strength = np.linalg.norm(features.astype(np.float32), axis=-1)
    strength = (strength - strength.min()) / (np.ptp(strength) or 1)
    size = picture.size if picture else (SIDE, SIDE)
    smooth = np.asarray(Image.fromarray(strength).resize(size, Image.Resampling.BILINEAR))
    colours = np.dstack([np.interp(smooth, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T])
    heat = Image.fromarray(colours.astype(np.uint8))
    return Image.blend(ImageOps.grayscale(picture).convert("RGB"), heat, 0.65) if picture else heat

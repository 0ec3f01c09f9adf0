"""The images that a report shows, each with its thumbnail, tags and activation map."""

import base64
import io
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
from pipeline.decoding.screen import screen
from pipeline.inputs.read import originals
from pipeline.items import Refusal
from stores import FeatureStore, Pool5Error, Tag
from stores.sets import TagSet

SIDE = 280
COPIES_TRIED = 4  # some files of an image may have gone since
HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])  # from weak to strong
Row = dict[str, Any]


@dataclass(frozen=True)
class Card:
    row: Row  # of the catalog
    thumbnail: str | None  # a data URL, as is the activation map
    activation: str | None
    tags: dict[str, list[Tag]]


def with_depth(table: pa.Table) -> pa.Table:
    """The catalog with a column `depth`: about how many bytes of its archive must be read before a row's own."""
    archives = pc.binary_join_element_wise(table["source"], table["archive"], "/").cast(pa.large_string())
    codes = archives.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
    order = np.argsort(codes, kind="stable")  # members are listed in their archive's order
    sizes = np.where(codes < 0, 0, table["size"].fill_null(0).to_numpy())[order]
    before = sizes.cumsum() - sizes
    depth = np.empty_like(before)
    depth[order] = before - before[np.searchsorted(codes[order], codes[order])]
    return table.append_column("depth", pa.array(depth))


def make_cards(
    store: FeatureStore, stored: pa.Table, hashes: list[str], tag_sets: Mapping[str, int], map_set: str | None
) -> dict[str, Card]:
    """`stored` holds catalog rows with their `depth`, and `tag_sets` says how many tags of each set to show."""
    hashes = list(dict.fromkeys(hashes))
    stored = stored.filter(pc.is_in(stored["content_hash"], pa.array(hashes, pa.string()))).sort_by("depth")
    copies = [stored.filter(pc.equal(stored["content_hash"], key))[:COPIES_TRIED].to_pylist() for key in hashes]
    with pillow.settings(), ThreadPoolExecutor(4) as pool:
        pictures = list(pool.map(_first_readable, copies))
    cards = {}
    for key, (row, picture) in zip(hashes, pictures, strict=True):
        activation, tags = None, {}
        if map_set and store.arrays(map_set).has([key])[0]:
            activation = _data_url(heat_map(store.select(map_set, [key]).read()[0], picture))
        for name, top in tag_sets.items():
            if isinstance(tag_set := store.feature_set(name), TagSet) and tag_set.has([key])[0]:
                tags[name] = tag_set.tags([key])[0][:top]
        cards[key] = Card(row, _data_url(picture) if picture else None, activation, tags)
    return cards


def _first_readable(rows: list[Row]) -> tuple[Row, Image.Image | None]:
    for row in rows:
        with suppress(Refusal, Pool5Error):  # such as an s3:// crawl, seen from a machine without s3fs
            if data := originals([row]).get(row["content_hash"]):
                picture = pillow.picture(data, screen(data))
                picture.thumbnail((SIDE, SIDE))
                return row, picture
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


def _data_url(picture: Image.Image) -> str:
    # Bare pixels: Pillow would carry a JPEG's comment over into a page that gets passed around.
    Image.fromarray(np.asarray(picture)).save(buffer := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

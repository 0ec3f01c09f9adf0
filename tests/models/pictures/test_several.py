"""A row with several pictures reaches the models as one."""

import numpy as np
import pytest

from models.possession import reposts
from models.resources import Resources
from stores.tables import bind_images, read_table
from stores.upkeep.remove import remove
from tests.builders import build_store

NAMES = ["0.jpg", "1.jpg", "2.jpg"]


def table_of(store, *images):
    rows = [{"post_id": number, "text": f"text {number}", "image": image} for number, image in enumerate(images)]
    return bind_images(read_table("pairs", rows), store)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_their_features_are_averaged_and_a_removed_one_drops_out(tmp_path, dtype):
    maps = np.random.default_rng(0).random((3, 2, 2, 4))
    build_store(tmp_path, NAMES, {"vgg16": maps}, dtype=dtype)
    table, resources = table_of(tmp_path, NAMES[:2], None, NAMES[2]), Resources(tmp_path, "cpu")
    expected = np.stack([maps[:2].mean(0), np.zeros_like(maps[0]), maps[2]])
    bank = resources.pictures.bank("vgg16", table)
    np.testing.assert_allclose(bank.gather(bank.rows), expected, atol=0.005)
    np.testing.assert_allclose(resources.pictures.pooled("vgg16", table), expected.mean((1, 2)), atol=0.005)
    remove(NAMES[:1], tmp_path)
    np.testing.assert_allclose(resources.pictures.pooled("vgg16", table)[0], maps[1].mean((0, 1)), atol=0.005)


def test_posts_that_share_one_of_them_stay_in_the_same_split(tmp_path):
    build_store(tmp_path, NAMES)
    first, second, third, none = reposts.groups(table_of(tmp_path, NAMES[:2], NAMES[1], NAMES[2], None))
    assert first == second and len({first, third, none}) == 3


def test_their_best_tags_are_kept(tmp_path):
    build_store(tmp_path, NAMES[:2], tags=[["dog", "cat", "sky"], ["cat", "sofa", "lamp"]])
    both, none = Resources(tmp_path, "cpu").pictures.tags(table_of(tmp_path, NAMES[:2], None))
    assert [(tag.label, tag.score) for tag in both] == [("cat", 1), ("dog", 1), ("sofa", 0.5)] and none == []

import pytest

from tests.builders import build_store
from tests.stores.builders import EMBEDDINGS, MAPS, PATHS


@pytest.fixture
def store(tmp_path):
    """Twelve images with maps, embeddings and tags, in shards of four, and one file that was set aside."""
    tags = [[f"label {number}", "thing"] for number in range(12)]
    return build_store(
        tmp_path / "store", PATHS, {"vgg16": MAPS, "siglip": EMBEDDINGS}, tags, ["cut.jpg"], shard_rows=4
    )

import numpy as np
import pytest

from examples.demo_posts import construct
from models import train
from stores.tables import bind_images, read_table
from tests.builders import build_store
from tests.models.builders import tiny_encoder

SUBJECTS = ["boat", "cake", "dog"]
SMALL = {"dimension": 16, "hops": 2, "words": 8, "precision": "float32", "epochs": 2}


def bound(world, posts):
    return bind_images(read_table("posts", posts), world.store)


class World:
    """Posts whose picture alone tells whom to mention, and their store."""

    def __init__(self, folder):
        self.folder, self.store, self.count = folder, folder / "store", 0
        grouped = {subject: [f"{subject}/{i}.jpg" for i in range(60)] for subject in SUBJECTS}
        features = np.random.default_rng(0).random((180, 2, 2, 12))
        for number in range(3):
            features[60 * number : 60 * number + 60, number % 2, :, 4 * number : 4 * number + 4] += 3
        build_store(self.store, [path for paths in grouped.values() for path in paths], {"vgg16": features})
        self.posts, self.new_posts = construct(grouped)
        self.encoder = tiny_encoder(folder / "encoder")

    def train(self, variant="relevance", posts=None, preset=None, device="cpu", **settings):
        self.count += 1
        settings = SMALL | ({"encoder": self.encoder} if variant == "relevance" else {}) | settings
        options = {"variant": variant, "preset": preset, "settings": settings, "device": device, "progress": False}
        return train("camn", posts or self.posts, self.store, self.folder / f"run{self.count}", **options)


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("camn"))


@pytest.fixture(scope="package")
def run(world):
    return world.train(epochs=4)

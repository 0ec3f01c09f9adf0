"""Writes the calibration that lets a network run in 8 bits on a CPU, from a folder of varied photos.

With no folder it takes scikit-image's samples, which is how the files that ship were made. Generated hard pictures
are always added. Check the result with benchmarks.accuracy, on other photos.
"""

import re
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import skimage.data
import torch

from benchmarks import hard_pictures
from benchmarks.reference import picture
from pipeline.networks.backbone import Backbone
from pipeline.networks.int8 import calibration
from pipeline.networks.ops.plain import Ops
from pipeline.specs import SPECS

# The layers that stay in float. Early ones cost the most accuracy, above all on dark and smooth pictures.
IN_FLOAT = {
    "vgg16": r"features\.[02]$",
    "resnet50": r"layer1\.|layer2\..*(conv1|conv3|downsample)|layer3\..*conv1",
    "siglip": r"layers\.0\.mlp|head\.",
}
SEED = 1  # benchmarks.accuracy and the tests use others
SAMPLES = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "grass.png"),
    *("hubble_deep_field.jpg", "ihc.png", "logo.png", "motorcycle_left.png", "page.png", "rocket.jpg"),
)


class Recorder(Ops):
    """Plain float32 layers that record a few statistics of each input channel, for every picture."""

    def __init__(self, statistics, layer=None):
        super().__init__(torch.device("cpu"), torch.float32)
        self.statistics = statistics  # by layer, a list with an entry for each picture
        self.layer = layer

    def for_layer(self, name):
        return Recorder(self.statistics, name)

    def conv(self, *arguments):
        return self._recording(super().conv(*arguments))

    def conv_relu(self, *arguments):
        return self._recording(super().conv_relu(*arguments))

    def linear(self, *arguments):
        return self._recording(super().linear(*arguments))

    def _recording(self, layer):
        def recording(x, *shortcut):
            if x.dim() == 4:
                entry = {"mean": x.mean((0, 2, 3)), "peak": x.amax((0, 2, 3))}
            else:
                entry = {"mean": x.mean((0, 1)), "square": x.square().mean((0, 1))}
            self.statistics[self.layer].append(entry)
            return layer(x, *shortcut)

        return recording if self.layer else layer


def summary(entries):
    """One layer's statistics over all pictures."""
    columns = {key: torch.stack([entry[key] for entry in entries]) for key in entries[0]}
    mean = columns["mean"].mean(0)
    if "peak" in columns:
        return calibration.InputStatistics(mean, columns["peak"].square().mean(0).sqrt())
    variance = columns["square"].mean(0) - mean.square()
    return calibration.InputStatistics(mean, variance.clamp_min(0).sqrt())


def calibrate(name, pictures, weights=None, folder=calibration.FOLDER):
    """`pictures` are uint8 arrays at the network's size. Returns the file written."""
    statistics = defaultdict(list)
    backbone = Backbone(SPECS[name], Recorder(statistics), weights, 1)
    for pixels in pictures:
        backbone(torch.from_numpy(pixels)[None])
    in_8_bits = {
        layer: summary(entries) for layer, entries in statistics.items() if not re.search(IN_FLOAT[name], layer)
    }
    return calibration.save(in_8_bits, backbone.weights_hash, SPECS[name].repo, folder)


def views(path, random):
    """The photo whole, and two random parts of it."""
    side = hard_pictures.SIDE
    large = picture(path, 2 * side)
    parts = [large[top : top + side, left : left + side].copy() for top, left in random.integers(side, size=(2, 2))]
    return [picture(path, side), *parts]


@click.command(help=__doc__)
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@click.option("--network", "names", type=click.Choice(list(IN_FLOAT)), multiple=True, default=list(IN_FLOAT))
@click.option("--weights")
def main(photos, names, weights):
    paths = sorted(photos.rglob("*.*")) if photos else [Path(skimage.data.data_dir, name) for name in SAMPLES]
    if not paths:
        raise click.UsageError(f"{photos} holds no photos.")
    random = np.random.default_rng(SEED)
    pictures = [view for path in paths for view in views(path, random)]
    pictures += hard_pictures.generate(2, SEED).values()
    for name in names:
        print(f"{name}: {calibrate(name, pictures, weights)}", flush=True)


if __name__ == "__main__":
    main()

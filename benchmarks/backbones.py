"""Compares timm models in `extract` with timm itself: their cosine to float32, and their speed beside a plain loop.

The plain loop runs channels-last batches on every core, and keeps nothing. It is timed with Pillow decoding the files
in threads beside it, and with the pictures decoded beforehand. It uses the precision that pool5 chose, by autocast and
by converting the model, and the faster of those counts. pool5's rate is that of the whole extraction, less loading.
"""

import copy
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import pipeline
from benchmarks.reference import TimmReference, cosines, picture
from pipeline.networks.device import choose_device
from stores import FeatureStore, manifest

MODELS = ("vit_small_patch14_dinov2.lvd142m", "convnext_tiny.fb_in1k:map", "efficientnet_b0.ra_in1k")


def normalised(paths, spec):
    pixels = torch.from_numpy(np.stack([picture(path, spec.side) for path in paths]))
    return ((pixels / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)).permute(0, 3, 1, 2)


@torch.inference_mode()
def plain_rate(reference, paths, dtype, batch, autocast, decodes):
    device = choose_device(None)[0]
    weights_dtype = torch.float32 if autocast else dtype
    network = copy.deepcopy(reference).to(device, weights_dtype, memory_format=torch.channels_last)
    with torch.autocast(device.type, dtype, enabled=autocast):
        groups = [paths[start : start + batch] for start in range(0, len(paths), batch)]
        load = partial(normalised, spec=reference.spec)
        ready = [] if decodes else list(map(load, groups))
        network(load(groups[0]).to(device, weights_dtype)).cpu()
        started = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            batches = pool.map(load, groups) if decodes else ready
            for pictures in batches:
                network(pictures.to(device, weights_dtype)).cpu()
    return len(paths) / (time.perf_counter() - started)


def best_plain_rate(reference, paths, dtype, batch, decodes):
    autocasts = (False,) if dtype == torch.float32 else (False, True)
    return max(plain_rate(reference, paths, dtype, batch, autocast, decodes) for autocast in autocasts)


def extracted(paths, source, scratch):
    """The features, the images a second, and the precision."""
    listing = Path(scratch, "list.txt")
    root = Path(scratch, "store")
    listing.write_text("".join(f"{path}\n" for path in paths))
    pipeline.specs.choose(f"mine=timm/{source}", None, {})  # downloads and imports
    run = pipeline.extract(listing, root, f"mine=timm/{source}", quiet=True)
    precision = manifest.read(root)["feature_sets"]["mine"]["computed_with"][0]["precision"]
    return FeatureStore(root).features("mine", paths), run.computed / (run.seconds - run.load_seconds), precision


@click.command(help=__doc__)
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True))
@click.option("--model", "models", multiple=True, default=MODELS, help="Repeatable.")
@click.option("--count", default=240, show_default=True, help="Photos at 224 px. Larger models get fewer.")
@click.option("--batch", default=16, show_default=True, help="Of the plain loop.")
def main(photos, models, count, batch):
    torch.backends.cudnn.allow_tf32 = False
    for source in models:
        reference = TimmReference(source.removesuffix(":map"), source.endswith(":map"))
        paths = sorted(photos.iterdir())[: max(1, count * 224**2 // reference.spec.side**2)]
        with tempfile.TemporaryDirectory() as scratch:
            found, rate, precision = extracted(paths, source, scratch)
        dtype = getattr(torch, precision)
        plain = best_plain_rate(reference, paths, dtype, batch, decodes=True)
        alone = best_plain_rate(reference, paths, dtype, batch, decodes=False)
        match = cosines(found, reference.to(choose_device(None)[0]).of_files(paths))
        print(
            f"{source}, {len(paths)} photos, {precision}: cosine mean {match.mean():.5f}, least {match.min():.5f}; "
            f"{rate:.1f} images/s, the plain loop {plain:.1f}, {rate / plain:.2f}x; its network alone {alone:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

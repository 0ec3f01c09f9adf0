"""What people write in place of pool5. Neither peer hashes, screens, keeps a catalog or syncs to disk.

classic: Pillow in DataLoader workers, float32 networks, h5py.
dali:    DALI, autocast, channels-last, torch.compile, h5py.
"""

import json
import os
import time
from pathlib import Path

import click
import h5py
import numpy as np
import torch
from PIL import Image

from benchmarks.reference import Reference
from pipeline.specs import SPECS, array_names


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        except OSError:
            image = Image.new("RGB", (224, 224))
        return torch.from_numpy(np.array(image))


def classic_batches(paths, batch, device):
    gpu = device == "cuda"
    for pictures in torch.utils.data.DataLoader(Photos(paths), batch, num_workers=os.cpu_count(), pin_memory=gpu):
        yield pictures.to(device, non_blocking=True)


def dali_batches(paths, batch, device):
    from nvidia import dali
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    @dali.pipeline_def(batch_size=batch, num_threads=os.cpu_count(), device_id=0)
    def pipeline():
        jpegs, _ = dali.fn.readers.file(files=paths, name="files")
        return dali.fn.resize(dali.fn.decoders.image(jpegs, device="mixed"), size=[224, 224])

    for (out,) in DALIGenericIterator(pipeline(), ["x"], reader_name="files", last_batch_policy=LastBatchPolicy.FILL):
        yield out["x"]


class Normalised(torch.nn.Module):
    def __init__(self, network, layout):
        super().__init__()
        self.network, self.layout = network.to(memory_format=layout), layout
        self.register_buffer("mean", 255 * torch.tensor(network.spec.mean))
        self.register_buffer("std", 255 * torch.tensor(network.spec.std))

    def forward(self, pictures):
        x = ((pictures - self.mean) / self.std).permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        return self.network(x).half().contiguous()


@click.command(help=__doc__)
@click.argument("peer", type=click.Choice(["classic", "dali"]))
@click.argument("out")
@click.option("--job", "jobs", type=(str, str), multiple=True, help="A crawl and its feature sets. Repeatable.")
@click.option("--limit", type=int)
@click.option("--weights")
def main(peer, out, jobs, limit, weights):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, fast = 256 if device == "cuda" else 16, peer == "dali"
    torch.backends.cudnn.benchmark = True
    networks = {}
    for crawl, features in jobs:
        paths = sorted(str(path) for path in Path(crawl).rglob("*.*"))[:limit]
        names = array_names(features, {})
        with torch.inference_mode(), torch.autocast(device, enabled=fast):
            for name in [name for name in names if name not in networks]:
                layout = torch.channels_last if fast else torch.contiguous_format
                network = Normalised(Reference(name, weights), layout).to(device)
                networks[name] = torch.compile(network) if fast else network
                networks[name](torch.zeros(batch, 224, 224, 3, dtype=torch.uint8, device=device)).cpu()
            started, at = time.perf_counter(), 0
            with h5py.File(out, "w") as file:
                sets = {name: file.create_dataset(name, (len(paths), *SPECS[name].shape), "f2") for name in names}
                for pictures in (dali_batches if fast else classic_batches)(paths, batch, device):
                    count = min(batch, len(paths) - at)
                    for name, rows in [(name, networks[name](pictures)) for name in names]:
                        sets[name][at : at + count] = rows[:count].cpu().numpy()
                    at += count
        print(json.dumps({"images": len(paths), "seconds": time.perf_counter() - started}), flush=True)
        os.remove(out)


if __name__ == "__main__":
    main()

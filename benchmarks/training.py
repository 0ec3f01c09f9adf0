"""Training speed, on synthetic data with no network access.

    python -m benchmarks.training epoch    one epoch of the paper's CAMN at the paper's scale
    python -m benchmarks.training forms    shared memory keys against the literal pair-by-pair form
    python -m benchmarks.training loader   whole batches against a per-row h5py DataLoader
    python -m benchmarks.training growth   the default CAMN's time and memory at one and ten times a table

Name several to run them in turn. Each prints one line of JSON.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from models import train
from models.camn.history import History
from models.camn.model import Camn
from models.camn.paper.scorer import PaperScorer
from models.camn.paper.slots import plan
from models.devices import inference
from models.resources import Resources
from models.training.loader import in_order, prefetch, shuffled
from models.training.loop import Trainer
from models.training.train import configure
from stores import manifest
from stores.keys import content_hash
from stores.shards import write_shard
from stores.tables import Table
from tests.models.camn import literal

# The paper's Table 3 and section 4.2.
POSTS, QUERIES, AUTHORS, MENTIONED, CANDIDATES = 200_465, 122_770, 3_112, 12_427, 9.51
SHAPES = {"vgg16": (7, 7, 512), "resnet50": (7, 7, 2048)}
SHARD_ROWS = 1024


def synthetic_posts(scale):
    """Authors of uneven activity, each mentioning about 9.5 users, and a distinct picture for every post."""
    rng = np.random.default_rng(0)
    posts, queries, authors, mentioned = (round(n * scale) for n in (POSTS, QUERIES, AUTHORS, MENTIONED))
    activity = rng.lognormal(0, 0.7, authors)
    author = rng.choice(authors, queries, p=activity / activity.sum())
    circle = 10 + (np.arange(authors) % 10 < 2)  # not everyone in it gets mentioned
    user = authors + (4 * author + rng.integers(circle[author])) * 7919 % mentioned
    writers = np.concatenate([author, authors + np.arange(posts - queries) % mentioned])
    lexicon = np.array([f"w{i}" for i in range(50_000)], dtype=object)
    texts = lexicon[(len(lexicon) ** rng.random((posts, 31))).astype(int) - 1]  # Zipf's law
    columns = {
        "post_id": [str(i) for i in range(posts)],
        "author": [f"u{i}" for i in writers],
        "text": [" ".join(text[:length]) for text, length in zip(texts, rng.integers(8, 32, posts), strict=True)],
        "mentions": [[f"u{i}"] for i in user] + [[]] * (posts - queries),
        "image_hash": [content_hash(str(i).encode()) for i in range(posts)],
    }
    return Table("posts", pa.table(columns)).take(rng.permutation(posts))


def synthetic_store(root, name, hashes):
    block = np.random.default_rng(0).standard_normal((SHARD_ROWS, *SHAPES[name]), np.float32).clip(0).astype("f2")
    manifest.create(root)
    manifest.register(root, name, {"kind": "array", "shape": SHAPES[name], "dtype": "float16"})
    parts = [hashes[start : start + SHARD_ROWS] for start in range(0, len(hashes), SHARD_ROWS)]
    (root / name).mkdir()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda part: write_shard(root / name, part, block[: len(part)]), parts))


def timed(function, device):
    started = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def paper_scorer(folder, scale, device):
    table = synthetic_posts(scale)
    synthetic_store(folder, "vgg16", table.image_hashes)
    config = configure(Camn, {"preset": "paper", "epochs": 1})
    started = time.perf_counter()
    scorer = PaperScorer(config, Resources(folder, device), History.of(table))
    return scorer, scorer.prepare(table), time.perf_counter() - started


def fit(scorer, batches, loss, epochs=1):
    """Seconds of each epoch in the shared loop."""
    trainer = Trainer(scorer.config, scorer.resources.device)
    trainer.fit("timed", scorer.network, batches, loss, epochs=epochs)
    return [epoch["seconds"] for epoch in trainer.curves["timed"]]


def epoch(folder, options):
    scorer, arrays, preparing = paper_scorer(folder, options.scale or 1, options.device)
    device, size = scorer.resources.device, scorer.batch_size(len(arrays.authors))

    def batches(rng, limit=None):
        return scorer.batches(arrays, plan(arrays.authors, arrays.candidates, size, rng)[:limit], with_memories=True)

    first, second = fit(scorer, batches, scorer.loss, epochs=2)
    steps = len(plan(arrays.authors, arrays.candidates, size, np.random.default_rng(0)))
    result = {
        "posts": len(scorer.history),
        "queries": len(arrays.authors),
        "users": len(scorer.history.users),
        "pairs": len(arrays.truth),
        "steps": steps,
        "tokenising s": preparing,
        "first epoch, with loading the pictures, s": first,
        "second epoch s": second,
        "loader alone s": timed(lambda: sum(1 for _ in prefetch(batches(np.random.default_rng(0)), device)), device),
        "predicting all s": timed(lambda: scorer.logits(arrays, scorer.new_cache()), device),
    }
    if device.type == "cuda":
        result["peak GPU GB"] = torch.cuda.max_memory_allocated() / 1e9
        print(json.dumps(result), flush=True)  # the profiler is not available on every machine
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            fit(scorer, lambda rng: batches(rng, 10), scorer.loss)
        busy = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / 10
        result = {"GPU ms a step": 1e3 * busy, "share of an epoch that the GPU is busy": busy * steps / second}
    return result


def forms(folder, options):
    """Both forms go through the same loop, loader and precision. Each is warmed up first."""
    on_gpu = Resources(folder, options.device).device.type == "cuda"
    scorer, arrays, _ = paper_scorer(folder, options.scale or (0.1 if on_gpu else 0.002), options.device)
    device, network, count = scorer.resources.device, scorer.network, len(arrays.truth)
    size, literal_size = (512, 1024) if on_gpu else (32, 32)
    sample = in_order(min(count, 6 * literal_size), literal_size)

    def pair_batches(rng=None):
        return (literal.pair_batch(scorer, arrays, pairs) for pairs in sample)

    def shared_batches(rng):
        return scorer.batches(arrays, plan(arrays.authors, arrays.candidates, size, rng), with_memories=True)

    def predict_literally():
        with inference(scorer.resources.device, scorer.config.precision):
            for batch in prefetch(pair_batches(), device):
                literal.logits(network, batch)

    def warm(function):
        return [timed(function, device) for _ in range(2)][-1]

    pairs, cache = sum(map(len, sample)), scorer.new_cache()
    rates = {
        "training, shared": count / fit(scorer, shared_batches, scorer.loss, 2)[-1],
        "training, literal": pairs / fit(scorer, pair_batches, lambda batch: literal.loss(network, batch), 2)[-1],
        "prediction, cache empty": count / warm(lambda: scorer.logits(arrays, scorer.new_cache())),
        "prediction, cache filled": count / warm(lambda: scorer.logits(arrays, cache)),
        "prediction, literal": pairs / warm(predict_literally),
    }
    ratios = {name: rate / rates[f"{name.partition(',')[0]}, literal"] for name, rate in rates.items()}
    return {
        "pairs/s": rates,
        "times the literal form": {name: x for name, x in ratios.items() if "literal" not in name},
    }


class PerRow(Dataset):
    def __init__(self, folder):
        files = [h5py.File(path, "r")["features"] for path in sorted(folder.glob("*.h5"))]
        self.rows = [(features, row) for features in files for row in range(len(features))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        features, row = self.rows[index]
        return torch.from_numpy(features[row])


def loader(folder, options):
    """Random batches of 128 from files in the page cache to the device: the best of three passes."""
    result, hashes = {}, [content_hash(str(i).encode()) for i in range(round(4096 * (options.scale or 1)))]
    for name in SHAPES:
        synthetic_store(folder, name, hashes)
        resources = Resources(folder, options.device)
        device, bank, rng = resources.device, resources.pictures.bank(name, hashes), np.random.default_rng(0)
        peer = DataLoader(PerRow(folder / name), 128, shuffle=True, pin_memory=device.type == "cuda")

        def ours(bank=bank, rng=rng, device=device):
            return prefetch(({"x": bank.gather(rows)} for rows in shuffled(len(hashes), 128, rng)), device)

        def theirs(peer=peer, device=device):
            return (batch.to(device, non_blocking=True) for batch in peer)

        rates = [
            len(hashes) / min(timed(lambda f=f: sum(1 for _ in f()), device) for _ in range(3)) for f in (ours, theirs)
        ]
        result[name] = {"rows/s": rates[0], "per-row h5py rows/s": rates[1], "times": rates[0] / rates[1]}
    return result


def train_default(folder, scale, device):
    table = synthetic_posts(scale)
    table = Table("posts", table.arrow.drop_columns("image_hash"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    settings = {"encoder": None, "epochs": 2}
    train("camn", table, out=folder / f"run{scale}", settings=settings, refit=False, device=device, progress=False)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"posts": len(table), "s": time.perf_counter() - started, "peak memory added, MB": grown / 1024}


def growth(folder, options):
    """Two epochs, without the frozen encoder, whose cost is the same for every post. Each size has its own process."""
    results = []
    for scale in (options.scale or 0.05, 10 * (options.scale or 0.05)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results.append(pool.submit(train_default, folder, scale, options.device).result())
    return results


def main():
    jobs = {job.__name__: job for job in (epoch, forms, loader, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--scale", type=float, help="of the paper's data set; for loader, of 4,096 rows")
    parser.add_argument("--scratch", help="where to write the synthetic store (10 GB for epoch)")
    options = parser.parse_args()
    for name in options.jobs:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            print(json.dumps({name: jobs[name](Path(folder), options)}), flush=True)


if __name__ == "__main__":
    main()

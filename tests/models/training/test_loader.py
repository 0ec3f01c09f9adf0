import numpy as np
import pytest
import torch

from models.pictures.bank import ImageBank
from models.training import loader
from models.training.loader import prefetch, shuffled
from tests.builders import build_store

ON_GPU = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
@pytest.mark.parametrize(
    ("device", "share"), [("cpu", 0), pytest.param("cuda", 0, marks=ON_GPU), pytest.param("cuda", 0.4, marks=ON_GPU)]
)
def test_batches_hold_the_stored_features(tmp_path, monkeypatch, dtype, device, share):
    monkeypatch.setattr("models.pictures.bank.RESIDENT_SHARE", share)
    monkeypatch.setattr("models.pictures.bank.CHUNK_BYTES", 200)
    paths = [f"{i}.jpg" for i in range(20)]
    values = np.random.default_rng(0).random((20, 2, 2, 8))
    store = build_store(tmp_path, paths, {"vgg16": values}, shard_rows=6, dtype=dtype)
    hashes = [None, *store.hashes(paths[::-1]), *store.hashes(paths[:1])]
    expected = np.concatenate([np.zeros((1, 2, 2, 8)), values[::-1], values[:1]])
    bank = ImageBank(store, "vgg16", hashes, torch.device(device))
    order = shuffled(22, 3, np.random.default_rng(0))
    batches = list(prefetch(({"rows": rows, "x": bank.gather(bank.rows[rows])} for rows in order), bank.device))
    assert sorted(torch.cat([batch["rows"] for batch in batches]).tolist()) == list(range(22))
    assert min(map(len, order)) > 1
    for batch in batches:
        assert batch["x"].device.type == device
        np.testing.assert_allclose(batch["x"].cpu(), expected[batch["rows"].cpu().numpy()], atol=3e-3)
    np.testing.assert_allclose(bank.pooled(), expected.mean(axis=(1, 2)), atol=3e-3)
    assert (bank._resident is not None) == bool(share)


def test_memory_is_reused_only_when_nothing_holds_any_part_of_it(tmp_path):
    paths, chance = [f"{i}.jpg" for i in range(20)], np.random.default_rng(0)
    values = chance.random((20, 2, 2, 8)).astype(np.float16)
    store = build_store(tmp_path, paths, {"vgg16": values})
    bank, kept = ImageBank(store, "vgg16", store.hashes(paths), torch.device("cpu")), []
    places = {bank.gather(np.arange(count)).data_ptr() for count in (9, 5, 1)}
    assert len(places) == 1
    for number in range(200):
        rows = chance.integers(20, size=chance.integers(1, 9))
        batch = bank.gather(rows)
        if number % 3 == 0:
            kept.append((rows[-1], batch[-1].detach() if number % 2 else batch.numpy()[-1]))
    for row, features in kept:
        np.testing.assert_array_equal(features, values[row])


def test_the_loader_stays_a_few_batches_ahead_and_passes_errors_on():
    made = []

    def batches():
        for number in range(50):
            made.append(number)
            yield {"x": np.ones(1) * (1 // (number - 20))}

    stream = prefetch(batches(), torch.device("cpu"))
    next(stream)
    stream.close()
    assert len(made) <= loader.BATCHES_AHEAD + 1
    with pytest.raises(ZeroDivisionError):
        list(prefetch(batches(), torch.device("cpu")))

import mmap
import os
import resource

import h5py
import numpy as np
import pytest

from stores import (
    FeatureStore,
)
from stores.keys import content_hash
from stores.shards import NonFinite, write_shard
from tests.builders import build_store
from tests.stores.builders import MAPS, PATHS


@pytest.mark.parametrize("seed", range(12))
def test_h5py_and_the_memory_map_agree_for_any_shape(seed, tmp_path):
    chance = np.random.default_rng(seed)
    shape = [(7, 7, 512), (768,), (7, 7, 3), (2048,)][seed % 4]
    values = chance.random((chance.choice([1, 2, 129, 600]), *shape)).astype(np.float16)
    paths = [str(number) for number in range(len(values))]
    store = build_store(tmp_path, paths, {"x": values}, shard_rows=1000, dtype=["float16", "uint8"][seed // 8])
    with h5py.File(next(tmp_path.glob("x/*.h5"))) as file:
        plain = (
            file["features"][:] * file["scales"][:][:, None, None, None] if "scales" in file else file["features"][:]
        )
        assert file["keys"][:].astype(str).tolist() == store.hashes(paths)
    np.testing.assert_array_equal(store.features("x", paths), plain.astype(np.float16))
    np.testing.assert_allclose(plain, values, atol=0.0025 * (seed // 8))


def test_few_bytes_of_features_beside_many_keys(tmp_path):
    paths, values = [str(number) for number in range(130)], np.arange(130 * 8, dtype=np.float16).reshape(130, 8)
    np.testing.assert_array_equal(build_store(tmp_path, paths, {"x": values}).features("x", paths), values)


def test_page_aligned_rows_take_the_direct_path_and_read_back(tmp_path):
    values = np.frombuffer(mmap.mmap(-1, MAPS.nbytes), np.float16).reshape(MAPS.shape)
    values[:] = MAPS
    np.testing.assert_array_equal(build_store(tmp_path, PATHS, {"x": values}).features("x", PATHS), MAPS)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_non_finite_rows_are_refused(value, tmp_path):
    rows = np.array([[65504, -65504], [0, value]], np.float16)
    with pytest.raises(NonFinite) as error:
        write_shard(tmp_path, [content_hash(b"a"), content_hash(b"b")], rows)
    assert error.value.bad.tolist() == [False, True] and not list(tmp_path.iterdir())


def test_many_shards_need_few_descriptors(tmp_path):
    paths = [str(number) for number in range(300)]
    values = np.arange(300, dtype=np.float16)[:, None]
    build_store(tmp_path, paths, {"x": values}, shard_rows=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))
    try:
        np.testing.assert_array_equal(FeatureStore(tmp_path).features("x", paths), values)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

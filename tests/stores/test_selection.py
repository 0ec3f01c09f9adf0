import pickle

import numpy as np
import pytest

from stores import (
    Pool5Error,
)
from stores.upkeep import compact
from stores.upkeep.remove import remove
from tests.builders import build_store
from tests.stores.builders import MAPS, PATHS


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_pickled_selection_holds_no_features_and_outlives_upkeep(tmp_path, dtype):
    store = build_store(tmp_path, PATHS, {"vgg16": MAPS}, shard_rows=4, dtype=dtype)
    selection = store.select("vgg16", store.hashes(PATHS[::-1]))
    expected, pickled = selection.read(), pickle.dumps(selection)
    assert len(pickled) < 1000 + 32 * len(PATHS)
    compact.compact(tmp_path)
    np.testing.assert_array_equal(pickle.loads(pickled).read(), expected)
    remove(["3.jpg"], tmp_path)
    expected[8] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pickle.loads(pickled))).read(), expected)
    next(tmp_path.glob("vgg16/*.h5")).unlink()
    with pytest.raises(Pool5Error, match="verify"):  # only a removed picture is ever zeros
        pickle.loads(pickled)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_mask_chooses_the_same_rows_as_their_numbers(tmp_path, dtype):
    store = build_store(tmp_path, PATHS, {"vgg16": MAPS}, shard_rows=4, dtype=dtype)
    selection = store.select("vgg16", store.hashes(PATHS))
    mask = np.arange(len(PATHS)) % 5 == 3
    for read in selection.read, selection.gather:
        np.testing.assert_array_equal(read(mask), read([3, 8]))

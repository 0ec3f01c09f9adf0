import numpy as np
import pytest

from models.training.splits import time_folds
from stores.errors import InputError


@pytest.mark.parametrize("folds", [2, 5])
def test_folds_by_time_train_only_on_the_past(folds):
    times = np.random.default_rng(folds).permutation(60)
    splits = time_folds(times, folds, 0.1, seed=0)
    for split in splits:
        assert times[split.train].max() < times[split.validation].min()
        assert sorted(times[[*split.train, *split.validation]]) == list(range(times[split.test].min()))
    assert sorted(np.concatenate([times[split.test] for split in splits])) == list(range(60 // (folds + 1), 60))
    with pytest.raises(InputError, match="Lower --folds"):
        time_folds(times[:folds], folds, 0.1, seed=0)

import errno
import fcntl
import os

import pytest

from stores import (
    InputError,
    manifest,
)
from stores.upkeep import compact
from stores.upkeep.verify import verify


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named(store, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    for write, root in (manifest.create, tmp_path / "new"), (compact.compact, store.root):
        with pytest.raises(InputError, match=f"{root} has no locks.*Put --store on another disk"):
            write(root)
    assert verify(store.root).problems == []

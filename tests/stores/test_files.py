import errno
import fcntl
import os

import numpy as np
import pytest

from stores import InputError, manifest
from stores.upkeep import compact
from stores.upkeep.verify import verify
from tests.builders import build_store


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named(store, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    for write, root in (manifest.create, tmp_path / "new"), (compact.compact, store.root):
        with pytest.raises(InputError, match=f"{root} has no locks.*Put --store on another disk"):
            write(root)
    assert verify(store.root).problems == []


def test_a_writer_clears_a_killed_ones_temporary_files_from_every_folder(tmp_path):
    build_store(tmp_path, ["a.jpg"], {"vgg16": np.ones((1, 2, 2, 3))})
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    for folder in folders:
        (folder / ".killed.tmp").touch()
    with manifest.locked(tmp_path):
        assert len(folders) > 5 and not list(tmp_path.rglob("*.tmp"))

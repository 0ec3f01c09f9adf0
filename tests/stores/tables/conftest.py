import logging

import pytest

from stores.tables import read_table


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", kind="posts", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(kind, tmp_path / name, **options)

    return read


@pytest.fixture
def said(caplog, monkeypatch):
    """pool5's log, whatever handler an earlier test's command left on it."""
    monkeypatch.setattr(logging.getLogger("pool5"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("pool5"), "propagate", True)
    return caplog

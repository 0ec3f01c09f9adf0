import pytest

from tests.models.cqa.builders import forum


@pytest.fixture(scope="package")
def pictured(tmp_path_factory):
    """A store, training questions, and unseen ones."""
    store = tmp_path_factory.mktemp("forum") / "store"
    rows = forum(store)
    return store, rows[:200], rows[200:]

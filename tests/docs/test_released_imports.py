"""Every import that the docs of a release have shown still works. Add a release's imports when it ships."""

import pkgutil

import pytest

RELEASE_0_1_0 = [
    "stores:FeatureStore",
    "stores.tables:import_table",
    "stores.tables:read_table",
    "pipeline:extract",
    "pipeline:TooManySetAside",
    "pipeline.report:report",
    "pipeline.retag:retag",
    "pipeline.search:search",
    "models:load",
    "models:train",
    "models.compare:compare",
    "tests.models.cqa.japanese:japanese_questions",
]


@pytest.mark.parametrize("name", RELEASE_0_1_0)
def test_a_released_import_works(name):
    assert callable(pkgutil.resolve_name(name))  # and so not a submodule that hides the function of its name

"""Checking that a store's features were made in the same way as those that a run was trained on."""

from collections.abc import Mapping

from pipeline.networks.spec import map_and_mean, network_of
from stores import FeatureStore, manifest
from stores.errors import InputError
from stores.manifest import Recipe


def require_same_recipe(store: FeatureStore, name: str, expected: Mapping[str, Recipe]) -> None:
    """Compare the store's set `name` with the expected recipes of that network, whether map or mean."""
    store.feature_set(name)  # names the remedy if the store has no such set
    stored = store.recipes[name]
    for other in map_and_mean(name):
        if other not in expected:
            continue
        wanted = network_of(expected[other])
        found = network_of(stored)
        if other == name:
            wanted["dtype"] = expected[name].get("dtype")
            found["dtype"] = stored.get("dtype")
        fields = manifest.differences(wanted, found)
        if fields:
            field = fields[0]
            raise InputError(
                f"The run was trained on {other} features with {field} = {wanted.get(field)!r}, and "
                f"{store.root} has {found.get(field)!r}. Use a store made with the run's recipe, or train again."
            )

from stores.upkeep.status import describe, status


def test_status(store):
    state = status(store.root)
    assert [state[key] for key in ("seen", "stored", "set_aside", "ignored")] == [13, 12, 1, 0]
    assert {name: entry["images"] for name, entry in state["feature_sets"].items()} == dict.fromkeys(store.recipes, 12)
    assert "1  truncated" in describe(state)

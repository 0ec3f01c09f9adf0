import random

from stores.keys import KeyIndex, as_keys


def test_the_index_agrees_with_a_dict_even_when_keys_share_a_half():
    chance = random.Random(0)
    keys = list({f"{chance.randrange(20):016x}{chance.randrange(20):016x}" for _ in range(300)})
    places = {key: place for place, key in enumerate(keys[:150])}
    assert KeyIndex(as_keys(keys[:150])).find(keys).tolist() == [places.get(key, -1) for key in keys]
    assert KeyIndex(as_keys([])).find(keys[:1]).tolist() == [-1]

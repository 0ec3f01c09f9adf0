import random

import pyarrow as pa
import xxhash

from stores.catalog import entries


def plain_key(path):
    """The definition of a path's key. Saved indexes hold these, so it can never change."""
    parts = path.encode().rsplit(b"/", 5)[::-1]
    parts += [b""] * (6 - len(parts))
    return b"".join(xxhash.xxh32_digest(part)[:width] for part, width in zip(parts, (4, 3, 2, 2, 2, 3), strict=True))


def test_path_keys_follow_their_definition_at_any_depth():
    chance = random.Random(0)
    paths = ["/" + "/".join(chance.choices(["a", "é", "b c", ""], k=chance.randrange(1, 10))) for _ in range(300)]
    keys = entries.path_keys(pa.chunked_array([paths[:100], paths[100:]]))
    assert keys.tobytes() == b"".join(map(plain_key, paths))
    assert len(entries.path_keys(pa.array([], pa.string()))) == 0

import os
import random

from stores.names import escape, unescape


def test_any_name_survives_escaping():
    chance = random.Random(0)
    for _ in range(3000):
        name = os.fsdecode(b"".join(chance.choices([b"\\", b"x", b"5c", b"ff", b"\xff", b"\xc3", b"\xa9"], k=7)))
        assert unescape(escape(name).encode().decode()) == name

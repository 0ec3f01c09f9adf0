import numpy as np
import pytest

from models.text.cache import EmbeddingCache

KEYS = [bytes([number]) for number in range(60)]


def vectors(keys):
    return np.array([[key[0] + 0.5] * 64 for key in keys], np.float16)


def embedded():
    """The keys that a new process has to embed. What it gets must be right either way."""
    memo, asked = EmbeddingCache(), []
    assert (memo.get(KEYS, lambda keys: asked.extend(keys) or vectors(keys)) == vectors(KEYS)).all()
    return asked


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data.replace(vectors([KEYS[7]]).tobytes(), bytes(128)),
        lambda data: data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
    ],
)
def test_a_damaged_cache_is_filled_again(tmp_path, monkeypatch, harm):
    monkeypatch.setenv("POOL5_TEXT_CACHE", str(tmp_path))
    assert embedded() == KEYS
    path = tmp_path / "embeddings.sqlite"
    path.write_bytes(harm(path.read_bytes()))
    assert embedded()
    assert not embedded()


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POOL5_TEXT_CACHE", str(tmp_path / "file"))
    assert embedded() == KEYS


def test_a_call_survives_another_that_empties_the_full_cache_meanwhile(monkeypatch):
    monkeypatch.delenv("POOL5_TEXT_CACHE", raising=False)
    monkeypatch.setattr("models.text.cache.LIMIT", 10)
    cache = EmbeddingCache()
    cache.get(KEYS[:5], vectors)

    def embed_beside_other_calls(keys):
        cache.get(KEYS[20:40], vectors)
        cache.get(KEYS[40:], vectors)
        return vectors(keys)

    assert (cache.get(KEYS[:8], embed_beside_other_calls) == vectors(KEYS[:8])).all()

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.feature_extraction.text import TfidfVectorizer
from tokenizers import Tokenizer

from models.devices import has_bfloat16
from models.text.embedding import TOKENS_PER_BATCH, Embedder
from models.text.encoder import SentenceEncoder
from models.text.tfidf import Tfidf
from models.text.words import PAD, UNKNOWN, Vocabulary, words
from tests.models.builders import tiny_encoder

TEXTS = ["a cat", "", "the longer text of the three"]


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.delenv("POOL5_TEXT_CACHE", raising=False)
    tiny_encoder(tmp_path)
    return SentenceEncoder.open(tmp_path, torch.device("cpu"))


def test_words():
    assert words("It’s #Big &amp; https://t.co/x東京 हिन्दी 🎉") == ["it's", "big", "<url>", "東", "京", "हिन्दी", "🎉"]


def test_vocabulary():
    vocabulary = Vocabulary.build([["b", "a", "b"], ["a", "b", "c"]], min_count=2)
    assert vocabulary.encode([["a", "c"], ["b"] * 4], 3).tolist() == [[3, UNKNOWN, PAD], [2, 2, 2]]


def test_tfidf_is_scikit_learns():
    texts = [["a", "b", "a"], [], ["b", "c"]]
    ours = Tfidf.fit(texts)
    theirs = TfidfVectorizer(analyzer=list, sublinear_tf=True, vocabulary=ours.words).fit(texts)
    texts.append(["new", "c"])
    np.testing.assert_allclose(ours.transform(texts).toarray(), theirs.transform(texts).toarray(), atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
def test_the_encoder_is_transformers_bert(encoder, dtype, tolerance):
    from transformers import BertConfig, BertModel

    if dtype == torch.bfloat16 and not has_bfloat16(encoder.embedder.device):
        pytest.skip("this CPU has no bfloat16")
    model = BertModel(BertConfig(**encoder.embedder.config), add_pooling_layer=False).eval()
    model.load_state_dict(load_file(encoder.embedder.folder / "model.safetensors"))
    tokenizer = Tokenizer.from_file(str(encoder.embedder.folder / "tokenizer.json"))
    means = torch.cat([model(torch.tensor([tokenizer.encode(text).ids]))[0].mean(1) for text in TEXTS]).detach()
    encoder.embedder.dtype = dtype
    np.testing.assert_allclose(encoder.encode(TEXTS), torch.nn.functional.normalize(means), atol=tolerance)


@pytest.mark.gpu
def test_the_encoder_on_a_gpu(encoder):
    on_gpu = SentenceEncoder.open(encoder.embedder.folder, torch.device("cuda"))
    np.testing.assert_allclose(on_gpu.encode(TEXTS), encoder.encode(TEXTS), atol=0.02)


def test_a_span_beyond_the_token_limit_is_read(encoder):
    texts = ["a b " * 500 + word + " c d" * 500 for word in ("cat", "dog")]
    _, spans = encoder.encode_spans(texts, [(2000, 2003)] * 2, max_tokens=16, layers=1)
    np.testing.assert_allclose(np.linalg.norm(spans, axis=1), 1, atol=1e-2)
    assert spans[0] @ spans[1] < 0.9


def test_a_text_is_embedded_once(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("POOL5_TEXT_CACHE", str(tmp_path / "cache"))
    first = encoder.encode(TEXTS)
    monkeypatch.setattr(Embedder, "embed", None)
    assert (
        SentenceEncoder.open(encoder.embedder.folder, encoder.embedder.device).encode(TEXTS[::-1]) == first[::-1]
    ).all()
    monkeypatch.delenv("POOL5_TEXT_CACHE")
    assert (encoder.encode(TEXTS[:1]) == first[:1]).all()


def test_batches_embedded_side_by_side_keep_their_rows(encoder, monkeypatch):
    texts = [f"text {'a' * (number % 7)} {number}" for number in range(40)]
    together = encoder.encode(texts)
    monkeypatch.setitem(TOKENS_PER_BATCH, "cpu", 16)
    threads = torch.get_num_threads()
    np.testing.assert_allclose(
        SentenceEncoder.open(encoder.embedder.folder, encoder.embedder.device).encode(texts), together, atol=0.01
    )
    assert torch.get_num_threads() == threads

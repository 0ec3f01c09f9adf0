import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pipeline.networks.ops.choice import ops_for
from pipeline.networks.siglip_text import PLAIN, TextTower, text_network
from pipeline.networks.weights import Weights
from pipeline.tags.vocabulary import DEFAULT, Vocabulary, build
from stores import InputError


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_network_matches_transformers(tmp_path, device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    reference = transformers.SiglipTextModel(transformers.SiglipTextConfig(**sizes)).eval()
    tensors = {f"text_model.{name.removeprefix('text_model.')}": x for name, x in reference.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    tokens = torch.randint(0, 1000, (5, 64))
    with torch.no_grad():
        expected = reference(tokens).pooler_output
    for ops, least in ((PLAIN, 0.99999), (ops_for(torch.device(device)), 0.999)):
        found = text_network(Weights(tmp_path / "model.safetensors"), ops)(tokens).cpu()
        assert torch.cosine_similarity(found, expected).min() > least


def test_shipped_vocabulary_is_what_the_script_makes(monkeypatch):
    shipped, tower, rows = Vocabulary.load(DEFAULT), TextTower(), build.label_rows()
    some = [0, 1, 900, len(rows) - 1]
    fresh = build.embed_phrases(tower, [rows[row]["phrase"] or rows[row]["label"] for row in some])
    assert (fresh * shipped.embeddings[some]).sum(axis=1).min() > 0.999
    monkeypatch.setattr(build, "embed_phrases", lambda tower, phrases: shipped.embeddings)
    assert build.default_vocabulary(tower, shipped.centre).to_bytes() == DEFAULT.read_bytes()


def test_case_and_hyphens_do_not_matter():
    first, second, other = TextTower().embed(["Black-and-White dog!", "black and white dog", "red bicycle"])
    np.testing.assert_allclose(first, second, atol=1e-5)
    assert first @ other < 0.9


def test_a_long_text_is_refused_rather_than_cut():
    with pytest.raises(InputError, match="too long"):
        TextTower().embed(["a dog " * 40])

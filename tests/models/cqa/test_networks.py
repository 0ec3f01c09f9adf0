"""The paper's networks, against its equations."""

import pytest
import torch
import torch.nn.functional as F

from models.cqa.config import configure
from models.cqa.labels import CATEGORIES, Labels
from models.cqa.paper.fusion import FUSIONS, Encoded, Sizes
from models.cqa.paper.network import TaskNetwork, TextCnn

SIZES = Sizes(dimension=6, attention=4, embedding=3, phrase=5)


@pytest.fixture
def encoded():
    """Two questions, of which the second has no picture."""
    torch.manual_seed(0)
    has_picture = torch.tensor([True, False])
    regions = torch.randn(2, 49, 6) * has_picture[:, None, None]
    return Encoded(
        torch.randn(2, 6), regions, has_picture, torch.randn(2, 7, 3), torch.randn(2, 7, 5), torch.ones(2, 7) > 0
    )


def test_the_fall_back_is_region_fifty(encoded):
    fusion = FUSIONS["weighted-attention"](SIZES).eval()
    fused, attention, text = fusion(encoded), fusion.attention, encoded.text[0]
    fall_back = fusion.fall_back(encoded.text)
    items = [*encoded.regions[0], fall_back[0]]
    hidden = [torch.tanh(attention.norm((attention.items(v) + attention.query(text))[None])) for v in items]
    p = attention.score(torch.cat(hidden))[:, 0].softmax(0)
    mixed = sum(weight * v for weight, v in zip(p, items, strict=True))
    torch.testing.assert_close(fused.joint[0], torch.cat([text + mixed, text * mixed]))
    torch.testing.assert_close(fused.picture_weight[0], 1 - p[49])


@pytest.mark.parametrize("name", ["weighted-attention", "global-weight"])
def test_without_a_picture_only_the_fall_back_counts(encoded, name):
    fusion = FUSIONS[name](SIZES).eval()
    fused, text, fall_back = fusion(encoded), encoded.text[1], fusion.fall_back(encoded.text)[1]
    assert fused.picture_weight[1] == 0 < fused.picture_weight[0]
    torch.testing.assert_close(fused.joint[1], torch.cat([text + fall_back, text * fall_back]))


def test_a_second_attention_layer_asks_with_and_joins_the_accumulated_query(encoded):
    fusion = FUSIONS["san-2"](SIZES).eval()
    first, second = fusion.layers
    query = encoded.text + (first(encoded.regions, encoded.text)[..., None] * encoded.regions).sum(1)
    found = (second(encoded.regions, query)[..., None] * encoded.regions).sum(1)
    torch.testing.assert_close(fusion(encoded).joint, torch.cat([query + found, query * found], 1))


def test_mcb_is_a_sketch_of_the_outer_product(encoded):
    fusion = FUSIONS["mcb"](SIZES)
    outer = torch.outer(encoded.text[0] * fusion.signs[0], encoded.image[0] * fusion.signs[1])
    buckets = (fusion.buckets[0][:, None] + fusion.buckets[1]) % fusion.size
    sketch = torch.zeros(fusion.size).index_add(0, buckets.ravel(), outer.ravel())
    assert F.cosine_similarity(fusion(encoded).joint[0], sketch.sign() * sketch.abs().sqrt(), dim=0) > 0.999


def test_the_text_cnn_is_a_convolution_that_ignores_padding():
    torch.manual_seed(0)
    cnn, words = TextCnn(10, 4, (2, 3, 3)), torch.tensor([[2, 3, 4, 5, 6]])
    embedded = cnn.embedding(words).mT
    expected = [
        F.conv1d(F.pad(embedded, (0, width - 1)), f.weight.view(-1, width, 4).mT, f.bias).relu().amax(2)
        for width, f in enumerate(cnn.filters, 1)
    ]
    torch.testing.assert_close(cnn(F.pad(words, (0, 9)))[0], torch.cat(expected, 1))


def test_the_big_sans_have_about_as_many_weights_as_the_full_model():
    def weights(variant):
        config = configure("paper", variant)
        with torch.device("meta"):
            network = TaskNetwork(config, Labels(CATEGORIES, ["a"] * 38, [], []), 2, 2048)
            if variant == "full":
                network.add_matching_text(TextCnn(2, config.embedding, config.filters))
        return sum(parameter.numel() for parameter in network.parameters())

    assert weights("san-big-att") == pytest.approx(weights("full"), rel=0.05)
    assert weights("san-big-fc") == pytest.approx(weights("full"), rel=0.05)
    assert weights("san-1") < 0.7 * weights("full")

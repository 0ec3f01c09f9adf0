"""Folding a timm model's batch norms into its convolutions must not change what it computes."""

import pytest
import timm
import torch
from torch import nn

from pipeline.networks.ops.onednn import OneDnnOps
from pipeline.networks.timm_models.packed import pack_layers
from pipeline.networks.timm_models.tracing import norms_after_convs

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
SIDE = 32


class Wired(nn.Module):
    """One convolution and one norm, connected by `wiring`."""

    def __init__(self, wiring):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.norm = nn.BatchNorm2d(3)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(x, self.conv, self.norm)


def folded_norms(model):
    """How many norms are folded. The packed model must give what the plain one does."""
    torch.manual_seed(0)
    model.eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.uniform_(0.5, 1.5)
    x = torch.randn(1, 3, SIDE, SIDE)
    expected = model(x)
    count = len(norms_after_convs(model, SIDE))
    pack_layers(model, OneDnnOps(torch.device("cpu"), torch.float32), SIDE)
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-3)
    return count


@pytest.mark.parametrize(
    ("architecture", "activation"),
    [("test_resnet", "relu"), *(("test_efficientnet", name) for name in ("silu", "relu", "hard_swish", "gelu"))],
)
def test_every_norm_of_an_ordinary_model_is_folded(architecture, activation):
    model = timm.create_model(architecture, num_classes=0, act_layer=timm.layers.get_act_layer(activation))
    assert folded_norms(model) == sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize(
    "wiring",
    [
        lambda x, conv, norm: norm(y := conv(x)) + y,
        lambda x, conv, norm: torch.cat([y := conv(x), norm(y)]),
        lambda x, conv, norm: norm(conv(x).relu_()),
        lambda x, conv, norm: norm(conv(conv(x))),
        lambda x, conv, norm: norm(conv(x)) + norm(x),
        lambda x, conv, norm: conv(norm(x)),
    ],
    ids=["shortcut", "in a list", "changed in place", "conv runs twice", "norm runs twice", "norm first"],
)
def test_a_norm_is_kept_where_folding_would_be_wrong(wiring):
    assert folded_norms(Wired(wiring)) == 0

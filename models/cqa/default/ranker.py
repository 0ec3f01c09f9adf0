"""The default's network: it weighs the evidence for each label, and the picture against the text.

B: questions, L: labels, K: kinds of evidence.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.cqa.default.constants import Constants
from models.cqa.default.features import MIN_PICTURES
from models.training.loader import Batch

LEAST_RATE = 1e-3  # of a label, for its bias


class Side(nn.Module):
    """Logits from the text's evidence or the picture's. Labels share the weights, so rare ones gain from the rest."""

    mean: Tensor
    scale: Tensor

    def __init__(self, kinds: int, labels: int, constants: Constants) -> None:
        super().__init__()
        self.largest = constants.largest
        self.register_buffer("mean", torch.zeros(2 * kinds))
        self.register_buffer("scale", torch.zeros(2 * kinds))
        self.hidden = nn.Linear(2 * kinds, constants.hidden)
        self.label_hidden = nn.Parameter(torch.zeros(labels, constants.hidden))
        self.output = nn.Linear(constants.hidden + 2 * kinds, 1)
        self.label_bias = nn.Parameter(torch.zeros(labels))
        nn.init.zeros_(self.output.weight)

    @torch.no_grad()
    def initialise(self, evidence: Tensor, rates: Tensor) -> None:
        """Start from each label's rate, and standardise the evidence."""
        self.label_bias.copy_(rates.logit(LEAST_RATE))
        if len(evidence):
            inputs = self._inputs(evidence)
            self.mean.copy_(inputs.mean((0, 1)))
            # What never varied between training questions, such as history without authors, is ignored for good.
            varies = (evidence.amax(0) - evidence.amin(0)).amax(0).repeat(2) > 0
            self.scale.copy_(varies / (inputs.std((0, 1), correction=0) + 1e-4))

    @torch.no_grad()
    def follow(self, before: Tensor, after: Tensor) -> None:
        """Move each label's bias with its rate. Labels that `after` adds start as in training."""
        added = len(after) - len(before)
        learned = F.pad(self.label_bias - before.logit(LEAST_RATE), (0, added))
        self.label_bias = nn.Parameter(learned + after.logit(LEAST_RATE))
        self.label_hidden = nn.Parameter(F.pad(self.label_hidden, (0, 0, 0, added)))

    def forward(self, evidence: Tensor) -> Tensor:
        inputs = ((self._inputs(evidence) - self.mean) * self.scale).clamp(-self.largest, self.largest)
        hidden = torch.tanh(self.hidden(inputs) + self.label_hidden)
        return self.output(torch.cat([hidden, inputs], 2))[..., 0].float() + self.label_bias

    @staticmethod
    def _inputs(evidence: Tensor) -> Tensor:
        """Each value, and how far it lies behind that of the question's best label."""
        evidence = evidence.float()
        return torch.cat([evidence, evidence - evidence.amax(1, keepdim=True)], 2)


class Ranker(nn.Module):
    """A batch holds `evidence` (B, L, K), `pictured` (B,) and, in training, `truth` and `askers` (B, L)."""

    def __init__(self, labels: int, constants: Constants, can_leave: bool) -> None:
        super().__init__()
        self.text_kinds = constants.text_kinds
        self.fades = can_leave and bool(constants.fading)
        self.text = Side(constants.text_kinds, labels, constants)
        self.picture: Side | None = Side(constants.picture_kinds, labels, constants)
        self.gate = nn.Sequential(nn.Linear(4, constants.hidden), nn.Tanh(), nn.Linear(constants.hidden, 1))

    def initialise(self, evidence: np.ndarray, pictured: np.ndarray, truth: np.ndarray) -> None:
        rates, step = torch.from_numpy(truth).float().mean(0), 1 + len(evidence) // 4096
        self.text.initialise(torch.from_numpy(evidence[::step, :, : self.text_kinds]), rates)
        if pictured.sum() < MIN_PICTURES:  # of this task's questions; an untrained side must not get a say
            self.picture = None
        if self.picture is not None:
            rows = np.flatnonzero(pictured)[:4096]
            self.picture.initialise(torch.from_numpy(evidence[rows, :, self.text_kinds :]), rates)

    def follow(self, before: np.ndarray, after: np.ndarray) -> None:
        """Go from the labels of one (questions, L) truth to those of another, which may have more."""
        rates = [torch.from_numpy(truth.mean(0)).to(self.text.mean) for truth in (before, after)]
        for side in filter(None, (self.text, self.picture)):
            side.follow(*rates)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits (B, L) and the picture's weight (B,)."""
        return self._mix(*self._sides(batch), batch["pictured"])

    def loss(self, batch: Batch) -> Tensor:
        """Each side must also predict alone. That keeps both on one scale, so the weight means what it says."""
        text, picture = self._sides(batch)
        total = self.error(self._mix(text, picture, batch["pictured"])[0], batch)
        if picture is not None:
            total = total + batch["pictured"] * (self.error(text, batch) + self.error(picture, batch)) / 2
        return total.mean()

    @staticmethod
    def error(logits: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy (B,). Nobody is recommended for their own question, so that pair does not count."""
        errors = F.binary_cross_entropy_with_logits(logits, batch["truth"].float(), reduction="none")
        return (errors * ~batch["askers"]).sum(1)

    def _sides(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        text, picture = batch["evidence"].tensor_split([self.text_kinds], 2)
        absence = text[:, :, -1].float()
        said = self._faded(self.text(text), absence)
        return said, None if self.picture is None else self._faded(self.picture(picture), absence)

    def _faded(self, logits: Tensor, absence: Tensor) -> Tensor:
        """Each probability times exp(-absence). It is built in, as training may never have seen an expert leave."""
        return -torch.logaddexp(absence - logits, absence.expm1().log()) if self.fades else logits

    def _mix(self, text: Tensor, picture: Tensor | None, pictured: Tensor) -> tuple[Tensor, Tensor]:
        if picture is None:
            return text, text.new_zeros(len(text))
        # The gate sees how unsure each side is, and how far they agree.
        said, shown = text.detach().sigmoid(), picture.detach().sigmoid()
        cues = [said * (1 - said), shown * (1 - shown), (said - shown).abs(), said * shown]
        gate = self.gate((torch.stack(cues, 2).sum(1) + 0.1).log())  # eq. 1
        weight = gate.float().sigmoid() * pictured[:, None]  # eq. 2
        return weight * picture + (1 - weight) * text, weight[:, 0]  # eq. 4, with the text's logits as the fall-back

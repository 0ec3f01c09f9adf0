"""The default's network. It weighs the evidence for each label, and weighs the picture against the text.

Shapes: B questions, L labels, K kinds of evidence.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.cqa.default.constants import Constants
from models.pictures.choice import MIN_PICTURES
from models.training.loader import Batch

MIN_RATE = 1e-3  # a rarer label's bias starts as if it had this rate
SAMPLE_ROWS = 4096  # questions from which the evidence's mean and deviation are estimated
GATE_INPUTS = 4


class Branch(nn.Module):
    """Turns the text's evidence, or the picture's, into logits.

    All labels share the weights, so rare labels gain from what the common ones show.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, kinds: int, labels: int, constants: Constants) -> None:
        super().__init__()
        inputs = 2 * kinds  # see `_with_gaps`
        self.largest = constants.largest
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.zeros(inputs))
        self.hidden = nn.Linear(inputs, constants.hidden)
        self.label_hidden = nn.Parameter(torch.zeros(labels, constants.hidden))
        self.output = nn.Linear(constants.hidden + inputs, 1)
        self.label_bias = nn.Parameter(torch.zeros(labels))
        nn.init.zeros_(self.output.weight)

    @torch.no_grad()
    def initialise(self, evidence: Tensor, rates: Tensor) -> None:
        """Start each label's bias at its rate, and learn how to standardise the evidence."""
        self.label_bias.copy_(rates.logit(MIN_RATE))
        inputs = _with_gaps(evidence)
        self.mean.copy_(inputs.mean((0, 1)))
        # What never varied between training questions, such as history without authors, gets a scale of 0 for good.
        spread = evidence.amax(0) - evidence.amin(0)  # (L, K)
        varies = spread.amax(0).repeat(2) > 0
        self.scale.copy_(varies / (inputs.std((0, 1), correction=0) + 1e-4))

    @torch.no_grad()
    def shift_biases(self, old_rates: Tensor, new_rates: Tensor) -> None:
        """Move each label's bias as its rate has moved. Labels that `new_rates` adds start as they do in training."""
        added = len(new_rates) - len(old_rates)
        learned_offsets = F.pad(self.label_bias - old_rates.logit(MIN_RATE), (0, added))
        self.label_bias = nn.Parameter(learned_offsets + new_rates.logit(MIN_RATE))
        self.label_hidden = nn.Parameter(F.pad(self.label_hidden, (0, 0, 0, added)))

    def forward(self, evidence: Tensor) -> Tensor:
        """(B, L, K) -> (B, L)"""
        inputs = (_with_gaps(evidence) - self.mean) * self.scale
        inputs = inputs.clamp(-self.largest, self.largest)
        hidden = torch.tanh(self.hidden(inputs) + self.label_hidden)
        logits = self.output(torch.cat([hidden, inputs], 2)).squeeze(2)
        return logits.float() + self.label_bias


class EvidenceNetwork(nn.Module):
    """Scores one task's labels with a text branch and a picture branch, which a gate mixes.

    A batch holds `evidence` (B, L, K) and `has_picture` (B,). In training it also holds `truth` and `is_asker` (B, L).
    """

    def __init__(self, labels: int, constants: Constants, fades_absent_labels: bool) -> None:
        super().__init__()
        self.text_kinds = constants.text_kinds
        self.fades = fades_absent_labels and bool(constants.fading)
        self.text = Branch(constants.text_kinds, labels, constants)
        self.picture: Branch | None = Branch(constants.picture_kinds, labels, constants)
        self.gate = nn.Sequential(nn.Linear(GATE_INPUTS, constants.hidden), nn.Tanh(), nn.Linear(constants.hidden, 1))

    def initialise(self, training: Batch) -> None:
        """Set the biases and the standardisation from all the training questions, given as NumPy arrays."""
        evidence = torch.from_numpy(training["evidence"])
        text, picture = evidence.tensor_split([self.text_kinds], 2)
        rates = torch.from_numpy(training["truth"]).float().mean(0)
        stride = 1 + len(evidence) // SAMPLE_ROWS
        self.text.initialise(text[::stride], rates)

        picture_rows = np.flatnonzero(training["has_picture"])
        if len(picture_rows) < MIN_PICTURES:
            self.picture = None  # an untrained branch must not affect the scores
        if self.picture is not None:
            self.picture.initialise(picture[picture_rows[:SAMPLE_ROWS]], rates)

    def shift_biases(self, old_truth: np.ndarray, new_truth: np.ndarray) -> None:
        """Adapt to the label rates of new (questions, L) truth, which may have more labels than the old."""
        old_rates = torch.from_numpy(old_truth.mean(0)).to(self.text.mean)
        new_rates = torch.from_numpy(new_truth.mean(0)).to(self.text.mean)
        self.text.shift_biases(old_rates, new_rates)
        if self.picture is not None:
            self.picture.shift_biases(old_rates, new_rates)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits (B, L) and the picture's weight (B,)."""
        text, picture = self._branch_logits(batch)
        return self._mix(text, picture, batch["has_picture"])

    def loss(self, batch: Batch) -> Tensor:
        """Each branch must also predict alone. That keeps both on one scale, so the picture's weight is its share."""
        text, picture = self._branch_logits(batch)
        mixed, _ = self._mix(text, picture, batch["has_picture"])
        losses = cross_entropy(mixed, batch)
        if picture is not None:
            branch_losses = cross_entropy(text, batch) + cross_entropy(picture, batch)
            losses = losses + batch["has_picture"] * branch_losses / 2
        return losses.mean()

    def _branch_logits(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        text_evidence, picture_evidence = batch["evidence"].tensor_split([self.text_kinds], 2)
        absence = text_evidence[:, :, -1].float()
        text = self._faded(self.text(text_evidence), absence)
        if self.picture is None:
            return text, None
        return text, self._faded(self.picture(picture_evidence), absence)

    def _faded(self, logits: Tensor, absence: Tensor) -> Tensor:
        """Multiply each probability by exp(-absence). It is built in, as training may never see an expert leave."""
        if not self.fades:
            return logits
        return -torch.logaddexp(absence - logits, absence.expm1().log())

    def _mix(self, text: Tensor, picture: Tensor | None, has_picture: Tensor) -> tuple[Tensor, Tensor]:
        if picture is None:
            return text, text.new_zeros(len(text))
        gate = self.gate(_gate_inputs(text.detach().sigmoid(), picture.detach().sigmoid()))  # eq. 1
        weight = gate.float().sigmoid() * has_picture[:, None]  # eq. 2
        mixed = weight * picture + (1 - weight) * text  # eq. 4, with the text's logits as the fall-back
        return mixed, weight.squeeze(1)


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """Each question's loss (B,). Nobody is recommended for their own question, so that pair does not count."""
    losses = F.binary_cross_entropy_with_logits(logits, batch["truth"].float(), reduction="none")
    return (losses * ~batch["is_asker"]).sum(1)


def _with_gaps(evidence: Tensor) -> Tensor:
    """(B, L, 2K): each value, then how far it lies below the highest value among the question's labels."""
    evidence = evidence.float()
    return torch.cat([evidence, evidence - evidence.amax(1, keepdim=True)], 2)


def _gate_inputs(text: Tensor, picture: Tensor) -> Tensor:
    """(B, GATE_INPUTS) from the branches' probabilities: how unsure each is, and how far they agree."""
    text_doubt = text * (1 - text)
    picture_doubt = picture * (1 - picture)
    disagreement = (text - picture).abs()
    agreement = text * picture
    totals = torch.stack([text_doubt, picture_doubt, disagreement, agreement], 2).sum(1)
    return (totals + 0.1).log()

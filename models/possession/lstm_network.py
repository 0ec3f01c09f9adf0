"""The paper's network for one task (section 5.1, Figure 4).

Shapes: B pairs, T tokens, G the GloVe vectors side by side, H hidden units,
P pooled picture features and one-hot tags.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.text.words import PAD
from models.training.loader import Batch


class LstmNetwork(nn.Module):
    """Reads the post with one LSTM and the tags with another. Their last states and the picture feed a linear layer."""

    def __init__(
        self,
        *,
        glove_width: int,
        marker_width: int,
        hidden_width: int,
        picture_width: int,
        label_count: int,
        reads_text: bool,
        reads_tags: bool,
    ) -> None:
        super().__init__()
        self.marker = nn.Embedding(2, marker_width)  # says whether a word is part of the possessee
        self.text = _lstm(glove_width + marker_width, hidden_width) if reads_text else None
        self.tags = _lstm(glove_width, hidden_width) if reads_tags else None
        lstm_count = int(reads_text) + int(reads_tags)
        self.output = nn.Linear(lstm_count * hidden_width + picture_width, label_count)

    def forward(self, batch: Batch, glove: Tensor) -> Tensor:
        """`glove` is frozen and shared by the six networks, so it is no part of any."""
        parts = []
        if self.text:
            words = glove[batch["words"]].float()  # (B, T, G)
            marked_words = torch.cat([words, self.marker(batch["is_possessee"])], dim=2)
            parts.append(_last_state(self.text, marked_words, batch["words"]))  # (B, H)
        parts.append(batch["picture"])  # (B, P)
        if self.tags:
            parts.append(_last_state(self.tags, glove[batch["tags"]].float(), batch["tags"]))  # (B, H)
        return self.output(torch.cat(parts, dim=1))


def _lstm(input_width: int, hidden_width: int) -> nn.LSTM:
    """The forget gate starts open, as in Keras, which the paper used."""
    lstm = nn.LSTM(input_width, hidden_width, batch_first=True)
    forget_gate_bias = lstm.get_parameter("bias_ih_l0")[hidden_width : 2 * hidden_width]
    nn.init.ones_(forget_gate_bias)
    return lstm


def _last_state(lstm: nn.LSTM, inputs: Tensor, words: Tensor) -> Tensor:
    """The state after each row's last word, and zeros for a row with none. This is faster than packing."""
    states, _ = lstm(inputs)
    states = F.pad(states, (0, 0, 1, 0))  # (B, 1 + T, H), with zeros before the first word
    rows = torch.arange(len(words), device=words.device)
    lengths = (words != PAD).sum(dim=1)
    return states[rows, lengths]

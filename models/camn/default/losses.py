"""The loss of each variant that learns from evidence. All arguments are (queries, places in the longest list)."""

import torch.nn.functional as F
from torch import Tensor


def softmax_loss(logits: Tensor, truth: Tensor, is_listed: Tensor) -> Tensor:
    """Cross-entropy over each list. A post's mentioned users share its weight."""
    return F.cross_entropy(logits, truth / truth.sum(1, keepdim=True))


def logistic_loss(logits: Tensor, truth: Tensor, is_listed: Tensor) -> Tensor:
    """Logistic regression on each pair. A logit of 0 stands for about the odds of a random candidate."""
    log_odds = logits - is_listed.sum(1, keepdim=True).log()
    return F.binary_cross_entropy_with_logits(log_odds, truth, reduction="sum") / len(truth)


def margin_loss(logits: Tensor, truth: Tensor, is_listed: Tensor) -> Tensor:
    """A ranking SVM: every mentioned user should score at least 1 above every other candidate."""
    is_false = is_listed * (1 - truth)
    is_true_and_false = truth[:, :, None] * is_false[:, None, :]
    shortfalls = F.relu(1 - logits[:, :, None] + logits[:, None, :])
    return (shortfalls * is_true_and_false).sum() / is_true_and_false.sum().clamp_min(1)


LOSSES = {"relevance": softmax_loss, "pmpr": logistic_loss, "car": margin_loss}

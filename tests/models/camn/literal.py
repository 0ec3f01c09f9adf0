"""CAMN pair by pair, as the paper's equations are written, on the weights of a CamnNetwork.

Nothing is shared: every pair brings its own query and both users' whole histories.
"""

import torch
import torch.nn.functional as F

from models.text.words import PAD


def softmax(scores, allowed):
    return scores.masked_fill(~allowed, -1e4).softmax(-1) * allowed


def attend(attention, items, guide, allowed):
    """The sum of (..., n, d) items, weighted by softmax(w . (tanh(W item) * tanh(W' guide)))."""
    h = torch.tanh(attention.item(items)) * torch.tanh(attention.guide(guide))[..., None, :]
    return (softmax(h @ attention.weight, allowed)[..., None] * items).sum(-2)


def mean(items, allowed):
    return (items * allowed[..., None]).sum(-2) / allowed.sum(-1, keepdim=True).clamp_min(1)


def pair_batch(scorer, arrays, pairs):
    queries = arrays.candidates.queries[pairs]
    rows = arrays.pictures.rows[queries]
    batch = {
        "words": arrays.words[queries],
        "pictures": arrays.pictures.gather(rows),
        "has_picture": rows >= 0,
        "truth": arrays.truth[pairs].astype("float32"),
        "in_loss": arrays.in_loss[pairs],
    }
    for side, users in (("author", arrays.authors[queries]), ("candidate", arrays.candidates.users[pairs])):
        posts, rows = scorer.memory_posts[users], scorer.memory_picture_rows[users]
        batch[f"{side} words"] = scorer.memory_words[users]
        batch[f"{side} pictures"] = scorer.memory_pictures.gather(rows)
        batch[f"{side} readable"] = (posts >= 0) & (posts != arrays.posts[queries, None])
        batch[f"{side} has_picture"] = rows >= 0
    return batch


def logits(network, batch):
    encoder, is_word = network.encoder, batch["words"] != PAD
    words = encoder.text(batch["words"])  # eq. 1 to 3
    regions = torch.tanh(encoder.project(batch["pictures"].flatten(1, 2).float()))
    is_region = batch["has_picture"][:, None].expand(regions.shape[:2])
    u, v = mean(words, is_word), mean(regions, is_region)
    if network.variant != "ita":
        v = attend(network.text_guides_image, regions, u, is_region)  # eq. 4 to 6
    if network.variant != "tva":
        u = attend(network.image_guides_text, words, v, is_word)  # eq. 7 to 9
    q = u + v

    sides = []
    for side in ("author", "candidate"):
        history, readable = batch[f"{side} words"], batch[f"{side} readable"]
        memory = network.region_memory(batch[f"{side} pictures"].flatten(2, 3).float())
        inputs, outputs = network.input_memory(history), network.output_memory(history)
        sides.append((history != PAD, inputs, outputs, memory, readable, readable & batch[f"{side} has_picture"]))
    for hop in network.hops:
        next_u, next_v = u, v
        for density, text_gate, side in zip(network.density, network.text_gates, sides, strict=True):
            is_word, inputs, outputs, memory, readable, viewable = side
            everywhere = torch.ones_like(memory[..., 0], dtype=torch.bool)
            images = attend(hop.regions, memory, v[:, None], everywhere)  # eq. 10 to 12
            picture = attend(hop.images, images, v, viewable)  # eq. 13 to 15
            z = torch.einsum("pd,pntd->pnt", u, inputs)  # eq. 16
            posts = (softmax(z @ hop.word_mix.T, is_word)[..., None] * outputs).sum(-2)  # eq. 17 and 18
            text = attend(hop.tweets, posts, u, readable)  # eq. 19 to 21
            next_u, next_v = next_u + text, next_v + picture  # eq. 22 and 23
            gate = torch.where(viewable.any(1, keepdim=True), torch.tanh(picture @ density), text_gate)
            q = q + text * gate  # eq. 24 to 26
        u, v = next_u, next_v
    classes = network.classes(torch.relu(network.hidden(network.dropout(q)))).float()  # eq. 27
    return classes + F.pad(network.bias, (1, 0))


def loss(network, batch):
    losses = F.cross_entropy(logits(network, batch), batch["truth"].long(), reduction="none")  # eq. 28 and 29
    return (losses * batch["in_loss"]).sum() / batch["in_loss"].sum()

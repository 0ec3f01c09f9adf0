"""Queries' candidate lists with their evidence, and the batches that the network reads them in.

Shapes: B queries, L places in the longest list, R pairs, K memory slots.
"""

from dataclasses import dataclass

import numpy as np

from models.camn.arrays import NO_POST, starts_of
from models.camn.default.evidence import Evidence
from models.camn.default.vectors import DenseChannel
from models.training.loader import Batch


@dataclass
class CandidateLists:
    """Some queries, ready for the network. Query i has the pairs from starts[i] to starts[i + 1]."""

    query_vectors: dict[str, DenseChannel]
    starts: np.ndarray
    evidence: Evidence
    truth: np.ndarray  # whether each pair's user was mentioned
    is_sampled: np.ndarray  # whether each pair was drawn to stand for several false ones

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def join(cls, parts: list["CandidateLists"]) -> "CandidateLists":
        """The parts' queries must all be posts of the history, whose vectors they share."""
        query_vectors = {}
        for name, channel in parts[0].query_vectors.items():
            rows = np.concatenate([part.query_vectors[name].rows for part in parts])
            query_vectors[name] = DenseChannel(channel.values, rows)
        return cls(
            query_vectors,
            starts=starts_of(np.concatenate([np.diff(part.starts) for part in parts])),
            evidence=Evidence.join([part.evidence for part in parts]),
            truth=np.concatenate([part.truth for part in parts]),
            is_sampled=np.concatenate([part.is_sampled for part in parts]),
        )

    def batch(self, queries: np.ndarray, post_vectors: dict[str, DenseChannel] | None) -> Batch:
        """The lists of these queries. It has their memories too if it is given the history's `post_vectors`."""
        lengths = self.starts[queries + 1] - self.starts[queries]
        is_listed = np.arange(lengths.max()) < lengths[:, None]
        query_of_pair, place_of_pair = np.nonzero(is_listed)
        pairs = self.starts[queries][query_of_pair] + place_of_pair
        evidence = self.evidence[_padded(pairs)]
        truth = np.zeros(is_listed.shape, np.float32)
        truth[is_listed] = self.truth[pairs]
        batch = {
            "is_listed": is_listed,  # (B, L)
            "truth": truth,  # (B, L)
            "query": query_of_pair,  # (R,)
            "place": place_of_pair,  # (R,)
            "is_sampled": self.is_sampled[pairs],  # (R,)
            "padded_query": _padded(query_of_pair),  # this and all the evidence have some padding after the R pairs
            "features": evidence.features,
        }
        if post_vectors is None:
            return batch
        posts, memory_rows = np.unique(evidence.memory_posts.clip(0), return_inverse=True)
        batch["memory_rows"] = memory_rows.reshape(evidence.memory_posts.shape)  # (R, K), in `posts`
        batch["is_filled"] = evidence.memory_posts != NO_POST
        batch["memory_matches"] = evidence.memory_matches
        return batch | _vectors("queries", self.query_vectors, queries) | _vectors("posts", post_vectors, posts)


def _vectors(side: str, channels: dict[str, DenseChannel], posts: np.ndarray) -> Batch:
    """For each channel, a table of these posts' vectors and each post's row in it. Row 0 is zeros, for no vector."""
    batch: Batch = {f"{side} count": len(posts)}
    for name, channel in channels.items():
        present, values = channel[posts].present()
        rows = np.zeros(len(posts), np.int64)
        rows[present] = np.arange(1, len(present) + 1)
        batch[f"{side} {name}"] = np.pad(values, ((1, _padding(1 + len(values))), (0, 0)))
        batch[f"{side} {name} rows"] = rows
    return batch


def _padded(numbers: np.ndarray) -> np.ndarray:
    return np.pad(numbers, (0, _padding(len(numbers))), "edge")


def _padding(length: int) -> int:
    """At most an eighth more, to reach one of a few sizes: a CPU compiles and keeps bfloat16 kernels for each size."""
    step = 1 << max(0, length.bit_length() - 4)
    return -length % step

"""The input of the paper's networks: questions as word numbers and picture regions, in batches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from models.pictures.bank import ImageBank
from models.text.words import PAD, UNKNOWN
from models.training.loader import Batch, to_device


class Inputs:
    """Holds a table's word numbers and pictures, and serves any of its rows as batches.

    A batch holds `rows` (B,), `words` (B, T) and `has_picture` (B,). If any of its questions has a picture, it also
    holds `regions` (pictures, R, channels), and in `picture_rows` the place of each picture's question in the batch.
    """

    def __init__(self, words: np.ndarray, banks: Sequence[ImageBank]) -> None:
        self.words = words
        is_empty = words[:, 0] == PAD
        self.words[is_empty, 0] = UNKNOWN  # so that an empty text still has a word to attend to
        self.banks = banks  # none, the pictures, or the pictures and their mirror images
        self.has_picture = banks[0].rows >= 0 if banks else np.zeros(len(words), dtype=bool)

    def batches(self, parts: Iterable[np.ndarray], rng: np.random.Generator | None = None) -> Iterator[Batch]:
        """A batch for each array of rows. With `rng`, each picture is mirrored half of the time."""
        for rows in parts:
            words = self.words[rows]
            longest = (words != PAD).sum(1).max()
            batch: Batch = {"rows": rows, "words": words[:, :longest], "has_picture": self.has_picture[rows]}
            if batch["has_picture"].any():
                batch["regions"], batch["picture_rows"] = self._pictures(rows, rng)
            yield batch

    def _pictures(self, rows: np.ndarray, rng: np.random.Generator | None) -> tuple[Tensor, np.ndarray]:
        """The regions of these rows' pictures, grouped by bank, and the place of each picture among the rows."""
        places = np.flatnonzero(self.has_picture[rows])
        bank_numbers = rng.integers(len(self.banks), size=len(places)) if rng else np.zeros_like(places)
        maps = []
        places_by_bank = []
        for number, bank in enumerate(self.banks):
            bank_places = places[bank_numbers == number]
            if len(bank_places):
                maps.append(bank.gather(bank.rows[rows[bank_places]]))
                places_by_bank.append(bank_places)
        if len(maps) == 1:
            return maps[0].flatten(1, -2), places_by_bank[0]
        # One bank may be held on the GPU while the other is not.
        joined = torch.cat([to_device(bank_maps, self.banks[0].device) for bank_maps in maps])
        return joined.flatten(1, -2), np.concatenate(places_by_bank)

"""Which of the store's feature sets a default model trains on."""

import logging

from models.pictures.reader import PictureReader
from pipeline.networks.spec import by_preference, map_and_mean
from stores import manifest
from stores.errors import InputError
from stores.tables import Table

MIN_PICTURES = 10  # with fewer training pictures, an average over them says too much of each one

log = logging.getLogger("pool5")


def choose_sets(pictures: PictureReader, table: Table, favourite: str | None = None) -> list[str]:
    """The best backbone that the store has, then SigLIP's embedding. One of the two may be absent.

    A set that lacks some of the run's pictures is passed over. If every set lacks some, the best is given all
    the same, so that reading it raises an error that names the missing pictures.
    """
    backbones = by_preference(pictures.recipes)
    if favourite:
        backbones = [name for name in map_and_mean(favourite) if name in backbones] + backbones
    embeddings = [manifest.EMBEDDING] if manifest.EMBEDDING in pictures.recipes else []
    groups = [names for names in (backbones, embeddings) if names]
    if not groups:
        raise InputError(
            f"The store {pictures.store.path} has no features of these pictures. "
            "Add them with `extract --features resnet50,tags`, or train without the image column."
        )
    cells = pictures.training_cells or table.image_hashes
    chosen = []
    for names in groups:
        chosen += [name for name in names if pictures.is_complete(name, cells)][:1]
    if not chosen:
        return groups[0][:1]
    for best, *_ in groups:
        if set(chosen).isdisjoint(map_and_mean(best)):
            log.warning(f"{best} lacks some of the table's pictures, so it is not read. `pool5 extract` can add them.")
    return chosen

"""Which of the store's feature sets a default model trains on."""

from models.pictures.reader import PictureReader
from pipeline.networks.spec import by_preference, map_and_mean
from stores import manifest
from stores.errors import InputError
from stores.tables import Table


def choose_sets(pictures: PictureReader, table: Table, favourite: str | None = None) -> list[str]:
    """The best backbone that the store has, then SigLIP's embedding. One of the two may be absent.

    A set that lacks some of the table's pictures is passed over. If every set lacks some, the best is given all
    the same, so that reading it raises an error that names the missing pictures.
    """
    backbones = by_preference(pictures.recipes)
    if favourite:
        backbones = [name for name in map_and_mean(favourite) if name in backbones] + backbones
    embeddings = [manifest.EMBEDDING] if manifest.EMBEDDING in pictures.recipes else []
    if not backbones and not embeddings:
        raise InputError(
            f"The store {pictures.store.path} has no features of these pictures. "
            "Add them with `extract --features resnet50,tags`, or train without the image column."
        )
    chosen = []
    for names in (backbones, embeddings):
        complete = [name for name in names if pictures.is_complete(name, table.image_hashes)]
        chosen += (complete or names)[:1]
    return chosen

"""The models by name. A new model is one folder and one line here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from stores.errors import InputError

if TYPE_CHECKING:
    from models.base import Model

MODELS = {
    "camn": "models.camn.model:Camn",
    "cqa": "models.cqa.model:Cqa",
    "possession": "models.possession.model:Possession",
}


def model_class(name: str) -> "type[Model[Any]]":
    if name not in MODELS:
        raise InputError(f"There is no model named {name!r}. Choose from {', '.join(MODELS)}.")
    return resolve_name(MODELS[name])

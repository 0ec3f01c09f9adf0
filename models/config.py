"""The settings that every model has, and how users change them."""

import dataclasses
import difflib
import json
import math
import tomllib
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from stores.errors import InputError

PRESETS = ("default", "paper")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(kw_only=True)
class Config:
    """The settings that every model has. Each model adds its own in a subclass."""

    preset: str = "default"
    variant: str = ""
    seed: int = 0  # initial weights, batch order and dropout
    split: Literal["auto", "time", "random"] = "auto"  # auto: by time if there is one, but not under paper
    split_seed: int = 0  # which rows are held out, when they are drawn at random
    epochs: int = 30  # at most
    patience: int = 3  # epochs without a better validation score before stopping
    batch_size: int = 64
    learning_rate: float = 1e-3
    learning_rate_decay: float = 1.0  # factor after each epoch
    weight_decay: float = 0.0  # L2, added to the gradient
    clip: float = 5.0  # largest gradient norm; 0 for no clipping
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 where it is native
    refit: bool = True  # after measuring on held-out rows, train again on all rows
    validation_share: float = 0.1  # of all rows
    test_share: float = 0.1
    folds: int = 0  # k-fold cross-validation in place of one test part

    def __post_init__(self) -> None:
        self.require_at_least(1, "epochs", "patience", "batch_size")
        self.require_at_least(0, "seed", "split_seed", "weight_decay", "clip", "folds")
        self.require_at_least(0, "validation_share", "test_share")
        if self.learning_rate <= 0:
            raise InputError(f"learning_rate is {self.learning_rate}. Set it above 0.")
        if not 0 < self.learning_rate_decay <= 1:
            raise InputError(f"learning_rate_decay is {self.learning_rate_decay}. Set it above 0 and at most 1.")
        if self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share leave no rows to train on. Lower them.")
        if self.folds == 1:
            raise InputError("folds is 1. Set it to 2 or more, or to 0 for a single test part.")

    def splits_by_time(self, has_times: bool) -> bool:
        if self.split == "time" and not has_times:
            raise InputError("A split by time needs a created_at in most rows. Set split to random.")
        automatic = self.split == "auto" and has_times and self.preset != "paper"
        return self.split == "time" or automatic

    def input_files(self) -> list[Path]:
        """The files that these settings name, and that training reads."""
        return []

    def require_at_least(self, least: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value < least:
                raise InputError(f"{name} is {value}. Set it to {least} or more.")


C = TypeVar("C", bound=Config)


def with_settings(config: C, settings: Mapping[str, Any]) -> C:
    """A copy with these fields changed. Values may be typed, or text from a command line."""
    hints = get_type_hints(type(config))
    names = [field.name for field in dataclasses.fields(config)]
    changes = {}
    for key, value in settings.items():
        name = key.strip().replace("-", "_")
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(names)}."
            raise InputError(f"There is no setting named {key!r}. {hint}")
        try:
            changes[name] = _convert(value, hints[name])
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{name} cannot be {value!r}. Give {_describe(hints[name])}.") from None
    return dataclasses.replace(config, **changes)


def recorded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a run's config.json. Format 1 has an empty `vectors` even if the model has no such setting."""
    return {name: value for name, value in settings.items() if (name, value) != ("vectors", [])}


def read_settings(path: Path | str, configure: Callable[[str, str | None], Config]) -> dict[str, Any]:
    """Settings from a TOML or JSON file, such as another run's config.json."""
    path = Path(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        settings = dict(found.get("settings", found))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f"Cannot read settings from {path}: {error}. "
            "Give a TOML file of `key = value` lines, or a .json file with one object."
        ) from None
    is_from_a_run = settings.keys() >= {field.name for field in dataclasses.fields(Config)}
    return _chosen_by_user(recorded_settings(settings), configure) if is_from_a_run else settings


def _chosen_by_user(settings: dict[str, Any], configure: Callable[[str, str | None], Config]) -> dict[str, Any]:
    """A run records every setting. Those that came from its preset and variant would undo another --variant."""
    base = configure(settings["preset"], settings["variant"] or None)
    defaults = json.loads(json.dumps(dataclasses.asdict(base)))  # tuples become lists, as in config.json
    if base.preset == "paper":
        defaults["refit"] = False
    chosen = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    chosen["preset"] = base.preset
    if base.variant != configure(base.preset, None).variant:
        chosen["variant"] = base.variant
    return chosen


def _convert(value: Any, hint: Any) -> Any:
    """The value as the type that a field's annotation names."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        is_none = value is None or str(value).lower() in ("none", "null", "")
        return None if is_none else _convert(value, arguments[0])
    if origin is tuple:
        items = filter(None, value.split(",")) if isinstance(value, str) else value
        return tuple(_convert(item, arguments[0]) for item in items)
    if value is None or isinstance(value, list | dict):
        raise TypeError
    text = str(value).strip()
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[text.lower()]
    if hint is bool:
        return BOOLEANS[text.lower()]
    if hint is float and not math.isfinite(float(text)):
        raise ValueError
    return hint(text)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    if origin is not None:
        return f"{_describe(arguments[0])}, or none"
    return {bool: "true or false", int: "a whole number", float: "a number"}.get(hint, "text")

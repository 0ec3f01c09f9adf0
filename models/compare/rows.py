"""The rows of a comparison: which settings each one is trained with."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from models.base import Model
from models.config import Config
from models.training.train import configure
from stores.errors import InputError

DEFAULT = "default"  # as a variant, it means the default preset
MAX_RUNS = 10_000

Changes = dict[str, str]  # the settings that make one row differ from the others


class Choice(NamedTuple):
    """One variant, or one value of a swept setting."""

    label: str
    changes: Changes


def changes_by_row(variants: Sequence[str], sweeps: Sequence[str]) -> dict[str, Changes]:
    """Every variant with every combination of the sweeps, by the row's name."""
    axes = [axis for axis in (_variant_choices(variants), *_sweep_choices(sweeps)) if axis]
    rows = {}
    for choices in product(*axes):
        name = " ".join(choice.label for choice in choices) or "model"
        rows[name] = {key: value for choice in choices for key, value in choice.changes.items()}
        if len(rows) > MAX_RUNS:
            raise InputError(f"The sweeps make over {MAX_RUNS:,} combinations. Sweep fewer values at a time.")
    return rows


def settings_by_row(
    model_type: type[Model[Any]], shared: dict[str, Any], rows: dict[str, Changes]
) -> dict[str, dict[str, Any]]:
    """All the settings of each row. A shared one that only some variants take, such as word vectors, goes to those."""
    settings = {name: shared | changes for name, changes in rows.items()}
    for key, value in shared.items():
        if key in ("preset", "variant"):
            continue
        inheriting = [name for name, changes in rows.items() if key not in changes]
        refusing = [name for name in inheriting if _refuses(model_type, settings[name], key, value)]
        if refusing != inheriting:  # if all refuse it, it is a mistake, which `configure` will report
            for name in refusing:
                del settings[name][key]
    return settings


def common_split(configs: list[Config]) -> dict[str, Any]:
    """Presets hold out different rows. Where they are mixed, all take the paper's random split."""
    paper = [config for config in configs if config.preset == "paper"]
    if len(paper) in (0, len(configs)):
        return {}
    return {"split": "random", "validation_share": paper[0].validation_share, "test_share": paper[0].test_share}


def _variant_choices(variants: Sequence[str]) -> list[Choice]:
    choices = []
    for name in map(str.strip, ",".join(variants).split(",")):
        if name == DEFAULT:
            choices.append(Choice(name, {"preset": DEFAULT, "variant": ""}))
        elif name:
            choices.append(Choice(name, {"variant": name}))
    return choices


def _sweep_choices(sweeps: Sequence[str]) -> list[list[Choice]]:
    by_key: dict[str, list[Choice]] = {}
    for sweep in sweeps:
        key, _, listed = sweep.partition("=")
        key = key.strip()
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values):
            raise InputError(f"The sweep {sweep!r} is not a setting and its values. Write it like dropout=0,0.2,0.5.")
        if key == "seed" or key in by_key:
            raise InputError(
                f"{key} would vary twice. List all of a setting's values in one sweep; use --seeds for seeds."
            )
        by_key[key] = [Choice(f"{key}={value}", {key: value}) for value in values]
    return list(by_key.values())


def _refuses(model_type: type[Model[Any]], row: dict[str, Any], key: str, value: Any) -> bool:
    """Whether the row's preset and variant reject this one setting."""
    try:
        configure(model_type, {key: value, "preset": row.get("preset"), "variant": row.get("variant")})
    except InputError:
        return True
    return False

"""The run folder: claiming one to train in, and reading a finished one. Imports no torch."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from models.runs import checksums
from models.runs.results import Evaluation
from stores.errors import InputError
from stores.files import atomic_path, exclusive

CONFIG = "config.json"
VOCABULARY = "vocabulary.json"
WEIGHTS = "weights.safetensors"
METRICS = "metrics.json"
PREDICTIONS = "test_predictions.parquet"
ROWS = "rows.parquet"  # the training rows, kept if `update` will have to train the model again
TAG_VOCABULARY = "tags.safetensors"  # kept unless it ships with pool5
REPORT = "report.html"
CHECKPOINTS = "checkpoint"
LOCK = ".lock"
RUNS = Path("runs")
FORMAT = 2


@contextmanager
def claim(out: Path | str | None, description: dict[str, Any]) -> Iterator[Path]:
    """Lock the folder to train in: a new one, or an unfinished one with the same description.

    A failure removes a folder that pool5 made, unless it has a checkpoint to resume from.
    """
    folder = Path(out) if out else _default_folder(description)
    _check_free(folder, description)
    is_ours = not out or not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / LOCK, "--out"):
        _check_free(folder, description)  # another process may have finished meanwhile
        write_json(folder / CONFIG, description)
        for name in (ROWS, TAG_VOCABULARY):  # an unfinished run of other settings may have left them
            (folder / name).unlink(missing_ok=True)
        try:
            yield folder
        finally:
            if (folder / METRICS).exists():
                shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
                (folder / LOCK).unlink(missing_ok=True)
            elif is_ours and not _has_checkpoint(folder):
                shutil.rmtree(folder)


def finish(folder: Path, metrics: dict[str, Any]) -> None:
    """Write the checksums, and then metrics.json, which marks the run as finished."""
    optional = [name for name in (ROWS, TAG_VOCABULARY) if (folder / name).exists()]
    digests = {name: checksums.of_file(folder / name) for name in (CONFIG, VOCABULARY, WEIGHTS, *optional)}
    digests[METRICS] = checksums.of_bytes(_json_bytes(metrics))
    write_json(folder / checksums.CHECKSUMS, digests)
    write_json(folder / METRICS, metrics)


def checked_path(folder: Path, name: str) -> Path:
    """The path of one file of a finished run, after checking its checksum."""
    description = _description(folder)
    if description and description["pool5_run"] > FORMAT:
        raise InputError(f"The run {folder} was written by a later release, or its {CONFIG} is damaged. Upgrade pool5.")
    has_checksums = (folder / checksums.CHECKSUMS).exists()
    if not description and not has_checksums:
        raise InputError(f"{folder} is not a run folder. Name one that `train` wrote.")
    if not (folder / METRICS).exists():
        raise InputError(f"The run {folder} is unfinished. Repeat its `train` command to resume.")
    if has_checksums or (description and description["pool5_run"] > 1):
        checksums.verify(folder / name)
    return folder / name


def read_finished(folder: Path, name: str) -> dict[str, Any]:
    try:
        return json.loads(checked_path(folder, name).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {folder / name}: {error}. Restore it.") from None


def held_out(folder: Path | str) -> Evaluation:
    """The results that `train` measured on its test part."""
    return Evaluation.from_json(read_finished(Path(folder), METRICS)["test"])


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(_json_bytes(value, indent))


def _json_bytes(value: Any, indent: int | None = 2) -> bytes:
    return (json.dumps(value, indent=indent) + "\n").encode()


def _check_free(folder: Path, description: dict[str, Any]) -> None:
    """Refuse a folder in which training would overwrite something."""
    is_empty = folder.is_dir() and all(path.name == LOCK for path in folder.iterdir())
    if is_empty or not folder.exists():
        return
    found = _description(folder)
    if not found:
        raise InputError(f"{folder} exists and is not a run folder. Give another --out.")
    if (folder / METRICS).exists():
        raise InputError(f"{folder} holds a finished run. Give another --out, or delete it.")
    changed = differences(found, description) if _has_checkpoint(folder) else []
    if changed:
        raise InputError(
            f"{folder} holds an unfinished run that differs in {', '.join(changed)}, so it cannot "
            "be resumed. Repeat its own command, give another --out, or delete it."
        )


def differences(found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """The names of the things in which two runs' descriptions differ."""
    changed = [name for name in ("model", "data", "inputs") if found[name] != wanted[name]]
    if found["pool5_run"] != wanted["pool5_run"]:
        changed.append("format")
    wanted_settings = json.loads(json.dumps(wanted["settings"]))  # tuples become lists, as in config.json
    return changed + [name for name, value in wanted_settings.items() if found["settings"].get(name) != value]


def _description(folder: Path) -> dict[str, Any] | None:
    try:
        found = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) and isinstance(found.get("pool5_run"), int) else None


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("*.safetensors"))


def _default_folder(description: dict[str, Any]) -> Path:
    """The latest unfinished run under runs/ that has this description, or else a new dated folder."""
    for folder in sorted(RUNS.glob(f"{description['model']}-*"), reverse=True):
        if (folder / METRICS).exists() or not _has_checkpoint(folder):
            continue
        found = _description(folder)
        if found and not differences(found, description):
            return folder
    return _new_dated_folder(description["model"])


def _new_dated_folder(model: str) -> Path:
    name = f"{model}-{datetime.now():%Y-%m-%d-%H%M%S}"
    folder = RUNS / name
    for number in count(2):
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            folder = RUNS / f"{name}-{number}"
    return folder

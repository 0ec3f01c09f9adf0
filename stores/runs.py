"""runs.jsonl: a record of each `extract` and `merge`, oldest first."""

import json
import uuid
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from stores.errors import damaged
from stores.files import SPARES, atomic_path

FILE = "runs.jsonl"
UNFINISHED, FAILED, DONE = "unfinished", "failed", "done"


@dataclass(frozen=True)
class Run:
    """One run. A run that did not succeed is continued, under its id, by the next one with the same inputs."""

    id: str
    command: str
    started: str
    inputs: list[str]
    shard: str | None = None
    ended: str | None = None
    outcome: str = UNFINISHED
    counts: dict[str, int] = field(default_factory=dict)  # as the command last printed them
    merged: list[str] = field(default_factory=list)  # the runs whose rows a `merge` brought


def text_of(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def copies(root: Path) -> tuple[Path, Path]:
    return root / FILE, root / SPARES / FILE


def parse(path: Path) -> list[Run]:
    try:
        return [Run(**json.loads(line)) for line in path.read_bytes().splitlines()]
    except (ValueError, TypeError) as error:
        raise damaged(path, error) from None


def read(root: Path) -> list[Run]:
    for path in copies(root):
        if path.exists():
            return parse(path)
    return []


def write(root: Path, runs: list[Run]) -> None:
    text = "".join(json.dumps(vars(run)) + "\n" for run in runs)
    for path in copies(root):
        with atomic_path(path) as temporary:
            temporary.write_text(text)


def begin(root: Path, command: str, inputs: list[str], now: datetime, shard: str | None = None) -> Run:
    """Record the start of a run, or continue the last one like it. The caller holds the store's lock."""
    alike = [run for run in read(root) if (run.command, run.inputs, run.shard) == (command, inputs, shard)]
    if alike and alike[-1].outcome != DONE:
        run = replace(alike[-1], ended=None, outcome=UNFINISHED)
    else:
        run_id = f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"
        run = Run(run_id, command, text_of(now), inputs, shard)
    record(root, run)
    return run


def end(root: Path, run: Run, outcome: str, counts: dict[str, int]) -> None:
    record(root, replace(run, ended=text_of(datetime.now(UTC)), outcome=outcome, counts=counts))


def record(root: Path, *new: Run) -> None:
    """Make these the last runs, in place of any with the same ids."""
    ids = {run.id for run in new}
    others = [run for run in read(root) if run.id not in ids]
    write(root, [*others, *new])


def as_json(run: Run, stored_by_run: dict[str, int]) -> dict:
    """The run's record, with the number of stored files that still come from it."""
    stored = sum(stored_by_run.get(run_id, 0) for run_id in (run.id, *run.merged))
    return asdict(run) | {"stored": stored}

"""The `candidates` and `labels` commands: write a sheet of pairs to label, and join its labels to the posts."""

from collections.abc import Sequence
from pathlib import Path

from models.possession.finder import Finder, FinderConfig
from models.possession.labels import NOT_POSSESSED, ONLY_IF_POSSESSED, TASKS, PairLabels, checked_labels
from models.possession.pairs import find_pairs, labelled_pairs, labels_by_row
from models.possession.sheets import CANDIDATE_COLUMNS, DISPUTE_COLUMNS, SheetReader, pair_rows, write_sheet
from models.possession.summary import LabelSummary, agreements, distribution
from stores.errors import InputError
from stores.files import StrPath
from stores.tables import ColumnMapping, TableSource, read_table, write_rows


def write_candidates(
    data: TableSource,
    out: StrPath,
    roots: Sequence[str] = (),
    *,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> int:
    """Write the pairs found in the posts, with empty labels. Returns how many there are."""
    _refuse_to_replace(out)
    finder = Finder(FinderConfig(roots=tuple(roots)) if roots else None)
    posts = read_table("pairs", data, columns=columns, encoding=encoding)
    pairs = find_pairs(posts, finder)
    write_sheet(pair_rows(pairs), out, CANDIDATE_COLUMNS)
    return len(pairs)


def join_labels(
    sheets: Sequence[StrPath],
    data: TableSource,
    out: StrPath | None = None,
    *,
    disputes: StrPath | None = None,
    settled: StrPath | None = None,
    columns: ColumnMapping | None = None,
    encoding: str | None = None,
) -> LabelSummary:
    """Write a pairs table to `out`, with its labels from the sheets and all else from the posts.

    A label on which sheets disagree is left empty, and `disputes` is a sheet to write those pairs to.
    The labels in the sheet `settled` overrule the others, and do not count towards agreement.
    With no sheets, this only summarises the labels that `data` has.
    """
    _check_outputs(out, disputes)
    if not sheets and (out or disputes or settled):
        raise InputError("Name the sheets that hold the labels: `pool5 labels SHEET... --data POSTS`.")
    table = read_table("pairs", data, columns=columns, encoding=encoding)
    if not sheets:
        table_labels = labels_by_row(labelled_pairs(table).pairs.table)
        return LabelSummary(len(table_labels), distribution(table_labels))

    reader = SheetReader(table)
    labels_of_sheet = {str(sheet): reader.read(sheet) for sheet in sheets}
    settled_labels = reader.read(settled) if settled else {}
    if not reader.pairs:
        raise InputError(f"No row has a label yet. Fill in some of {', '.join(TASKS)}.")

    labelled = []
    disputed = []
    for pair_id, pair in reader.pairs.items():
        votes = {sheet: labels[pair_id] for sheet, labels in labels_of_sheet.items() if pair_id in labels}
        agreed, disputed_tasks = _combine(list(votes.values()), settled_labels.get(pair_id, {}))
        if any(agreed.values()):
            labelled.append(pair | checked_labels(agreed, reader.places[pair_id]))
        if disputed_tasks:
            disputed.append(pair | {"dispute": _describe_dispute(votes, disputed_tasks)})

    if disputes:
        write_sheet(disputed, disputes, DISPUTE_COLUMNS)
    if out:
        if not labelled:
            raise InputError("The sheets agree on no label. Write the pairs with --disputes in place of --out.")
        write_rows(labelled, Path(out))
    return LabelSummary(len(labelled), distribution(labelled), agreements(labels_of_sheet), len(disputed))


def _combine(votes: list[PairLabels], settled: PairLabels) -> tuple[PairLabels, list[str]]:
    """One pair's agreed labels, and the tasks that its sheets disagree on."""
    agreed: PairLabels = dict.fromkeys(TASKS)
    disputed_tasks = []
    for task in TASKS:
        if task in ONLY_IF_POSSESSED and settled.get("existence") in NOT_POSSESSED:
            continue
        choices = {settled[task]} if settled.get(task) else {labels[task] for labels in votes if labels[task]}
        if len(choices) > 1:
            disputed_tasks.append(task)
        elif choices:
            agreed[task] = choices.pop()
    if "existence" in disputed_tasks:
        agreed |= dict.fromkeys(ONLY_IF_POSSESSED)
    return agreed, disputed_tasks


def _describe_dispute(votes: dict[str, PairLabels], tasks: list[str]) -> str:
    """Such as "existence: yes (ann.csv), never (bob.csv)"."""
    parts = []
    for task in tasks:
        choices = [f"{labels[task]} ({sheet})" for sheet, labels in votes.items() if labels[task]]
        parts.append(f"{task}: {', '.join(choices)}")
    return "; ".join(parts)


def _check_outputs(out: StrPath | None, disputes: StrPath | None) -> None:
    for path in (out, disputes):
        if path:
            _refuse_to_replace(path)
    if out and Path(out).suffix.lower() not in (".parquet", ".jsonl"):
        raise InputError(f"Name a .parquet or .jsonl file, not {out}: a spreadsheet-safe CSV would alter the text.")
    if disputes and Path(disputes).suffix.lower() != ".csv":
        raise InputError(f"The disputes are a sheet to fill in. Name a .csv file, not {disputes}.")


def _refuse_to_replace(out: StrPath) -> None:
    if Path(out).exists():
        raise InputError(f"{out} exists and may hold labels. Delete it or name another file.")

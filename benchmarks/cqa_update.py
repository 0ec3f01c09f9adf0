"""Compare CQA's `update` with leaving a run as it is, and with training again.

The table's oldest questions are trained on, the next are added, and the newest are scored.

python -m benchmarks.cqa_update TABLE [--added 0.25] [--scored 0.15] [--store DIR]
"""

import argparse
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.cqa_accuracy import micro_f1, mrr
from models import load, train
from models.cqa.labels import CATEGORIES, EXPERTS, labels_of
from models.runs.run import Run
from models.training.train import load_table
from stores.tables import Table


def report(name: str, run: Run, table: Table, seconds: float) -> None:
    """All answerers count, so that runs with different pools are scored on the same questions."""
    rows, answerers = run.model.predict(table, top=1000), labels_of(EXPERTS, table)
    everyone = set(chain(*answerers, *(row[EXPERTS] for row in rows)))
    f1 = micro_f1([row[CATEGORIES] for row in rows], labels_of(CATEGORIES, table))
    rank = mrr([row[EXPERTS] for row in rows], answerers, everyone)
    said = np.mean([row["expert_scores"][0] for row in rows])
    right = np.mean([row[EXPERTS][0] in users for row, users in zip(rows, answerers, strict=True)])
    print(f"| {name} | {f1:.3f} | {rank:.3f} | {said:.3f} | {right:.3f} | {seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--added", type=float, default=0.25, help="share of the questions")
    parser.add_argument("--scored", type=float, default=0.15, help="share of the questions")
    parser.add_argument("--store", default="store")
    options = parser.parse_args()
    table = load_table("questions", options.table, options.store)
    order = np.arange(len(table)) if table.times is None else np.argsort(table.times, kind="stable")
    cuts = [round(len(table) * share) for share in (1 - options.added - options.scored, 1 - options.scored)]
    first, added, scored = map(table.take, np.split(order, cuts))
    print(f"{len(first):,} questions trained on, {len(added):,} added, {len(scored):,} scored")
    print("| run | micro-F1 | MRR | first expert's mean score | share that they answered | CPU seconds |")

    with tempfile.TemporaryDirectory() as folder:

        def trained(rows: Table, name: str) -> Run:
            return train("cqa", rows.arrow, options.store, Path(folder, name), progress=False)

        started = time.process_time()
        run = load(trained(first, "first").folder, options.store)
        report("as it was", run, scored, time.process_time() - started)

        started = time.process_time()
        due = run.model.update(added)
        report("updated", run, scored, time.process_time() - started)

        started = time.process_time()
        run = trained(table.take(order[: cuts[1]]), "again")
        report("trained again", run, scored, time.process_time() - started)
    print(*due, sep="\n")


if __name__ == "__main__":
    main()

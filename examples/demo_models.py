"""Train each of the three models on tables made up for the demo's photos, and predict for two new drafts.

    python examples/demo_models.py POOL5 PHOTOS OUT

POOL5 is the path of the program, and OUT/store must hold the features of PHOTOS. Each command is shown with a summary
of its result, and its full output goes to OUT/models/log.txt.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from demo_tables import write_tables


class Demo(NamedTuple):
    """One model, with the table and the options that it is trained with."""

    model: str
    purpose: str
    table: str
    options: tuple[str, ...] = ()


DEMOS = [
    Demo("camn", "whom to mention", "posts.csv"),
    Demo("cqa", "a question's categories and experts", "questions.csv"),
    Demo("possession", "what an author owns", "pairs.csv", ("--folds", "3")),  # one test part is too small to score
]


def run_command(program: str, arguments: list[str | Path], log: Path) -> None:
    """Show a pool5 command, run it and log its output. If it fails, show that output and exit."""
    words = [str(argument) for argument in arguments]
    command = f"pool5 {shlex.join(words)}"
    print(command, flush=True)
    process = subprocess.run([program, *words], capture_output=True, text=True)
    output = process.stderr + process.stdout
    with log.open("a", encoding="utf-8") as file:
        file.write(f"$ {command}\n{output}\n")
    if process.returncode:
        sys.exit(output)


def describe_results(run_folder: Path) -> str:
    """The run's headline metrics on its test part, each beside the best baseline's."""
    test = json.loads((run_folder / "metrics.json").read_text())["test"]
    parts = []
    for metric, difference in test["differences"].items():
        if metric in test["headlines"]:
            best_baseline = test["baselines"][difference["baseline"]]
            parts.append(f"{metric} {test['metrics'][metric]:.2f} (baseline {best_baseline[metric]:.2f})")
    return ", ".join(parts)


def describe_prediction(row: dict) -> str:
    if "users" in row:
        return f"{row['post_id']}: mention @{row['users'][0]} ({row['scores'][0]:.2f})"
    if "experts" in row:
        return f"{row['question_id']}: file under {', '.join(row['categories'])}, ask @{row['experts'][0]}"
    return f"{row['post_id']}: has the {row['possessee']}? {row['existence']} (yes: {row['prob_existence_yes']:.2f})"


def run_demos(program: str, photos: Path, out: Path) -> None:
    folder = out / "models"
    log = folder / "log.txt"
    shutil.rmtree(folder, ignore_errors=True)
    write_tables(photos, folder)
    print("\nThe tables are made up so that only the picture tells the answer. The drafts' photos are in no store.")
    for demo in DEMOS:
        print(f"\n# {demo.model}: {demo.purpose}")
        run_folder = folder / demo.model
        inputs = ["--data", folder / demo.table, "--store", out / "store", "--images-root", photos]
        run_command(program, ["train", demo.model, *inputs, *demo.options, "--out", run_folder], log)
        print(f"  held out: {describe_results(run_folder)}")

        predictions = folder / f"{demo.model}.jsonl"
        run_command(program, ["predict", run_folder, "--data", folder / "drafts.csv", "--out", predictions], log)
        for line in predictions.read_text(encoding="utf-8").splitlines():
            print(f"  {describe_prediction(json.loads(line))}")
    print(f"\nOpen {out / 'report.html'} and {folder}/*/report.html. The full output is in {log}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool5")
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    run_demos(arguments.pool5, arguments.photos, arguments.out)


if __name__ == "__main__":
    main()

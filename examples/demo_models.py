"""Train each of the three models on tables constructed for the demo's photos, and predict for two new drafts.

    python examples/demo_models.py POOL5 PHOTOS OUT

POOL5 is the program, and OUT/store holds PHOTOS. Each command is shown with the gist of its result, and all that it
printed goes to OUT/models/log.txt.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import demo_posts
import demo_tables

MODELS = {
    "camn": ("posts.csv", "whom to mention"),
    "cqa": ("questions.csv", "a question's categories and experts"),
    "possession": ("pairs.csv", "what an author owns"),
}
OPTIONS = {"possession": ["--folds", "3"]}  # one test part would be too small to score


def run(program: str, arguments: list, log: Path) -> str:
    """Gives the command's standard output. If it fails, all that it printed is shown."""
    words = list(map(str, arguments))
    print(f"pool5 {shlex.join(words)}", flush=True)
    done = subprocess.run([program, *words], capture_output=True, text=True)
    with log.open("a", encoding="utf-8") as file:
        file.write(f"$ pool5 {shlex.join(words)}\n{done.stderr}{done.stdout}\n")
    if done.returncode:
        sys.exit(done.stderr + done.stdout)
    return done.stdout


def headlines(run_folder: Path) -> str:
    test = json.loads((run_folder / "metrics.json").read_text())["test"]
    return ", ".join(
        f"{metric} {test['metrics'][metric]:.2f} (baseline {test['baselines'][found['baseline']][metric]:.2f})"
        for metric, found in test["differences"].items()
        if metric in test["headlines"]
    )


def answer(row: dict) -> str:
    if "users" in row:
        return f"{row['post_id']}: mention @{row['users'][0]} ({row['scores'][0]:.2f})"
    if "experts" in row:
        return f"{row['question_id']}: file under {', '.join(row['categories'])}, ask @{row['experts'][0]}"
    return f"{row['post_id']}: has the {row['possessee']}? {row['existence']} (yes: {row['prob_existence_yes']:.2f})"


def main(program: str, photos: Path, out: Path) -> None:
    folder = out / "models"
    shutil.rmtree(folder, ignore_errors=True)
    demo_posts.write(demo_posts.subjects(photos), folder)
    demo_tables.write(photos, folder)
    log, store = folder / "log.txt", ["--store", out / "store", "--images-root", photos]
    print("\nThe tables are constructed so that only the picture tells the answer. The drafts' photos are in no store.")
    for model, (table, purpose) in MODELS.items():
        print(f"\n# {model}: {purpose}")
        trained, predictions = folder / model, folder / f"{model}.jsonl"
        run(program, ["train", model, "--data", folder / table, *store, *OPTIONS.get(model, []), "--out", trained], log)
        print(f"  held out: {headlines(trained)}")
        run(program, ["predict", trained, "--data", folder / "drafts.csv", "--out", predictions], log)
        for line in predictions.read_text(encoding="utf-8").splitlines():
            print(f"  {answer(json.loads(line))}")
    print(f"\nOpen {out / 'report.html'} and {folder}/*/report.html. The full output is in {log}.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))

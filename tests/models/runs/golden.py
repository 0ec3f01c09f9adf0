"""Write tiny trained runs with their store and encoder as FOLDER/runs.zip, and their predictions as FOLDER/scores.json.

    PYTHONPATH=. python tests/models/runs/golden.py FOLDER [RUN ...]

The runs are in the format of this checkout. Those of a released format are never written again.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from models import load, train
from tests.builders import build_store
from tests.models.builders import tiny_encoder

TRAINED, NEW = 90, 4  # rows
TOPICS = {"bike": "ride wheels road", "guitar": "play strings band", "jacket": "wear winter wool"}
USERS = ["ann", "bob", "bikeshop", "dee"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

CAMN = {"dimension": 4, "hops": 2, "memories": 2, "words": 8, "epochs": 4}
CAMN_NETWORKS = ("coa", "tva", "ita", "au-hmnn", "lstm-cnn", "dan", "mlan")
CQA = {"length": 8, "embedding": 4, "filters": [3, 3, 3], "dimension": 4, "attention_dimension": 4, "dropout": 0.0}
CQA |= {"expert_dimension": 4, "matching_dimension": 4, "batch_size": 16, "learning_rate": 0.02, "epochs": 6}
CQA_NETWORKS = ("image-only", "text-only", "dual-net", "concat", "san-1", "san-2", "hie-co-att", "mcb", "san-big-fc")
CQA_NETWORKS += ("no-attention", "full")
LSTM = {"preset": "paper", "vectors": ["vectors.txt"], "hidden": 3, "marker": 2, "learning_rate": 0.03, "epochs": 4}
RUNS = {
    "camn.default": CAMN | {"encoder": "english"},
    **{f"camn.{name}": CAMN | {"variant": name, "learning_rate": 0.1} for name in CAMN_NETWORKS},
    **{f"camn.{name}": CAMN | {"variant": name} for name in ("pmpr", "car", "nb")},
    "cqa.default": {"encoder": "english", "epochs": 1},
    **{f"cqa.{name}": CQA | {"variant": name} for name in CQA_NETWORKS},
    "possession.default": {"epochs": 1},
    "possession.logistic": {"variant": "logistic"},
    "possession.paper": LSTM,
}


def constructed():
    """Rows that serve as posts, questions and pairs, and their pictures. Noisy labels keep scores off 0 and 1."""
    rng = np.random.default_rng(0)
    rows, maps = [], rng.random((TRAINED + NEW, 2, 2, 4))
    for number in range(TRAINED + NEW):
        topic = rng.integers(len(TOPICS))
        thing, words = list(TOPICS.items())[topic]
        maps[number, number % 2, :, topic] += 2
        label = topic if rng.random() < 0.7 else rng.integers(len(TOPICS))
        owned = label == 0
        rows.append(
            {
                "post_id": f"p{number}",
                "question_id": f"q{number}",
                "author": USERS[rng.integers(len(USERS))],
                "created_at": f"{1930 + number}-01-01",
                "title": f"the {thing}",
                "text": f"I {' '.join(rng.choice(words.split(), 2))} {'my' if owned else 'a'} {thing} n{number}",
                "image": f"{number}.jpg" if number % 4 else None,
                "mentions": [USERS[label]],
                "categories": [["Things > Bikes", "Things > Guitars", "Clothes"][label]],
                "answerers": [USERS[label]],
                "possessee": thing,
                "existence": "yes" if owned else "never",
                "type": ["alienable", "control"][number % 2] if owned else None,
                "interest": "yes" if label == 1 else "no",
            }
        )
    return rows, maps


def rows_for(model, rows):
    columns = {
        "camn": ("post_id", "author", "created_at", "mentions"),
        "cqa": ("question_id", "author", "created_at", "title", "categories", "answerers"),
        "possession": ("post_id", "possessee", "existence", "type", "interest"),
    }
    return [{name: row[name] for name in (*columns[model], "text", "image")} for row in rows]


def in_float32():
    """The text encoder would otherwise use bfloat16 on the CPUs that have it."""
    return patch("models.text.embedding.has_bfloat16", return_value=False)


def write_inputs(rows, maps):
    pooled = maps.mean((1, 2))
    arrays = {"vgg16": maps, "resnet50": maps, "inception": pooled, "siglip": pooled}
    build_store("store", [f"{n}.jpg" for n in range(len(rows))], arrays, [[row["possessee"], "road"] for row in rows])

    # Each of the encoder's norms gets its own weights, so that mixing them up shows.
    weights = Path(tiny_encoder(Path("weights", ENCODER), width=8), "model.safetensors")
    tensors = load_file(weights)
    torch.manual_seed(0)
    save_file({name: x + 0.5 * torch.randn_like(x) * ("LayerNorm" in name) for name, x in tensors.items()}, weights)

    rng = np.random.default_rng(0)
    words = " ".join(["my", "a", *TOPICS, *TOPICS.values()]).split()
    Path("vectors.txt").write_text("".join(f"{word} {' '.join(map(str, rng.normal(size=3)))}\n" for word in words))


def main(out, names):
    rows, maps = constructed()
    options = {"store": "store", "device": "cpu", "weights": "weights"}
    expected = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(rows, maps)
        for name in names:
            model = name.partition(".")[0]
            settings = RUNS[name] | {"precision": "float32"}
            train(model, rows_for(model, rows[:TRAINED]), out=name, settings=settings, progress=False, **options)
            Path(name, "report.html").unlink()
            new = rows_for(model, rows[TRAINED:])
            expected[name] = {"rows": new, "predictions": load(name, **options).predict(new)}
        out.mkdir(exist_ok=True)
        shutil.make_archive(str(out / "runs"), "zip")
    lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in expected.items())
    (out / "scores.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with in_float32():
        main(Path(sys.argv[1]).absolute(), sys.argv[2:] or RUNS)

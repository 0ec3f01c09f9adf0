"""Score a CQA run beside logistic regression on TF-IDF, alone and with MiniLM, from what `predict` writes.

python -m benchmarks.cqa_accuracy RUN TRAIN TEST [--pool-over 50] [--store DIR]
"""

import argparse
from collections import Counter
from itertools import chain

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

from models import load
from models.cqa.labels import CATEGORIES, EXPERTS, labels_of
from models.cqa.text import question_texts
from models.resources import Resources
from stores.tables import Table, read_table

STRENGTHS = (1, 3, 10, 30)
THRESHOLDS = (0.15, 0.2, 0.25, 0.3, 0.4, 0.5)


def micro_f1(assigned: list[list[str]], truths: list[list[str]]) -> float:
    """Over the questions that have a category. One that the model does not know counts as a miss."""
    pairs = [(set(said), set(true)) for said, true in zip(assigned, truths, strict=True) if true]
    return 2 * sum(len(said & true) for said, true in pairs) / sum(len(said) + len(true) for said, true in pairs)


def mrr(rankings: list[list[str]], truths: list[list[str]], pool: set[str]) -> float:
    """Within the pool, over the questions that have an answerer in it."""
    pairs = [(ranking, true) for ranking, true in zip(rankings, truths, strict=True) if pool.intersection(true)]
    hits = ([user in true for user in ranking if user in pool] for ranking, true in pairs)
    return float(np.mean([1 / (1 + found.index(True)) if any(found) else 0 for found in hits]))


def baseline(train: Table, test: Table, task: str, pool: set[str], embedded: bool) -> float:
    """The best of a few settings on the test part itself, which flatters it."""
    vectorizer = TfidfVectorizer(min_df=2, sublinear_tf=True)
    known, new = (
        vectorizer.fit_transform(question_texts(train).wholes),
        vectorizer.transform(question_texts(test).wholes),
    )
    if embedded:
        encode = Resources().encoders.open("english").encode
        known = sparse.hstack([known, encode(question_texts(train).wholes)], format="csr")
        new = sparse.hstack([new, encode(question_texts(test).wholes)], format="csr")
    binarizer = MultiLabelBinarizer()
    marks = binarizer.fit_transform(
        [x for x in row if task == CATEGORIES or x in pool] for row in labels_of(task, train)
    )
    names, truths, labelled, figures = binarizer.classes_, labels_of(task, test), marks.any(1), []
    for strength in STRENGTHS:
        model = OneVsRestClassifier(LogisticRegression(C=strength, solver="liblinear"))
        scores = model.fit(known[labelled], marks[labelled]).predict_proba(new)
        if task == EXPERTS:
            figures.append(mrr(names[np.argsort(-scores)].tolist(), truths, pool))
        else:
            figures += [micro_f1([names[row >= min(t, row.max())] for row in scores], truths) for t in THRESHOLDS]
    return max(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--pool-over", type=int, default=50, help="an expert has more training answers than this")
    parser.add_argument("--store", default="store")
    options = parser.parse_args()
    train, test = read_table("questions", options.train), read_table("questions", options.test)
    answers = Counter(chain.from_iterable(labels_of(EXPERTS, train)))
    pool = {user for user, count in answers.items() if count > options.pool_over}
    rows = load(options.run, options.store).predict(test, top=len(answers))
    f1 = micro_f1([row[CATEGORIES] for row in rows], labels_of(CATEGORIES, test))
    rank = mrr([row[EXPERTS] for row in rows], labels_of(EXPERTS, test), pool)
    print(f"run     micro-F1 {f1:.3f}  MRR {rank:.3f}  ({len(pool)} experts)")
    for name, embedded in (("TF-IDF", False), ("+MiniLM", True)):
        f1, rank = (baseline(train, test, task, pool, embedded) for task in (CATEGORIES, EXPERTS))
        print(f"{name:7} micro-F1 {f1:.3f}  MRR {rank:.3f}")


if __name__ == "__main__":
    main()

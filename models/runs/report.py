"""report.html: one self-contained page of results, curves and example predictions."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from models.pictures.store import OptionalStore
from models.runs.plots import curve_charts, reliability_lines
from models.runs.results import Evaluation, Example, bracketed
from stores.catalog import STORED
from stores.files import atomic_path
from stores.keys import content_hash
from stores.names import unescape
from stores.tables import pictures

THUMBNAIL_SIDE = 168
MAX_WORDS = 200


def write_report(
    path: Path, description: dict[str, Any], metrics: dict[str, Any], test: Evaluation, store: OptionalStore
) -> None:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    thumbnails = _thumbnails(test.examples, store)
    parts = {"Test": test, "Validation": Evaluation.from_json(metrics["validation"])}
    page = templates.get_template("report.html").render(
        name=path.parent.resolve().name,
        run=description,
        metrics=metrics,
        test=test,
        parts={title: (part, _metric_table(part)) for title, part in parts.items()},
        reliability={task: reliability_lines(series) for task, series in test.reliability.items()},
        charts={stage: curve_charts(curve) for stage, curve in metrics["curves"].items() if curve},
        examples=[_card(example, thumbnails.get(example.image_hash)) for example in test.examples],
    )
    with atomic_path(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _metric_table(evaluation: Evaluation) -> list[list[dict[str, Any]]]:
    """The cells of the table of all metrics. A row's highest figure is marked, unless it is tied."""
    header, *rows = evaluation.rows()
    columns = [evaluation.metrics, *evaluation.baselines.values()]
    table: list[list[dict[str, Any]]] = [[{"text": text} for text in header]]
    for metric, *texts in rows:
        values = [round(column.get(metric, -1), 3) for column in columns]
        is_tied = values.count(max(values)) > 1
        cells = [
            {"text": text, "is_best": value == max(values) and not is_tied, "interval": ""}
            for text, value in zip(texts, values, strict=True)
        ]
        if metric in evaluation.intervals:
            cells[0]["interval"] = bracketed(evaluation.intervals[metric])
        table.append([{"text": metric}, *cells])
    return table


def _card(example: Example, picture: str | None) -> dict[str, Any]:
    words = example.words[:MAX_WORDS]
    weights = _relative(example.word_weights) + [0.0] * len(words)  # a word that has no weight gets 0
    regions = _relative(example.region_weights) if example.image_hash else []
    return {
        "example": example,
        "words": list(zip(words, weights, strict=False)),
        "regions": regions,
        "side": math.isqrt(len(regions)),
        "picture": picture,
    }


def _relative(weights: Sequence[float] | None) -> list[float]:
    """The weights, scaled so that the largest is 1."""
    if weights is None:
        return []
    values = [max(float(weight), 0.0) for weight in weights]
    largest = max(values, default=0) or 1
    return [round(value / largest, 2) for value in values]


def _thumbnails(examples: list[Example], store: OptionalStore) -> dict[str | None, str | None]:
    """A data URL of each example's first picture, by the example's `image_hash`."""
    first_pictures = {
        example.image_hash: pictures.split(example.image_hash)[0] for example in examples if example.image_hash
    }
    if not first_pictures:
        return {}
    matches = store.opened.resolve(list(first_pictures.values()))
    return {
        cell: _thumbnail(Path(unescape(match.path)), content)
        for (cell, content), match in zip(first_pictures.items(), matches, strict=True)
        if match and match.status == STORED
    }


def _thumbnail(path: Path, content: str) -> str | None:
    """None unless the picture is still a plain file where the crawl had it."""
    # The decoders are slow to import, and a run without pictures needs none.
    from pipeline.decoding import pillow
    from pipeline.items import Refusal
    from pipeline.thumbnails import data_url, thumbnail

    try:
        if not path.is_file():
            return None
        data = path.read_bytes()
        if content_hash(data) != content:
            return None
        with pillow.settings():
            picture = thumbnail(data, 2 * THUMBNAIL_SIDE)
    except (OSError, Refusal):
        return None  # a missing thumbnail must not cost a finished training its run
    return data_url(picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE)))  # squashed to a square, as the network saw it

"""report.html: one self-contained page of results, curves and example predictions."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image, ImageOps

from models.pictures.store import OptionalStore
from models.runs.plots import curve_charts, reliability_lines
from models.runs.results import Evaluation, Example, bracketed
from stores.catalog import STORED
from stores.files import atomic_path
from stores.keys import content_hash
from stores.names import unescape
from stores.tables.pictures import split

THUMBNAIL = (168, 168)  # squashed to a square, as the network saw it
MAX_WORDS = 200


def write_report(
    path: Path,
    description: dict[str, Any],
    metrics: dict[str, Any],
    test: Evaluation,
    store: OptionalStore,
) -> None:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    pictures = _thumbnails([example.image_hash for example in test.examples if example.image_hash], store)
    parts = {"Test": test, "Validation": Evaluation.from_json(metrics["validation"])}
    page = templates.get_template("report.html").render(
        name=path.parent.resolve().name,
        run=description,
        metrics=metrics,
        test=test,
        parts={title: (part, _cells(part)) for title, part in parts.items()},
        reliability={task: reliability_lines(series) for task, series in test.reliability.items()},
        charts={stage: curve_charts(curve) for stage, curve in metrics["curves"].items() if curve},
        examples=[_card(example, pictures.get(example.image_hash)) for example in test.examples],
    )
    with atomic_path(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _cells(evaluation: Evaluation) -> list[list[dict[str, Any]]]:
    """The table of all metrics, with intervals where there are any. A row's one highest figure is marked."""
    header, *rows = evaluation.rows()
    table: list[list[dict[str, Any]]] = [[{"text": text} for text in header]]
    for metric, *texts in rows:
        values = [round(scores.get(metric, -1), 3) for scores in (evaluation.metrics, *evaluation.baselines.values())]
        highest = values.index(max(values)) if values.count(max(values)) == 1 else None
        cells = [{"text": text, "is_best": place == highest, "interval": ""} for place, text in enumerate(texts)]
        if metric in evaluation.intervals:
            cells[0]["interval"] = bracketed(evaluation.intervals[metric])
        table.append([{"text": metric}, *cells])
    return table


def _card(example: Example, picture: str | None) -> dict[str, Any]:
    words = example.words[:MAX_WORDS]
    weights = _relative(example.word_weights) + [0.0] * len(words)
    regions = _relative(example.region_weights) if example.image_hash else []
    return {
        "example": example,
        "words": list(zip(words, weights, strict=False)),
        "regions": regions,
        "side": math.isqrt(len(regions)),
        "picture": picture,
    }


def _relative(weights: Sequence[float] | None) -> list[float]:
    """Scaled so that the largest is 1."""
    values = [] if weights is None else [max(float(weight), 0.0) for weight in weights]
    largest = max(values, default=0) or 1
    return [round(value / largest, 2) for value in values]


def _thumbnails(hashes: list[str], store: OptionalStore) -> dict[str | None, str | None]:
    """Of each row's first picture. One pass over the catalog finds them all."""
    first = [split(joined)[0] for joined in hashes]
    matches = store.opened.resolve(first) if hashes else []
    return {
        joined: _thumbnail(wanted, Path(unescape(match.path)))
        for joined, wanted, match in zip(hashes, first, matches, strict=True)
        if match and match.status == STORED
    }


def _thumbnail(wanted: str, path: Path) -> str | None:
    """The picture in base64, if its file is still where the crawl had it."""
    try:
        if not path.is_file() or content_hash(data := path.read_bytes()) != wanted:
            return None
        with Image.open(io.BytesIO(data)) as picture:
            upright = ImageOps.exif_transpose(picture).convert("RGBA").resize(THUMBNAIL)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None  # a missing thumbnail must not cost a finished training its run
    buffer = io.BytesIO()
    white = Image.new("RGBA", THUMBNAIL, "white")
    Image.alpha_composite(white, upright).convert("RGB").save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()

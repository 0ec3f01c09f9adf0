"""The points of the report's plots, in SVG's coordinates."""

from typing import Any

CURVE_WIDTH, CURVE_HEIGHT = 240, 100
SIDE = 160  # of a reliability plot
LEAST_IN_BIN = 5  # scores; a point for fewer would be only noise


def curve_charts(curve: list[dict[str, float]]) -> list[dict[str, Any]]:
    """A chart of a stage's loss, and one of its validation score if it has any."""
    charts = []
    for key, title in (("loss", "training loss"), ("validation", "validation score")):
        values = [epoch[key] for epoch in curve if key in epoch]
        if not values:
            continue
        low, high = min(values), max(values)
        points = []
        for epoch, value in enumerate(values):
            x = CURVE_WIDTH * epoch / max(len(values) - 1, 1)
            y = CURVE_HEIGHT * (high - value) / ((high - low) or 1)
            points.append((round(x, 1), round(y, 1)))
        best = points[values.index(high)] if key == "validation" else None
        charts.append({"title": title, "low": low, "high": high, "points": points, "best": best})
    return charts


def reliability_lines(series: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each of a task's series, with a point for each bin."""
    lines = []
    for name, rates in series.items():
        points = [_point(part, rates["count"]) for part in rates["bins"] if part["count"] >= LEAST_IN_BIN]
        lines.append(rates | {"name": name, "points": points})
    return lines


def _point(rates: dict[str, Any], total: int) -> dict[str, Any]:
    """A point's area grows with its share of all the scores."""
    return rates | {
        "x": round(SIDE * rates["stated"], 1),
        "y": round(SIDE * (1 - rates["true"]), 1),
        "radius": round(1.5 + 5 * (rates["count"] / total) ** 0.5, 1),
    }

"""The points of the report's plots, in SVG's coordinates."""

from typing import Any

CURVE_WIDTH, CURVE_HEIGHT = 240, 100
SIDE = 160  # of a reliability plot
LEAST_IN_BIN = 5  # scores; a point for fewer would be only noise


def curve_charts(curve: list[dict[str, float]]) -> list[dict[str, Any]]:
    charts = []
    for key, title in (("loss", "training loss"), ("validation", "validation score")):
        if not (values := [epoch[key] for epoch in curve if key in epoch]):
            continue
        low, high = min(values), max(values)
        points = [
            (
                round(CURVE_WIDTH * i / max(len(values) - 1, 1), 1),
                round(CURVE_HEIGHT * (high - value) / ((high - low) or 1), 1),
            )
            for i, value in enumerate(values)
        ]
        best = points[values.index(high)] if key == "validation" else None
        charts.append({"title": title, "low": low, "high": high, "points": points, "best": best})
    return charts


def reliability_lines(series: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each of a task's series, with a point for each bin. A point's area grows with its share of the scores."""
    lines = []
    for name, found in series.items():
        points = [
            part
            | {"x": round(SIDE * part["stated"], 1), "y": round(SIDE * (1 - part["true"]), 1)}
            | {"radius": round(1.5 + 5 * (part["count"] / found["count"]) ** 0.5, 1)}
            for part in found["bins"]
            if part["count"] >= LEAST_IN_BIN
        ]
        lines.append(found | {"name": name, "points": points})
    return lines

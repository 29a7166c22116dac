"""Line plots as inline SVG. Colours come from the page's style sheet, so they follow light and dark."""

import math
from collections.abc import Iterator
from html import escape

from sparkgap.measure.report.blocks import Plot, Point, one_line
from sparkgap.measure.results import size_label

WIDTH, HEIGHT = 440, 230
RIGHT, TOP, BOTTOM = 430, 10, 188
DIGIT_WIDTH = 10  # in a wide font, at the largest size that the style sheet gives the labels


class _Axes:
    def __init__(self, plot: Plot) -> None:
        points = [point for series in plot.series.values() for point in series]
        self.xs = sorted({point.x for point in points})
        highest = max(max([point.y, *point.samples]) for point in points)
        self.y_ticks = _round_ticks(max(highest, 1))
        self.y_labels = [f"{tick:,.12g}" for tick in self.y_ticks]
        self.left = 8 + DIGIT_WIDTH * max(map(len, self.y_labels))

    def x(self, value: int) -> float:
        return round(self.left + (RIGHT - self.left) * (self.xs.index(value) + 0.5) / len(self.xs), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / self.y_ticks[-1], 1)


def _round_ticks(highest: float) -> list[float]:
    """From zero, so that a small difference looks small."""
    magnitude = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(size * magnitude for size in (1, 2, 5, 10, 20) if size * magnitude * 5 >= highest)
    return [count * step for count in range(math.ceil(highest / step) + 1)]


def figure(plot: Plot) -> str:
    axes = _Axes(plot)
    names = [escape(one_line(name)) for name in plot.series]
    lines = "".join(
        f'<g class="series-{number % 4}">{"".join(_series(name, points, axes))}</g>'
        for number, (name, points) in enumerate(zip(names, plot.series.values(), strict=True))
    )
    legend = "".join(f'<span class="series-{number % 4}">{name}</span> ' for number, name in enumerate(names))
    return (
        f"<figure><figcaption><b>{plot.title}</b>{legend if len(names) > 1 else ''}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{plot.title}">'
        f"{''.join(_grid(plot, axes))}{lines}</svg></figure>"
    )


def _grid(plot: Plot, axes: _Axes) -> Iterator[str]:
    for tick, label in zip(axes.y_ticks, axes.y_labels, strict=True):
        yield f'<path class="grid" d="M{axes.left} {axes.y(tick)}H{RIGHT}"/>'
        yield f'<text x="{axes.left - 6}" y="{axes.y(tick) + 4}" text-anchor="end">{label}</text>'
    for value in axes.xs:
        yield f'<text x="{axes.x(value)}" y="{BOTTOM + 17}" text-anchor="middle">{size_label(value)}</text>'
    yield f'<text x="{(axes.left + RIGHT) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{plot.x_title}</text>'


def _series(name: str, points: list[Point], axes: _Axes) -> Iterator[str]:
    path = " ".join(f"{axes.x(point.x)},{axes.y(point.y)}" for point in sorted(points, key=lambda point: point.x))
    yield f'<polyline points="{path}"/>'
    for point in points:
        x = axes.x(point.x)
        if point.samples:
            low, high = axes.y(min(point.samples)), axes.y(max(point.samples))
            yield f'<path d="M{x} {low}V{high}M{x - 4} {low}h8M{x - 4} {high}h8"/>'
        yield f'<circle cx="{x}" cy="{axes.y(point.y)}" r="3"><title>{name}: {point.y:,.1f}</title></circle>'

"""The commands' plots, as SVG: charts of bars, and of lines on logarithmic axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import NamedTuple

from tare.errors import TareError

COLOURS = ["#000000", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9"]
_DASHES = ["none", "6 3", "2 2"]
_MARGIN, _LEGEND, _COLUMNS = 50, 150, 3

Lines = dict[str, dict[int, float]]  # y, by a line's name and x.


class Axes(NamedTuple):
    """Each writes a tick's label."""

    x: Callable[[int], str]
    y: Callable[[float], str]


def expect_new(plot: Path | None) -> None:
    """Refuses, before anything is measured, a file that could not be written."""
    if plot and (plot.exists() or plot.is_symlink()):
        raise TareError(f"{plot}: already exists")
    if plot and not plot.parent.is_dir():
        raise TareError(f"{plot.parent}: no such folder")


def document(width: float, height: float, parts: Iterable[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "black") -> str:
    shown = escape("".join(letter if letter.isprintable() else "?" for letter in text))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{shown}</text>'


def bar_chart(title: str, panels: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    """Each panel has bars, by name, and each bar has the seconds of its parts."""
    left, longest, line = 150, 420, 16
    parts, y = [label(10, 18, title, "start")], 18
    for heading, bars in panels.items():
        y += 2 * line
        parts.append(label(10, y, heading, "start"))
        names = list(next(iter(bars.values())))
        colours = dict(zip(names, COLOURS[1:], strict=False))
        for index, name in enumerate(names if len(names) > 1 else []):
            parts.append(label(left + 110 * index, y, name, "start", colours[name]))
        scale = longest / max(sum(bar.values()) for bar in bars.values())
        for name, bar in bars.items():
            x, y = float(left), y + line
            parts.append(label(left - 6, y, name, "end"))
            for part, seconds in bar.items():
                size = f'width="{seconds * scale:.1f}" height="12"'
                parts.append(f'<rect x="{x:.1f}" y="{y - 10}" {size} fill="{colours[part]}"/>')
                x += seconds * scale
            parts.append(label(round(x) + 6, y, f"{sum(bar.values()) * 1e3:.3g} ms", "start"))
    return document(left + longest + 90, y + line, parts)


def line_chart(
    title: str, panels: Mapping[str, Lines], axes: Axes, panel_size: tuple[int, int] = (340, 240)
) -> str:
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    looks = itertools.cycle(itertools.product(_DASHES, COLOURS))
    strokes = {
        name: f'stroke="{colour}" stroke-dasharray="{dashes}" color="{colour}"'
        for name, (dashes, colour) in zip(names, looks, strict=False)
    }
    wide, high = panel_size
    width = wide * min(len(panels), _COLUMNS) + _LEGEND
    height = max(high * math.ceil(len(panels) / _COLUMNS) + 30, 60 + 16 * len(names))
    parts = [label(10, 18, title, "start")]
    for index, (heading, lines) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        parts += [f'<g transform="translate({column * wide + 20} {row * high + 20})">']
        parts += [label(wide / 2, 22, heading)]
        parts += [*_panel(lines, strokes, axes, wide - 30, high - 30), "</g>"]
    for index, name in enumerate(names):
        x, y = width - _LEGEND + 10, 60 + 16 * index
        parts += [f'<path d="M{x} {y - 4}h20" {strokes[name]}/>', label(x + 24, y, name, "start")]
    return document(width, height, parts)


def _panel(
    lines: Lines, strokes: dict[str, str], axes: Axes, right: int, bottom: int
) -> Iterator[str]:
    xs = sorted({x for line in lines.values() for x in line})
    powers = [math.log10(y) for line in lines.values() for y in line.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x_of(x: int) -> float:
        along = math.log(x / xs[0], xs[-1] / xs[0]) if len(xs) > 1 else 0.5
        return round(_MARGIN + along * (right - _MARGIN), 1)

    def y_of(y: float) -> float:
        return round(bottom - (math.log10(y) - low) / (high - low) * (bottom - 30), 1)

    for y in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{_MARGIN} {y_of(y)}H{right}" stroke="#ddd"/>'
        yield label(_MARGIN - 6, y_of(y) + 4, axes.y(y), "end")
    for x in xs[:: -math.ceil(len(xs) / 5)]:
        yield label(x_of(x), bottom + 16, axes.x(x))
    for name, line in lines.items():
        points = [(x_of(x), y_of(y)) for x, y in sorted(line.items())]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<g {strokes[name]}><polyline points="{path}" fill="none"/>'
        for left, top in points:
            yield f'<circle cx="{left}" cy="{top}" r="2" fill="currentColor" stroke="none"/>'
        yield "</g>"

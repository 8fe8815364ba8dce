"""The plot of `tare bench collectives`: a panel for each operation, of speed against size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tare.cli.output import describe_bytes
from tare.cli.plots import COLOURS, document, label

_WIDTH, _HEIGHT, _MARGIN = 340, 240, 50
_COLUMNS = 3

_Lines = dict[str, dict[int, float]]  # Seconds, by codec and size.


def plot_of(timings: Sequence[dict[str, Any]], title: str) -> str:
    panels: dict[str, _Lines] = {}
    for timing in timings:
        lines = panels.setdefault(timing["operation"], {"plain": {}})
        lines.setdefault(timing["codec"], {})[timing["bytes"]] = timing["seconds"]
        if timing["plain_seconds"]:
            lines["plain"][timing["bytes"]] = timing["plain_seconds"]
    width = _WIDTH * min(len(panels), _COLUMNS) + 80
    height = _HEIGHT * math.ceil(len(panels) / _COLUMNS) + 30
    parts = [label(10, 18, f"{title}: bytes of tensor a second, by size", "start")]
    for index, (operation, lines) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        parts += [f'<g transform="translate({column * _WIDTH + 20} {row * _HEIGHT + 20})">']
        parts += [*_panel(operation, lines), "</g>"]
    legend = zip(next(iter(panels.values())).items(), itertools.cycle(COLOURS))
    for index, ((name, line), colour) in enumerate(legend):
        if line:
            parts.append(label(width - 60, 60 + 16 * index, name, "start", colour))
    return document(width, height, parts)


def _panel(title: str, lines: _Lines) -> Iterator[str]:
    sizes = sorted({size for line in lines.values() for size in line})
    speeds = [math.log10(size / time) for line in lines.values() for size, time in line.items()]
    low, high = math.floor(min(speeds)), math.floor(max(speeds)) + 1
    right, bottom = _WIDTH - 30, _HEIGHT - 30

    def x_of(size: int) -> float:
        along = math.log(size / sizes[0], sizes[-1] / sizes[0]) if len(sizes) > 1 else 0.5
        return round(_MARGIN + along * (right - _MARGIN), 1)

    def y_of(speed: float) -> float:
        return round(bottom - (math.log10(speed) - low) / (high - low) * (bottom - 30), 1)

    yield label(_WIDTH / 2, 22, title)
    for speed in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{_MARGIN} {y_of(speed)}H{right}" stroke="#ddd"/>'
        yield label(_MARGIN - 6, y_of(speed) + 4, f"{describe_bytes(speed)}/s", "end")
    for size in sizes[:: math.ceil(len(sizes) / 5)]:
        yield label(x_of(size), bottom + 16, describe_bytes(size))
    for line, colour in zip(lines.values(), itertools.cycle(COLOURS)):
        points = [(x_of(size), y_of(size / time)) for size, time in sorted(line.items())]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="2" fill="{colour}"/>' for x, y in points)

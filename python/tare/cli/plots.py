"""What the benchmarks' SVG plots share, and a chart of bars."""

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

from tare.errors import TareError

COLOURS = ["#000000", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9"]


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

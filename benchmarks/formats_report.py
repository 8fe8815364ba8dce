"""The table and the plot of formats.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

# A colour, a marker, and the offset and alignment of the labels, which go to opposite sides.
STYLES = {"Tare": ("#0b62a4", "o", 7, "left"), "llama.cpp": ("#c8550a", "s", -7, "right")}


class Row(NamedTuple):
    engine: str
    name: str
    quality: Mapping[str, float]
    speed: Mapping[str, float]


def write_table(rows: Sequence[Row], path: Path) -> None:
    lines = [
        "| Format | Bits | KL | Same top token | Perplexity | Bits, timed model | Tokens/s "
        "| Of memory limit |",
        "|---" + "|--:" * 7 + "|",
    ]
    for engine, name, quality, speed in rows:
        timed = {"bits": ".2f", "decode": ".1f", "of limit": ".0%"}
        cells = [
            f"{engine} {name}",
            f"{quality['bits']:.2f}",
            f"{quality['kl']:.4f} ± {quality['kl_error']:.4f}",
            f"{quality['top1_agreement']:.1%}",
            f"{quality['perplexity']:,.2f}",
            *(format(speed[key], style) if key in speed else "" for key, style in timed.items()),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_plot(rows: Sequence[Row], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tare", "font.size": 9})
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[4, 3])
    left.set_yscale("symlog", linthresh=1e-3, linscale=0.7)
    for engine, name, quality, speed in sorted(rows, key=lambda row: -row.speed.get("bits", 0)):
        colour, marker, offset, alignment = STYLES[engine]
        point = quality["bits"], quality["kl"]
        left.plot(*point, marker, color=colour, markersize=4.5, label=engine)
        place = {"xytext": (offset, 0), "textcoords": "offset points", "ha": alignment}
        left.annotate(name, point, color=colour, va="center", **place)
        if speed:
            bar = right.barh(f"{name}, {speed['bits']:.1f} bits", speed["decode"], color=colour)
            right.bar_label(bar, fmt="%.1f", padding=3)
    left.set(title="Quality", xlabel="Bits a weight", ylabel="KL from BF16, nats (lower is better)")
    left.set(xlim=(0, 14.5), ylim=(-3e-4, None))
    left.grid(alpha=0.25)
    marks = {line.get_label(): line for line in left.lines}
    left.legend(marks.values(), marks, loc="lower left")
    right.set(title="Speed", xlabel="Tokens decoded a second", xmargin=0.1)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})

"""Tables, JSON and charts, as the comparing commands write them."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Ours are filled and blue to green; peers are hollow. Every contender also has its own marker.
STYLES = {
    "auto": ("#0b5cad", "o"),
    "fast": ("#0a9a63", "D"),
    "int8": ("#3fa2e0", "s"),
    "fp8": ("#7ab317", "p"),
    "exact": ("#1b2a49", "*"),
    "torch": ("#555555", "o"),
    "torch-cudnn": ("#555555", "o"),
    "torch-flash": ("#888888", "s"),
    "torch-efficient": ("#aaaaaa", "D"),
    "comfy-kitchen": ("#e06c00", "^"),
    "sageattention": ("#b8348b", "v"),
    "flex": ("#c0392b", "<"),
    "flex-autotuned": ("#7b241c", ">"),
    "fla": ("#7d3c98", "h"),
    "dense": ("#555555", "X"),
}
SETTING_STYLES = [("-", "o"), ("--", "s"), (":", "D"), ("-.", "^"), (":", "v")]


def geometric_mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return statistics.geometric_mean(values) if values else None


def cell(value: float | None, spec: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{spec}}{suffix}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, padded to read as well in a terminal."""
    lines = [[" ".join(text.split()).replace("|", r"\|") for text in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)) + " |" for line in lines
    )


def machine_line(machine: Mapping[str, str], consumer: bool) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "device")
    return f"{machine['device']}{' as a proxy for RTX cards' if consumer else ''}; {versions}"


def write_json(path: Path, results: Mapping[str, object]) -> None:
    """Strict JSON has no NaN or infinity, so they are written as strings."""
    strict = json.loads(json.dumps(results), parse_constant=str)
    path.write_text(json.dumps(strict, indent=1), encoding="utf-8")


def dot_chart(
    path: Path,
    rows: Mapping[str, Mapping[str, float]],
    *,
    ours: Iterable[str],
    title: str,
    axis_label: str,
    guides: Mapping[str, float],
    limits: tuple[float, float],
) -> None:
    """A line for each row and a marker for each contender, on a log axis. NaN and outliers sit on `limits`."""
    figure = Figure(figsize=(10, 1.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [name for name in STYLES if any(name in row for row in rows.values())]
    for number, name in enumerate(names):
        shift = 0.6 * ((number + 0.5) / len(names) - 0.5)
        points = [(row[name], line + shift) for line, row in enumerate(rows.values()) if name in row]
        values = [limits[1] if math.isnan(value) else min(max(value, limits[0]), limits[1]) for value, _ in points]
        colour, marker = STYLES[name]
        label, fill = (f"ClearAttention {name}", colour) if name in ours else (name, "none")
        axes.scatter(values, [y for _, y in points], marker=marker, edgecolors=colour, facecolors=fill, label=label)
    for line in range(0, len(rows), 2):
        axes.axhspan(line - 0.5, line + 0.5, color="#f2f2f2", zorder=0)
    for value in guides.values():
        axes.axvline(value, color="#999999", linestyle="--", linewidth=1, zorder=0.5)
    axes.set(xscale="log", xlabel=axis_label, ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(guides.values()), list(guides), fontsize=8)
    top.minorticks_off()
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high / low < 300 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(title, fontsize=10, parse_math=False)
    if names:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def curve_chart(
    path: Path,
    curves: Mapping[tuple[str, str], Sequence[tuple[float, float, str]]],
    *,
    ours: Iterable[str],
    title: str,
    x_label: str,
    y_label: str,
) -> None:
    """A curve for each contender and setting, through (x, y, note) points. A contender's first shows its notes."""
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplots()
    drawn: Counter[str] = Counter()
    for (name, setting), points in curves.items():
        colour, (dashes, marker) = STYLES[name][0], SETTING_STYLES[drawn[name]]
        label, fill = (f"ClearAttention {name}", colour) if name in ours else (name, "none")
        xs, ys, _ = zip(*points, strict=True)
        axes.plot(xs, ys, color=colour, linestyle=dashes, marker=marker, mfc=fill, label=f"{label}, {setting}")
        for x, y, note in [] if drawn[name] else points:
            axes.annotate(note, (x, y), xytext=(5, -10), textcoords="offset points", fontsize=8, color=colour)
        drawn[name] += 1
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None), ylim=(0, None))
    axes.grid(color="#e6e6e6")
    figure.suptitle(title, fontsize=10, parse_math=False)
    if curves:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)

"""Charts as inline SVG, drawn by matplotlib. Text stays text: no TeX, and no glyphs turned into paths."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ncmi_audit.record import Chart, Epoch, Format, Series, TrainingRecord
from ncmi_audit.report.formats import show

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999933", "#882255")
_WIDTH, _HEIGHT, _BOX = 4.6, 3.2, (0.17, 0.15, 0.8, 0.82)
_FRAMES, _NAMED = 13, 12
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ncmi",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass
class Drawing:
    svg: Markup
    legend: list[tuple[str, str]]  # colours and names; in HTML, where it can wrap


@contextmanager
def _axes(box: tuple[float, float, float, float]) -> Iterator[Axes]:
    """The user's own matplotlib settings neither reach the page nor are changed by it."""
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **_STYLE}), warnings.catch_warnings(action="ignore"):
        yield Figure((_WIDTH, _HEIGHT)).add_axes(box)


def _svg(axes: Axes, title: str, tips: list[str]) -> Markup:
    """Matplotlib has links but no tooltips, so a link to `tip-N` stands for one."""
    buffer = io.StringIO()
    FigureCanvasSVG(axes.figure).print_svg(buffer, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))  # type: ignore[arg-type]
    view, body = re.split(r'<svg [^>]*viewBox="([^"]*)"[^>]*>', buffer.getvalue(), maxsplit=1)[1:]
    body = re.sub(r"<style.*?</style>|\n *", " ", body, flags=re.S)
    body = re.sub(r'<g id="frame-(\d+)-\w+"', r'<g data-frame="\1"', body)
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r"<(?!text)[^>]*>", lambda tag: re.sub(r"(\.\d\d)\d+", r"\1", tag[0]), body).replace("</a>", "</g>")
    body = re.sub(
        r'<a [^>]*href="tip-(\d+)"[^>]*>', lambda link: f"<g><title>{escape(tips[int(link[1])])}</title>", body
    )
    return Markup(f'<svg viewBox="{view}" role="img" aria-label="{escape(title)}">{body}')


def _ticks(kind: Format) -> FuncFormatter:
    scale, unit = {"percent": (100, "%"), "points": (100, ""), "size": (1e-6, " MB")}.get(kind, (1, ""))
    return FuncFormatter(lambda value, _: f"{round(value * scale, 10) + 0:g}{unit}".replace("-", "−"))


def _points(series: Series) -> list[tuple[float, float, str, float]]:
    labels = series.labels or [""] * len(series.x)
    sizes = series.sizes or [0] * len(series.x)
    return [(x, y, *rest) for x, y, *rest in zip(series.x, series.y, labels, sizes, strict=True) if None not in (x, y)]  # type: ignore[misc]


def _name_points(axes: Axes, points: list[tuple[float, float, str, float]]) -> None:
    """All of a few, or the highest of many; each in the first free place around its point."""
    place = (axes.transData + axes.transAxes.inverted()).transform
    taken = [(x, x, y) for x, y in (place(point[:2]) for point in points)] if len(points) <= _NAMED else []
    for x, y, label, _ in sorted(points, key=lambda point: -point[1])[: len(points) if len(points) <= _NAMED else 3]:
        text = label if len(label) <= 30 else f"{label[:14]}…{label[-15:]}"
        across, up = place((x, y))
        width = 0.0175 * len(text)
        for side, rise in ((s, r) for r in (0, 0.06, -0.06) for s in (1, -1)):
            left = across + 0.03 if side > 0 else across - 0.03 - width
            free = all(abs(up + rise - row) > 0.05 or left > end or left + width < start for start, end, row in taken)
            if label and free and left >= 0 and left + width <= 1.03 and 0.025 < up + rise < 1:
                align = "left" if side > 0 else "right"
                axes.text(
                    across + 0.03 * side, up + rise, text, transform=axes.transAxes, ha=align, va="center", size=8.5
                )
                taken.append((left, left + width, up + rise))
                break


def draw(chart: Chart) -> Drawing:
    tips: list[str] = []
    legend = []
    named = []
    largest = max((size for series in chart.series for size in series.sizes), default=0)
    with _axes(_BOX) as axes:
        for place, series in enumerate(chart.series):
            colour = "#8a929c" if series.guide else COLOURS[place % len(COLOURS)]
            points = _points(series)
            legend += [(colour, series.name)] if series.name else []
            if not points:
                continue
            x, y, _, sizes = zip(*points, strict=True)
            if series.line:
                axes.plot(x, y, color=colour, lw=1.6, ls="--" if series.guide else "-")
            if series.guide or (series.line and len(points) > 30):
                continue
            areas = (
                20 + (380 if series.named else 130) * np.array(sizes) / largest
                if largest
                else 9
                if len(points) > 300
                else 20
            )
            links = [f"tip-{len(tips) + row}" for row in range(len(points))]
            axes.scatter(x, y, areas, colour, alpha=1 if series.line else 0.6, linewidths=0, urls=links, zorder=3)
            tips += [
                f"{p[2] or series.name}: {show(p[0], chart.x_format)}, {show(p[1], chart.y_format)}".lstrip(": ")
                for p in points
            ]
            named += points if series.named and not series.line else []
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.margins(0.1 if largest else 0.05)
        axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
        for axis, kind, log in ((axes.xaxis, chart.x_format, chart.log_x), (axes.yaxis, chart.y_format, chart.log_y)):
            low, high = axis.get_data_interval()
            steps = (1, 2, 5) if log and high < 100 * low else (1,)
            axis.set_major_locator(
                LogLocator(subs=steps, numticks=9 if steps[1:] else 6)
                if log
                else MaxNLocator(5, steps=[1, 2, 5, 10], integer=kind == "count")
            )
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(_ticks(kind))
        axes.grid()
        axes.autoscale_view()
        _name_points(axes, named)
        return Drawing(_svg(axes, chart.title, tips), legend)


def frames(training: TrainingRecord) -> list[Epoch]:
    """The epochs that the slider offers: more of the early ones, where most happens."""
    places = (np.linspace(0, 1, _FRAMES) ** 2 * (len(training.history) - 1)).round().astype(int)
    return training.history if len(training.history) <= _FRAMES else [training.history[p] for p in np.unique(places)]


def draw_triangle(training: TrainingRecord) -> Drawing:
    """Three classes' outputs, renormalised over those three. The page shows one frame at a time."""
    corners = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    labels = np.array(training.triangle_labels)
    with _axes((0.02, 0.02, 0.96, 0.96)) as axes:
        axes.fill(*corners.T, facecolor="#f6f8fa", edgecolor="#8a929c")
        for corner, name in enumerate(training.triangle_classes):
            x, y = corners[corner] + (0, 0.06 if corner == 2 else -0.08)
            axes.text(
                x, y, name if len(name) <= 18 else f"{name[:17]}…", ha="center", va="center", color=COLOURS[corner]
            )
        for frame, epoch in enumerate(frames(training)):
            places = np.array(epoch.triangle) @ corners
            for corner, colour in enumerate(COLOURS[:3]):
                own = places[labels == corner]
                axes.plot(*own.T, "o", ms=4, mew=0, color=colour, alpha=0.5, gid=f"frame-{frame}-{corner}")
                axes.plot(*own.mean(0), "X", ms=11, mec="white", color=colour, zorder=3, gid=f"frame-{frame}-c{corner}")
        axes.set(aspect="equal", xlim=(-0.28, 1.28), ylim=(-0.13, 0.98))
        axes.set_axis_off()
        return Drawing(_svg(axes, "Three classes on a triangle", []), [])

"""Draw curves as inline SVG. Titles and legends are left to the page, which escapes them."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from afterword.doctor.history import Series

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#db2777"]
_MOST_POINTS = 200
_GREY = "#808896"  # legible on a light page and on a dark one


def chart(curves: Sequence[tuple[Series, str]]) -> str:
    """Plot (series, colour) pairs, and return the SVG."""
    figure = Figure(figsize=(4.2, 2.1))
    axes = figure.add_axes((0.14, 0.13, 0.83, 0.79))
    for series, colour in curves:
        steps, values = _averaged(series)
        marker = "o" if len(steps) < 12 else ""
        axes.plot(steps, values, color=colour, linewidth=1.4, marker=marker, markersize=3)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.tick_params(colors=_GREY, labelsize=9, length=0)
    axes.grid(axis="y", color=_GREY, alpha=0.25, linewidth=0.6)
    axes.spines[:].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _averaged(series: Series) -> tuple[list[float], list[float]]:
    bins = min(len(series.steps), _MOST_POINTS)
    steps, values = ([float(x.mean()) for x in np.array_split(part, bins)] for part in series)
    return steps, values

"""Figures, drawn without pyplot so that no window or global state is involved."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Curves = Mapping[str, Sequence[tuple[Sequence[float], Sequence[float]]]]
"""For each label, the x and y values of each seed's curve."""


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Return a figure with this many axes."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(4.6 * columns + 2.5, 3.8 * rows), layout="constrained", dpi=110)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def draw_curves(axes: Axes, curves: Curves, **properties: object) -> None:
    """Draw each label's mean curve in a band from its lowest to its highest seed.

    The first call on a figure adds the legend, so its axes should share their labels.
    `properties` go to `Axes.set`.
    """
    lines = []
    for index, seeds in enumerate(curves.values()):
        xs, ys = np.array(seeds, dtype=float).swapaxes(0, 1) if seeds else np.empty((2, 1, 0))
        style = ("-", "--", "-.")[index % 3]
        marker = "o" if xs.shape[1] < 15 else ""
        lines += axes.plot(xs.mean(0), ys.mean(0), style, marker=marker, ms=4, c=f"C{index}")
        axes.fill_between(xs.mean(0), ys.min(0), ys.max(0), color=f"C{index}", alpha=0.15, lw=0)
    axes.set(**properties)
    if axes.get_xscale() == "log":
        axes.xaxis.set_minor_formatter(NullFormatter())  # Their labels would overlap.
        axes.xaxis.set_major_formatter("{x:g}")
        if np.ptp(np.log10(axes.get_xlim())) < 2:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.title.set_parse_math(False)
    axes.grid(alpha=0.25)
    if not axes.figure.legends:
        legend = axes.figure.legend(lines, list(curves), loc="outside right upper", frameon=False)
        for label in legend.get_texts():
            label.set_parse_math(False)


def close_up(axes: Axes, curves: Curves, best: Callable[..., float]) -> None:
    """Limit the y axis to the better mean scores, whose differences a failed run would flatten."""
    lines = [np.mean([ys for _, ys in seeds], axis=0) for seeds in curves.values() if seeds]
    scores = [y for line in lines for y in line]
    if scores and (reach := 4 * abs(float(np.median(scores)) - best(scores))):
        kept = [y for y in scores if abs(y - best(scores)) <= reach] + list(map(best, lines))
        margin = 0.08 * (max(kept) - min(kept))
        axes.set_ylim(min(kept) - margin, max(kept) + margin)

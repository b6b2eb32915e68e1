"""The three test functions of Liu et al. (2021)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from wolfling.lab.contenders import Contender
from wolfling.lab.report import Row, Section, draw_curves, panels
from wolfling.studies.reproduce.gradient_sensitive import paper_contenders

STEPS = 1_000


@dataclass(frozen=True)
class Surface:
    """A function of two variables, the point where it is least, and the area to draw."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor]
    minimum: tuple[float, float]
    window: tuple[float, float, float, float]


SURFACES = (
    Surface(
        "Booth",
        lambda x, y: (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2,
        (1, 3),
        (-0.5, 3, -0.5, 3.5),
    ),
    Surface(
        "Beale",
        lambda x, y: sum(
            ((c - x + x * y**n) ** 2 for n, c in enumerate((1.5, 2.25, 2.625), 1)), 0 * x
        ),
        (3, 0.5),
        (-0.5, 3.5, -1.2, 1),
    ),
    Surface(
        "Styblinski-Tang",
        lambda x, y: (x**4 - 16 * x**2 + 5 * x + y**4 - 16 * y**2 + 5 * y) / 2,
        (-2.903534, -2.903534),
        (-4, 0.5, -4, 0.5),
    ),
)


def descend(surface: Surface, contender: Contender) -> Tensor:
    """Return the points that an optimizer visits from the origin, in float64."""
    point = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = contender.optimizer([point], **contender.options)
    path = [point.detach().clone()]
    for _ in range(STEPS):
        optimizer.zero_grad()
        surface.function(*point).backward()
        optimizer.step()
        path.append(point.detach().clone())
    return torch.stack(path)


def surfaces_section() -> Section:
    """Draw every optimizer's path over each function's contours, and list the end points."""
    contenders = paper_contenders(base=math.e)
    figure, all_axes = panels(len(SURFACES))
    rows: list[Row] = []
    for surface, axes in zip(SURFACES, all_axes, strict=True):
        paths = {contender.name: descend(surface, contender) for contender in contenders}
        _draw_contours(axes, surface)
        draw_curves(
            axes,
            {name: [tuple(path.T.tolist())] for name, path in paths.items()},
            title=surface.name,
        )
        for index, (name, path) in enumerate(paths.items()):
            x, y = path[-1].tolist()
            axes.plot(x, y, "o", color=f"C{index}", ms=5)
            value = surface.function(*path[-1]).item()
            rows.append(
                {"function": surface.name, "optimizer": name, "x": x, "y": y, "value": value}
            )
    text = f"{STEPS:,} steps from the origin at lr 0.01, base e. A star marks the minimum."
    return Section("Test functions", text, rows, figure)


def _draw_contours(axes: Axes, surface: Surface) -> None:
    left, right, bottom, top = surface.window
    x, y = torch.meshgrid(
        torch.linspace(left, right, 150), torch.linspace(bottom, top, 150), indexing="xy"
    )
    height = surface.function(x, y).numpy()
    axes.contour(x, y, np.log1p(height - height.min()), 18, colors="0.8", linewidths=0.7)
    axes.plot(*surface.minimum, "k*", ms=13)

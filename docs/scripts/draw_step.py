"""Draw docs/images/step.png: one Frank-Wolfe step in an L1 ball, beside a projection."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import wolfling as wf

GREY, BLUE, ORANGE, GREEN = "#55606e", "#1f66b3", "#c8500a", "#2a7f45"

ball = wf.L1Ball(radius=1.0)
start, move = torch.tensor([-0.45, 0.25]), torch.tensor([1.25, 0.62])
wanted, vertex = start + move, ball.lmo(-move)

stepped = start.clone().requires_grad_()
stepped.grad = -move
wf.SGD([stepped], lr=1.0, constraint=ball).step()
stepped, projected = stepped.detach(), ball.project(wanted)

figure = Figure(figsize=(8, 4.6), dpi=120, layout="constrained")
axes = figure.add_subplot(aspect="equal", xlim=(-1.35, 1.95), ylim=(-0.62, 1.15))
axes.set_axis_off()
axes.fill([1, 0, -1, 0], [0, 1, 0, -1], facecolor="#eaf0f7", edgecolor="#9fb3c8")
axes.text(0, -0.47, "the set: |x₁| + |x₂| ≤ 1", color=GREY, ha="center")


def arrow(tail, head, colour, style="-"):
    line = {"arrowstyle": "-|>", "color": colour, "linestyle": style, "linewidth": 1.6}
    axes.annotate("", head.tolist(), tail.tolist(), arrowprops={**line, "shrinkA": 5, "shrinkB": 5})


def label(place, text, colour, offset, align="left", dot=True):
    if dot:
        axes.plot(*place.tolist(), "o", color=colour)
    style = {"color": colour, "ha": align, "va": "center", "textcoords": "offset points"}
    axes.annotate(text, place.tolist(), offset, **style)


axes.plot(*torch.stack([stepped, vertex]).T.tolist(), ":", color=BLUE)
arrow(start, wanted, GREY)
arrow(start, stepped, BLUE)
arrow(stepped, wanted, ORANGE, "--")
arrow(wanted, projected, GREEN, "--")
label(start, "the weights", "black", (-9, 0), "right")
label(wanted, "where the move would end", GREY, (9, 4))
label(start.lerp(wanted, 0.45), "the rule's move", GREY, (-6, 9), "right", dot=False)
label(vertex, "the vertex that\nthe oracle returns", BLUE, (10, 0))
label(stepped, "after the Frank-Wolfe step", BLUE, (-2, -16), "right")
label(stepped.lerp(wanted, 0.55), "what is still owed", ORANGE, (9, 0), dot=False)
label(projected, "the projection", GREEN, (8, -17), "right")
figure.savefig(Path(__file__).parents[1] / "images/step.png")

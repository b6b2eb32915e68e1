"""`wolfling demo`: train sooner, train sparse and run faster, on bundled data."""

from dataclasses import replace

import torch
from matplotlib.figure import Figure

import wolfling as wf
from wolfling.lab import arguments, summary
from wolfling.lab.comparison import Comparison, compare
from wolfling.lab.compression import Compression, compress
from wolfling.lab.compression.summary import draw_latencies, report
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Report, Section
from wolfling.lab.search import Search
from wolfling.lab.tasks import load_task
from wolfling.lab.terminal import notify

LEVELS = (0.7, 0.8, 0.9)


def demo(seeds: arguments.Seeds = 2, out: arguments.Out = arguments.RESULTS) -> None:
    """Tune four optimizers, then train a sparse model and time it. It takes about two minutes."""
    task = load_task("warped-digits")
    notify("1 of 2: tuning four optimizers on a small convolutional network")
    contenders = [
        Contender("AdamW", torch.optim.AdamW, {"lr": Search(2e-2, 2), "fused": True}),
        Contender("SpectralFWAdaBound", wf.SpectralFWAdaBound, {"lr": Search(4e-2, 2)}),
        Contender("GS-Adam", wf.GSAdam, {"lr": Search(2e-2, 2)}),
        Contender("Muon", wf.Muon, {"lr": Search(2e-2, 2)}),
    ]
    training = compare(task, contenders, baseline="AdamW", seeds=seeds, out=out)
    notify("2 of 2: training the same network sparse, and timing it")
    pruning = compress(
        replace(task, name="Pruning"),
        levels=LEVELS,
        methods=["wolfling", "adam"],
        rates=[4],
        seeds=seeds,
        out=out,
    )
    reports = {"training": summary.report(training), "pruning": report(pruning)}
    Report(
        "Demo",
        {name: part.settings for name, part in reports.items()},
        [_overview(training, pruning), *(s for part in reports.values() for s in part.sections)],
        {name: part.data for name, part in reports.items()},
        "\n".join(part.verdict for part in reports.values()),
    ).publish(out)


def _overview(training: Comparison, pruning: Compression) -> Section:
    figure = Figure(figsize=(12.5, 3.6), layout="constrained", dpi=100)
    halves = figure.add_gridspec(1, 2)
    left, right = (figure.add_subfigure(halves[index]).add_subplot() for index in range(2))
    if training.time_to_score:
        summary.draw_times(left, training.time_to_score, training.task.metric)
    left.set_title("Training, with AdamW's final score dotted")
    draw_latencies(right, pruning)
    right.autoscale(axis="y")
    right.set_title(f"Inference: {', '.join(f'{level:.0%}' for level in LEVELS)} zeros")
    return Section("Overview", figure=figure)

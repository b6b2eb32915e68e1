"""`wolfling demo`: train sooner, train sparse and run faster, on bundled data."""

from dataclasses import replace

import torch

import wolfling as wf
from wolfling.lab import arguments, compression, summary
from wolfling.lab.comparison import compare
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Report
from wolfling.lab.search import Search
from wolfling.lab.tasks import load_task
from wolfling.lab.terminal import notify

LEVEL = 0.9


def demo(seeds: arguments.Seeds = 2, out: arguments.Out = arguments.RESULTS) -> None:
    """Tune four optimizers, then train a sparse model and time it. It takes about two minutes."""
    task = load_task("warped-digits")
    notify("1 of 2: tuning four optimizers on a small convolutional network")
    contenders = [
        Contender("AdamW", torch.optim.AdamW, {"lr": Search(2e-2, 2), "fused": True}),
        Contender("FWAdaBound", wf.FWAdaBound, {"lr": Search(4e-3, 2)}),
        Contender("GS-Adam", wf.GSAdam, {"lr": Search(2e-2, 2)}),
        Contender("Muon", wf.Muon, {"lr": Search(2e-2, 2)}),
    ]
    training = summary.report(compare(task, contenders, baseline="AdamW", seeds=seeds, out=out))
    notify(f"2 of 2: training the same network with {LEVEL:.0%} of its weights at zero")
    pruning = compression.report(
        compression.compress(
            replace(task, name="Pruning"),
            levels=[LEVEL],
            methods=["wolfling", "uniform", "adam"],
            rates=[2],
            seeds=seeds,
            out=out,
        )
    )
    Report(
        "Demo",
        {"training": training.settings, "pruning": pruning.settings},
        [*training.sections, *pruning.sections],
        {"training": training.data, "pruning": pruning.data},
        f"{training.verdict}\n{pruning.verdict}",
    ).publish(out)

"""The experiments of Wang et al. (2022): five networks, against running time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import wolfling as wf
from wolfling.lab import schedules
from wolfling.lab.comparison import Comparison
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Section, panels
from wolfling.lab.summary import draw_epochs
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.workloads import Workload

PAPER_RATES = [1e-2, 5e-3, 1e-3, 5e-4, 1e-4]
SPECTRAL = "SpectralFWAdaBound"
SPECTRAL_RATES = [0.01, 0.02, 0.04, 0.08, 0.16]
GLIMPSE_STEPS = 200
_FIGURES = (
    ("accuracy", "train", "loss"),
    ("accuracy", "train", "accuracy"),
    ("accuracy", "validation", "accuracy"),
    ("perplexity", "validation", "perplexity"),
)


def contenders(workload: Workload, *, full: bool) -> list[Contender]:
    """Return the paper's contenders, then the same optimizers as people use and tune them."""
    paper_rates = PAPER_RATES if full else PAPER_RATES[:3]
    adam_rates = PAPER_RATES if full else workload.adam_rates
    fw_rates = workload.fw_rates if full else workload.fw_rates[1:-1]
    spectral_rates = SPECTRAL_RATES if full else SPECTRAL_RATES[1:-1]
    projected = {"lr": paper_rates, "constraint": wf.Box(), "method": "project"}
    boxed = {"lr": 1e-3, "constraint": wf.Box()}  # The paper's set does not grow.
    as_printed = boxed | {"safeguards": False}
    bound = {"final_lr": workload.final_lr}
    entries: list[tuple[str, Any, dict[str, Any], schedules.Schedule | None]] = [
        ("OGD", wf.SGD, projected, None),
        ("Adam, lr/√t", wf.Adam, projected, schedules.inverse_sqrt),
        ("AdaBound, lr/√t", wf.AdaBound, projected | bound, schedules.inverse_sqrt),
        ("FWAdaBound, as printed", wf.FWAdaBound, as_printed, schedules.constant),
        ("FWAdaBound", wf.FWAdaBound, boxed, None),
        ("FWAdaBound, tuned", wf.FWAdaBound, boxed | {"lr": fw_rates}, None),
        (SPECTRAL, wf.SpectralFWAdaBound, {"lr": spectral_rates}, None),
        ("AdaBound", wf.AdaBound, {"lr": adam_rates, **bound}, None),
        ("Adam", wf.Adam, {"lr": adam_rates}, None),
    ]
    return [
        Contender(name, optimizer, {"weight_decay": workload.weight_decay, **options}, schedule)
        for name, optimizer, options, schedule in entries
    ]


def expected_hours(workload: Workload, seconds_per_step: float, seeds: int) -> float:
    """Estimate how long the full protocol trains one network."""
    runs = sum(len(c.candidates()) + seeds - 1 for c in contenders(workload, full=True))
    return runs * workload.full.total_steps * seconds_per_step / 3600


def run_paper(study: Study, workloads: Sequence[Workload]) -> None:
    """Train the published networks for the published 200 epochs."""
    text = "The published network and recipe."
    _add_figures(study, [study.compare(w.full, contenders(w, full=True), text) for w in workloads])


def run_narrow(study: Study, workloads: Sequence[Workload]) -> list[dict[str, Contender]]:
    """Rank the optimizers on narrow networks. Return them for each, at their chosen rates."""
    text = "REDUCED: a narrow relative of the paper's network, with linear decay."
    ranked = [study.compare(w.narrow, contenders(w, full=False), text) for w in workloads]
    _add_figures(study, ranked)
    tuned = []
    for workload, comparison in zip(workloads, ranked, strict=True):
        entries = zip(contenders(workload, full=False), comparison.outcomes, strict=True)
        tuned.append({one.name: one.at(**outcome.options) for one, outcome in entries})
        task = workload.narrow
        half = replace(
            task, max_steps=(task.total_steps + 1) // 2, name=f"{task.name}, half the steps"
        )
        study.compare(half, [tuned[-1][SPECTRAL]], "With the schedule shortened to fit.")
    return tuned


def run_reduced(study: Study, workloads: Sequence[Workload]) -> None:
    """Rank the optimizers on narrow networks, then start to train the published ones."""
    text = "REDUCED: the published network at the narrow one's rates. It ranks nothing."
    for workload, tuned in zip(workloads, run_narrow(study, workloads), strict=True):
        chosen = [tuned[name] for name in ("FWAdaBound, tuned", SPECTRAL, "AdaBound")]
        study.compare(workload.glimpse(GLIMPSE_STEPS), chosen, text, seeds=1)


def _add_figures(study: Study, comparisons: list[Comparison]) -> None:
    """Draw the paper's four figures, with a panel for each network that was trained."""
    for number, (metric, part, score) in enumerate(_FIGURES, 1):
        if shown := [c for c in comparisons if c.task.metric == metric]:
            figure, all_axes = panels(len(shown))
            for comparison, axes in zip(shown, all_axes, strict=True):
                draw_epochs(axes, comparison, part, score)
                axes.set_title(comparison.task.name)
            study.sections.append(Section(f"Figure {number}: {part} {score}", figure=figure))

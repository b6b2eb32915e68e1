"""Each optimizer's final scores and costs, and its curves."""

from collections.abc import Callable
from itertools import accumulate
from statistics import fmean, median

from matplotlib.axes import Axes

from wolfling.lab.comparison import Comparison
from wolfling.lab.experiment import Outcome
from wolfling.lab.report import Estimate, Row, Section, draw_curves, panels
from wolfling.lab.report.tables import without_empty_columns
from wolfling.lab.runs import Run


def results_section(comparison: Comparison, title: str, text: str = "") -> Section:
    """Give each optimizer's test scores and costs, over its training and validation curves."""
    task, seeds = comparison.task, comparison.settings["seeds"]
    figure, (left, right) = panels(2)
    losses = {o.name: [(r.steps, r.losses) for r in o.converged] for o in comparison.outcomes}
    positive = all(min(ys) > 0 for curves in losses.values() for _, ys in curves)
    scale = "log" if positive and any(losses.values()) else "linear"
    draw_curves(left, losses, xlabel="step", ylabel="training loss", yscale=scale)
    draw_epochs(right, comparison, "validation", task.metric)
    rows = [_row(outcome, task.metric) for outcome in comparison.outcomes]
    method = (
        f"Test scores after {task.total_steps:,} steps; "
        + (f"mean ± standard deviation of {seeds} seeds." if seeds > 1 else "one seed.")
        + " Step times are the optimizer's alone."
    )
    paragraph = " ".join(filter(None, (text, task.note, method, comparison.reuse)))
    return Section(title, paragraph, without_empty_columns(rows), figure)


def draw_epochs(axes: Axes, comparison: Comparison, part: str, score: str) -> None:
    """Draw a score on the `"train"` or `"validation"` data against training time."""

    def curve(run: Run) -> tuple[list[float], list[float]]:
        times = list(accumulate(epoch["seconds"] for epoch in run.epochs))
        return times, [epoch[part][score] for epoch in run.epochs]

    curves = {outcome.name: list(map(curve, outcome.converged)) for outcome in comparison.outcomes}
    scale = "log" if score == "perplexity" and any(curves.values()) else "linear"
    draw_curves(axes, curves, xlabel="training time (s)", ylabel=f"{part} {score}", yscale=scale)


def _row(outcome: Outcome, metric: str) -> Row:
    runs = outcome.converged
    failures = len(outcome.runs) - len(runs)

    def mean(cost: Callable[[Run], float]) -> float | None:
        return fmean(map(cost, runs)) if runs else None

    return {
        "optimizer": outcome.name,
        "chosen": outcome.chosen,
        **{name: Estimate.of(r.test[name] for r in runs if r.test) for name in (metric, "loss")},
        "time (s)": mean(lambda run: run.seconds),
        "step (ms)": mean(lambda run: median(epoch["step_ms"] for epoch in run.epochs)),
        "state (bytes)": outcome.runs[0].state_bytes,
        "back end": "+".join(outcome.runs[0].backends),
        "diverged": f"{failures} of {len(outcome.runs)}" if failures else "",
    }

"""Tables and figures of a comparison."""

from collections.abc import Callable
from itertools import accumulate
from statistics import fmean, median

from matplotlib.axes import Axes

from wolfling.lab.comparison import Comparison, Outcome
from wolfling.lab.report import Estimate, Report, Row, Section, draw_curves, panels
from wolfling.lab.runs import Run


def report(comparison: Comparison) -> Report:
    """Present a comparison: its table and curves, then its search if it had one."""
    task = comparison.task
    sections = [results_section(comparison, task.name), *search_sections(comparison, "Search")]
    return Report(f"Compare {task.name}", comparison.settings, sections, comparison.outcomes)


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
    used = [heading for heading in rows[0] if any(row[heading] != "" for row in rows)]
    method = (
        f"Test scores after {task.epochs * len(task.train):,} steps; "
        + (f"mean ± standard deviation of {seeds} seeds." if seeds > 1 else "one seed.")
        + " Step times are the optimizer's alone."
    )
    table = [{heading: row[heading] for heading in used} for row in rows]
    return Section(title, " ".join(filter(None, (text, task.note, method))), table, figure)


def search_sections(comparison: Comparison, title: str) -> list[Section]:
    """List the validation score of every setting tried, if any options were searched."""
    metric = comparison.task.metric
    rows: list[Row] = [
        {
            "optimizer": outcome.name,
            "options": options,
            f"validation {metric}": run.epochs[-1]["validation"][metric] if run.test else None,
            "result": "diverged" if not run.test else "chosen" * (options == outcome.chosen),
        }
        for outcome in comparison.outcomes
        for options, run in outcome.search.items()
        if options
    ]
    return [Section(title, "Each setting was tried from seed 0.", rows)] if rows else []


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
        "time (s)": mean(lambda run: sum(epoch["seconds"] for epoch in run.epochs)),
        "step (ms)": mean(lambda run: median(epoch["step_ms"] for epoch in run.epochs)),
        "state (bytes)": outcome.runs[0].state_bytes,
        "back end": "+".join(outcome.runs[0].backends),
        "diverged": f"{failures} of {len(outcome.runs)}" if failures else "",
    }

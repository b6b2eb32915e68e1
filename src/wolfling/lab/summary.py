"""Tables and figures of a comparison."""

from collections.abc import Callable
from itertools import accumulate
from statistics import fmean, median

from matplotlib.axes import Axes

from wolfling.lab.comparison import Comparison
from wolfling.lab.experiment import Outcome
from wolfling.lab.report import Estimate, Report, Row, Section, close_up, draw_curves, panels
from wolfling.lab.report.tables import without_empty_columns
from wolfling.lab.runs import Run
from wolfling.lab.scores import error


def report(comparison: Comparison) -> Report:
    """Present a comparison: its table and curves, its search, and its times to a score."""
    task = comparison.task
    sections = [
        results_section(comparison, task.name),
        *search_sections(comparison, "Search"),
        *time_sections(comparison, "Time to the baseline's score"),
    ]
    title = f"Compare {task.name}"
    return Report(title, comparison.settings, sections, comparison.outcomes, verdict(comparison))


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


def search_sections(comparison: Comparison, title: str) -> list[Section]:
    """List the validation score of every setting tried, and plot it against the rate."""
    metric = comparison.task.metric
    rows: list[Row] = [
        {
            "optimizer": outcome.name,
            "options": label,
            f"validation {metric}": run.validation[metric] if run.validation else None,
            "result": _standing(outcome, label),
        }
        for outcome in comparison.outcomes
        for label, run in sorted(outcome.search.items(), key=lambda item: _rate(outcome, item[0]))
        if label
    ]
    curves = {outcome.name: _rate_curve(outcome, metric) for outcome in comparison.outcomes}
    figure = None
    if any(curves.values()):
        figure, [axes] = panels(1)
        draw_curves(axes, curves, xlabel="lr", ylabel=f"validation {metric}", xscale="log")
        close_up(axes, curves, best=max if metric == "accuracy" else min)
    return [Section(title, "Each setting was tried from seed 0.", rows, figure)] if rows else []


def time_sections(comparison: Comparison, title: str) -> list[Section]:
    """Give the shortest finished run with which each optimizer reaches the baseline's score."""
    if not (times := comparison.time_to_score):
        return []
    metric = comparison.task.metric

    def scores(runs: list[Run]) -> list[float]:
        return [run.validation[metric] for run in runs if run.validation]

    rows: list[Row] = [
        {
            "optimizer": name,
            "steps": budgets.enough,
            f"validation {metric}": Estimate.of(
                scores(budgets.runs[budgets.enough or comparison.task.total_steps])
            ),
            "time (s)": Estimate.of(budgets.seconds),
            "speed-up": times.speedup(name),
            "result": "" if budgets.enough else "not reached",
        }
        for name, budgets in times.budgets.items()
    ]
    curves = {}
    for name, budgets in times.budgets.items():
        whole = [runs for runs in budgets.runs.values() if len(scores(runs)) == len(runs)]
        seeds = zip(*whole, strict=True)
        curves[name] = [([run.seconds for run in runs], scores(list(runs))) for runs in seeds]
    figure, [axes] = panels(1)
    draw_curves(axes, curves, xlabel="time of a finished run (s)", ylabel=f"validation {metric}")
    axes.axhline(times.target, color="0.4", linestyle=":")
    text = (
        f"The target is {times.baseline}'s final validation {metric}, {Estimate(times.target)}. "
        "Each optimizer, the baseline too, was trained again at its chosen setting with the "
        "schedule shortened. A row gives its shortest such run that reaches the target on average."
    )
    return [Section(title, text, without_empty_columns(rows), figure)]


def verdict(comparison: Comparison) -> str:
    """Say in plain words which optimizer validated best, and which is soonest."""
    metric = comparison.task.metric
    finished = [o for o in comparison.outcomes if len(o.converged) == len(o.runs)]
    if not finished:
        return "Every optimizer diverged from at least one seed. Try lower rates."
    best = min(finished, key=lambda o: fmean(error(r.validation, metric)[0] for r in o.runs))
    score = Estimate.of(run.test[metric] for run in best.runs if run.test)
    setting = f" at {best.chosen}" if best.chosen else ""
    text = f"{best.name}{setting} validates best, and has a test {metric} of {score}."
    if times := comparison.time_to_score:
        soonest = max(times.budgets, key=lambda name: times.speedup(name) or 0)
        goal = f"{times.baseline}'s final score"
        if (times.speedup(soonest) or 0) < 1.05:
            return f"{text} No other optimizer reaches {goal} clearly sooner."
        text += f" {soonest} reaches {goal} {times.speedup(soonest):.1f} times as fast."
    return text


def _rate(outcome: Outcome, label: str) -> float:
    return outcome.tried[label].get("lr", 0)


def _along_the_rate(outcome: Outcome) -> list[str]:
    """Return the settings that differ from the chosen one in the rate alone, lowest first."""
    chosen = outcome.options
    if "lr" not in chosen:
        return []
    labels = [k for k, tried in outcome.tried.items() if {**tried, "lr": chosen["lr"]} == chosen]
    return sorted(labels, key=lambda label: _rate(outcome, label))


def _standing(outcome: Outcome, label: str) -> str:
    if outcome.search[label].test is None:
        return "diverged"
    if label != outcome.chosen:
        return ""
    line = _along_the_rate(outcome)
    return "chosen, at the edge" if line[1:] and label in (line[0], line[-1]) else "chosen"


def _rate_curve(outcome: Outcome, metric: str) -> list[tuple[list[float], list[float]]]:
    scores = {_rate(outcome, k): outcome.search[k].validation for k in _along_the_rate(outcome)}
    points = {rate: found[metric] for rate, found in scores.items() if found and rate > 0}
    return [(list(points), list(points.values()))] if points else []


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

"""The table and the plot of a search."""

from wolfling.lab.comparison import Comparison
from wolfling.lab.experiment import Outcome
from wolfling.lab.report import Row, Section, close_up, draw_curves, panels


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

"""A comparison of optimizers as a report."""

from wolfling.lab.comparison import Comparison
from wolfling.lab.report import Estimate, Report
from wolfling.lab.runs import mean_error
from wolfling.lab.summary.results import draw_epochs, results_section
from wolfling.lab.summary.search import search_sections
from wolfling.lab.summary.times import draw_times, time_sections

__all__ = [
    "draw_epochs",
    "draw_times",
    "report",
    "results_section",
    "search_sections",
    "time_sections",
    "verdict",
]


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


def verdict(comparison: Comparison) -> str:
    """Say in plain words which optimizer validated best, and which is soonest."""
    metric = comparison.task.metric
    finished = [o for o in comparison.outcomes if len(o.converged) == len(o.runs)]
    if not finished:
        return "Every optimizer diverged from at least one seed. Try lower rates."
    best = min(finished, key=lambda o: mean_error(o.runs, metric))
    score = Estimate.of(run.test[metric] for run in best.runs if run.test)
    setting = f" at {best.chosen}" if best.chosen else ""
    text = f"{best.name}{setting} validates best, and has a test {metric} of {score}."
    if times := comparison.time_to_score:
        soonest = max(times.lengths, key=lambda name: times.speedup(name) or 0)
        goal = f"{times.baseline}'s final score"
        if (times.speedup(soonest) or 0) < 1.05:
            return f"{text} No other optimizer reaches {goal} clearly sooner."
        text += f" {soonest} reaches {goal} {times.speedup(soonest):.1f} times as fast."
    return text

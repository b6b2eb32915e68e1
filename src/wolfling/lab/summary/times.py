"""The table and the plot of the time to the baseline's score."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from wolfling.lab.comparison import Comparison
from wolfling.lab.report import Estimate, Row, Section, draw_curves, panels
from wolfling.lab.report.tables import without_empty_columns
from wolfling.lab.runs import Run
from wolfling.lab.time_to_score import TimeToScore


def time_sections(comparison: Comparison, title: str) -> list[Section]:
    """Give the shortest finished run with which each optimizer reaches the baseline's score."""
    if not (times := comparison.time_to_score):
        return []
    metric = comparison.task.metric

    rows: list[Row] = [
        {
            "optimizer": name,
            "steps": lengths.enough,
            f"validation {metric}": Estimate.of(
                _scores(lengths.runs[lengths.enough or comparison.task.total_steps], metric)
            ),
            "time (s)": Estimate.of(lengths.seconds),
            "speed-up": times.speedup(name),
            "result": "" if lengths.enough else "not reached",
        }
        for name, lengths in times.lengths.items()
    ]
    figure, [axes] = panels(1)
    draw_times(axes, times, metric)
    text = (
        f"The target is {times.baseline}'s final validation {metric}, {Estimate(times.target)}. "
        "Each optimizer, the baseline too, was trained again at its chosen setting with the "
        "schedule shortened. A row gives its shortest such run that reaches the target on average."
    )
    return [Section(title, text, without_empty_columns(rows), figure)]


def draw_times(axes: Axes, times: TimeToScore, metric: str) -> None:
    """Draw the final score of each finished run against its time, and the target as a line."""
    curves = {}
    for name, lengths in times.lengths.items():
        converged = [runs for runs in lengths.runs.values() if all(run.test for run in runs)]
        seeds = zip(*converged, strict=True)
        curves[name] = [([run.seconds for run in runs], _scores(runs, metric)) for runs in seeds]
    draw_curves(axes, curves, xlabel="time of a finished run (s)", ylabel=f"validation {metric}")
    axes.axhline(times.target, color="0.4", linestyle=":")


def _scores(runs: Sequence[Run], metric: str) -> list[float]:
    return [run.validation[metric] for run in runs if run.validation]

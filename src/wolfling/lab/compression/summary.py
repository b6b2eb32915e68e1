"""The table and the picture of a study."""

from statistics import fmean

from matplotlib.figure import Figure

from wolfling.lab.compression.comparison import Compression, Point
from wolfling.lab.report import Estimate, Report, Row, Section, draw_curves, panels

_REMOVED = {"weight": "weights pruned", "filter": "filters pruned", "rank": "parameters removed"}


def report(study: Compression) -> Report:
    """Present a study: every method at every level, under dense Adam."""
    task, seeds, rates = study.task, study.settings["seeds"], study.settings["rates"]
    method = (
        f"Test scores after {task.total_steps:,} steps and a cut with no retraining; "
        + (f"mean ± standard deviation of {seeds} seeds." if seeds > 1 else "one seed.")
        + (
            f" Each rate is the best of {len(rates)} on validation data."
            if rates and rates[1:]
            else ""
        )
        + " Inference times are for one batch."
    )
    rows = [_row(study, point) for point in study.points]
    used = [heading for heading in rows[0] if any(row[heading] != "" for row in rows)]
    table = [{heading: row[heading] for heading in used} for row in rows]
    section = Section(task.name, f"{task.note} {method}".strip(), table, _figure(study))
    return Report(f"Compress {task.name} by {study.by}", study.settings, [section], study.points)


def _scores(study: Compression, point: Point) -> list[float]:
    return [cut.test[study.task.metric] for cut in point.seeds if cut]


def _percent(level: float) -> str:
    return f"{100 * level:g}%"


def _row(study: Compression, point: Point) -> Row:
    cuts = [cut for cut in point.seeds if cut]
    score, dense = (Estimate.of(_scores(study, p)) for p in (point, study.points[0]))
    failures = len(point.seeds) - len(cuts)
    return {
        "method": point.method,
        _REMOVED[study.by]: _percent(point.level),
        "lr": point.lr,
        study.task.metric: score,
        "against dense": score.mean - dense.mean if score and dense and point.level else None,
        "file (bytes)": round(fmean(cut.file_bytes for cut in cuts)) if cuts else None,
        "inference (ms)": min((cut.inference_ms for cut in cuts), default=None),
        "diverged": f"{failures} of {len(point.seeds)}" if failures else "",
    }


def _figure(study: Compression) -> Figure:
    """Plot the score against the level: all methods, then the best of them close up."""
    dense, *points = study.points
    levels = sorted({point.level for point in points})
    series = {point.method: [p for p in points if p.method == point.method] for point in points}
    series[dense.method] = [dense] * len(levels)
    curves = {
        name: [
            (range(len(levels)), scores)
            for scores in zip(*(_scores(study, point) for point in line), strict=False)
        ]
        for name, line in series.items()
    }
    first = (_row(study, point)["file (bytes)"] for point in points[: len(levels)])
    ticks = [
        _percent(level) + (f"\n{size / 1000:,.1f} kB" if isinstance(size, int) else "")
        for level, size in zip(levels, first, strict=True)
    ]
    figure, both = panels(2)
    for axes, title in zip(both, (study.task.name, "close up"), strict=True):
        labels = {"xlabel": _REMOVED[study.by], "ylabel": f"test {study.task.metric}"}
        draw_curves(axes, curves, title=title, **labels)
        axes.set_xticks(range(len(levels)), ticks)
    scores = [[y for _, ys in seeds for y in ys] for seeds in curves.values() if seeds]
    scores.sort(key=fmean, reverse=study.task.metric == "accuracy")
    if spread := Estimate.of(best := [y for line in scores[:3] for y in line]):
        margin = (spread.deviation or 1) / 4
        both[1].set_ylim(min(best) - margin, max(best) + margin)
    return figure

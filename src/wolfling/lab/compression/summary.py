"""The table and the pictures of a comparison of ways to compress."""

from statistics import fmean, median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wolfling.lab.compression.comparison import Compression, Point
from wolfling.lab.compression.measurement import Measurement
from wolfling.lab.report import Estimate, Report, Row, Section, close_up, draw_curves, panels
from wolfling.lab.report.tables import without_empty_columns
from wolfling.lab.scores import error

_REMOVED = {"weight": "weights pruned", "filter": "channels removed", "rank": "parameters removed"}
_TIMED = {"weight": "after wf.to_sparse", "filter": "after wf.shrink", "rank": "after wf.factorize"}


def report(compression: Compression) -> Report:
    """Present every method at every level, under the dense model."""
    task, by, seeds = compression.task, compression.by, compression.settings["seeds"]
    method = (
        f"Test scores after {task.total_steps:,} steps, with no retraining; "
        + (f"mean ± standard deviation of {seeds} seeds." if seeds > 1 else "one seed.")
        + f" Rates were chosen on validation data. Latency is for one batch, {_TIMED[by]}. The"
        " speed-up is over the dense layers in eager torch, timed in turns."
    )
    text = " ".join(filter(None, (task.note, method, compression.reuse)))
    rows = without_empty_columns([row(compression, point) for point in compression.points])
    return Report(
        f"Compress {task.name} by {by}",
        compression.settings,
        [Section(task.name, text, rows, _figure(compression))],
        compression.points,
        verdict(compression),
    )


def row(compression: Compression, point: Point) -> Row:
    """Summarize one method at one level over its seeds."""
    found = [measurement for measurement in point.seeds if measurement]
    score, dense = (Estimate.of(_scores(compression, p)) for p in (point, compression.points[0]))
    failures = len(point.seeds) - len(found)
    return {
        "method": point.method,
        _REMOVED[compression.by]: _percent(point.level),
        "of the whole model": f"{fmean(m.sparsity for m in found):.1%}" if found else None,
        "lr": point.lr,
        compression.task.metric: score,
        "against dense": score.mean - dense.mean if score and dense and point.level else None,
        "file (bytes)": round(fmean(m.file_bytes for m in found)) if found else None,
        "inference (ms)": median(m.inference_ms for m in found) if found else None,
        "speed-up": median(m.speedup for m in found) if found and point.level else None,
        "diverged": f"{failures} of {len(point.seeds)}" if failures else "",
    }


def verdict(compression: Compression) -> str:
    """Say in plain words what the best method keeps and saves at the deepest level."""
    metric, (dense, *points) = compression.task.metric, compression.points
    deepest = max(point.level for point in points)
    finished = [point for point in points if point.level == deepest and all(point.seeds)]
    if not (finished and all(dense.seeds)):
        return ""
    best = min(finished, key=lambda p: fmean(error(m.validation, metric)[0] for m in p.seeds if m))
    small, full = row(compression, best), row(compression, dense)
    return (
        f"With {_percent(deepest)} of the {_REMOVED[compression.by]}, {best.method} has a test "
        f"{metric} of {small[metric]}, against {full[metric]} for the dense model. Its file has "
        f"{small['file (bytes)']:,} bytes in place of {full['file (bytes)']:,}, and it runs "
        f"{small['speed-up']:.1f} times as fast."
    )


def _scores(compression: Compression, point: Point) -> list[float]:
    return [m.test[compression.task.metric] for m in point.seeds if m]


def _percent(level: float) -> str:
    return f"{100 * level:g}%"


def draw_latencies(axes: Axes, compression: Compression) -> None:
    """Draw each method's test score against its latency, with a point for each level."""
    metric = compression.task.metric
    curves = {
        name: [([m.inference_ms for m in seed], [m.test[metric] for m in seed]) for seed in seeds]
        for name, seeds in _lines(compression).items()
    }
    draw_curves(axes, curves, xlabel="latency of a batch (ms)", ylabel=f"test {metric}")
    axes.set_xlim(left=0)
    close_up(axes, curves, best=max if metric == "accuracy" else min)


def _figure(compression: Compression) -> Figure:
    """Plot the score against the level, and then the better scores against the latency."""
    metric, levels = compression.task.metric, compression.settings["levels"]
    curves = {
        name: [(range(len(levels)), [m.test[metric] for m in seed]) for seed in seeds]
        for name, seeds in _lines(compression).items()
    }
    figure, (left, right) = panels(2)
    draw_curves(left, curves, xlabel=_REMOVED[compression.by], ylabel=f"test {metric}")
    left.set_xticks(range(len(levels)), list(map(_percent, levels)))
    draw_latencies(right, compression)
    return figure


def _lines(compression: Compression) -> dict[str, list[tuple[Measurement, ...]]]:
    """For each method, and each seed that never diverged, give the measurement at every level."""
    dense, *points = compression.points
    lines = {point.method: [p for p in points if p.method == point.method] for point in points}
    lines[dense.method] = [dense] * len(compression.settings["levels"])
    return {
        name: [seed for seed in zip(*(point.seeds for point in line), strict=True) if all(seed)]
        for name, line in lines.items()
    }

"""Tables: lists of rows that map the same headings to cells."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds and their standard deviation, which a single seed does not have."""

    mean: float
    deviation: float | None = None

    @classmethod
    def of(cls, values: Iterable[float]) -> "Estimate | None":
        """Summarize the values, unless there are none or one is not finite."""
        values = list(values)
        if not values or not all(map(math.isfinite, values)):
            return None
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)

    def __str__(self) -> str:
        if not 1e-3 <= abs(self.mean) < 1e6:
            style = ".2g"
        else:
            style = f",.{min(4, max(0, 3 - math.floor(math.log10(abs(self.mean)))))}f"
        numbers = (self.mean, self.deviation)
        return " ± ".join(format(number, style) for number in numbers if number is not None)


Cell = str | int | float | Estimate | None
Row = Mapping[str, Cell]


def from_json(row: Mapping[str, Any]) -> Row:
    """Restore a row that was saved as JSON."""
    return {name: Estimate(**v) if isinstance(v, dict) else v for name, v in row.items()}


def display(cell: Cell) -> str:
    """Write a cell for people to read."""
    if isinstance(cell, float):
        return str(Estimate(cell))
    if isinstance(cell, int):
        return f"{cell:,}"
    return "–" if cell is None else str(cell)


def without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    """Drop the columns whose cells are all the empty string."""
    used = [heading for heading in rows[0] if any(row[heading] != "" for row in rows)]
    return [{heading: row[heading] for heading in used} for row in rows]


def text_columns(rows: Sequence[Row]) -> set[str]:
    """Return the headings of the columns that hold words, and so align left."""
    return {heading for row in rows for heading, cell in row.items() if isinstance(cell, str)}


def to_terminal(rows: Sequence[Row]) -> Table:
    """Lay a table out for rich."""
    words = text_columns(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        unit_below = Text(heading.replace(" (", "\n("))
        table.add_column(
            unit_below, justify="left" if heading in words else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(display(cell)) for cell in row.values()))
    return table


def to_csv(rows: Sequence[Row]) -> str:
    """Write a table at full precision, with each deviation in a column of its own."""
    estimated = {name for row in rows for name, cell in row.items() if isinstance(cell, Estimate)}
    lines: list[list[Cell]] = [[]]
    for name in rows[0]:
        lines[0] += [name, f"{name} sd"] if name in estimated else [name]
    for row in rows:
        lines.append([])
        for name, cell in row.items():
            pair = [cell.mean, cell.deviation] if isinstance(cell, Estimate) else [cell, None]
            lines[-1] += pair if name in estimated else pair[:1]
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, line) for line in lines)
    return text.getvalue()


def _inert(cell: Cell) -> Cell:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell

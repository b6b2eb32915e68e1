"""A report, and the files that it is saved as."""

import base64
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from wolfling.lab.report import tables
from wolfling.lab.report.environment import environment
from wolfling.lab.store import FORMAT, Settings, digest, read, write
from wolfling.lab.terminal import console

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)


@dataclass(frozen=True)
class Section:
    """A heading and a paragraph over a table, a figure or both."""

    title: str
    text: str = ""
    table: Sequence[tables.Row] = ()
    figure: Figure | None = None


@dataclass(frozen=True)
class Report:
    """Everything that one command found.

    Attributes:
        settings: What the results depend on. Other settings are saved in another folder.
        data: The raw measurements, as dataclasses or plain data. They go in the JSON only.
        verdict: The answer in a sentence or two.
    """

    title: str
    settings: Settings
    sections: Sequence[Section]
    data: Any = None
    verdict: str = ""

    @classmethod
    def load(cls, path: Path | str) -> "Report":
        """Read a report's tables and data from its folder, or from its `results.json`."""

        def parse(results: dict[str, Any]) -> Report:
            sections = [
                Section(title, table=list(map(tables.from_json, rows)))
                for title, rows in results["tables"].items()
            ]
            return cls(results["title"], results["settings"], sections, results["data"])

        file = Path(path, "results.json") if Path(path).is_dir() else Path(path)
        return read(file, parse, "Repeat the command that wrote it.")

    def show(self) -> None:
        """Print the tables."""
        for section in self.sections:
            if section.table:
                console.print(section.title, style="bold")
                console.print(section.text, style="dim")
                console.print(tables.to_terminal(section.table))

    def save(self, out: Path | str) -> Path:
        """Write the page, JSON, CSV and PNG files in a folder under `out`; return the page."""
        folder = Path(out) / f"{_slug(self.title)}-{digest(self.settings)}"
        images = []
        for number, section in enumerate(self.sections, 1):
            stem = folder / f"{number}-{_slug(section.title)}"
            if section.table:
                write(stem.with_suffix(".csv"), tables.to_csv(section.table))
            images.append(section.figure and _save_png(section.figure, stem.with_suffix(".png")))
        context = {"settings": self.settings, "environment": environment()}
        results = {
            "format": FORMAT,
            "title": self.title,
            **context,
            "tables": {section.title: section.table for section in self.sections if section.table},
            "data": self.data,
        }
        write(folder / "results.json", _json(results))
        page = _TEMPLATES.get_template("page.html").render(
            title=self.title,
            verdict=self.verdict,
            sections=zip(self.sections, images, strict=True),
            environment=context["environment"],
            settings=_json(self.settings),
            tables=tables,
        )
        write(folder / "report.html", page)
        return folder / "report.html"

    def publish(self, out: Path | str) -> None:
        """End a command: save the report, print its tables and say where the page is."""
        page = self.save(out)
        self.show()
        if self.verdict:
            console.print(self.verdict, soft_wrap=True)
        console.print(f"Report: {page}", soft_wrap=True)


def _save_png(figure: Figure, path: Path) -> str:
    """Save a figure, and return it in base64 for the page."""
    png = io.BytesIO()
    figure.savefig(png, format="png")
    write(path, png.getvalue())
    return base64.b64encode(png.getvalue()).decode()


def _json(value: Any) -> str:
    def plain(item: Any) -> Any:
        return asdict(item) if is_dataclass(item) and not isinstance(item, type) else repr(item)

    return json.dumps(value, indent=1, ensure_ascii=False, default=plain)


def _slug(title: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:60] or "report"

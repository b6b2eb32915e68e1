"""What every reproduction does: gather sections into a report, reusing finished work."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from wolfling.lab.comparison import Comparison, compare
from wolfling.lab.contenders import Contender
from wolfling.lab.report import Report, Section
from wolfling.lab.store import Store
from wolfling.lab.summary import results_section, search_sections, time_sections
from wolfling.lab.task import Task

WEIGHT_DECAY = 0.1
ADAMW = Contender("AdamW", torch.optim.AdamW, {"weight_decay": WEIGHT_DECAY, "fused": True})
"""The baseline of the studies of Muon, sparsity and channels, which so share its runs."""


@dataclass
class Study:
    """A report in the making."""

    title: str
    seeds: int
    out: Path
    device: str = "cpu"
    sections: list[Section] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def store(self) -> Store:
        """Keeps the results that are not training runs."""
        return Store(self.out)

    def compare(
        self,
        task: Task,
        contenders: Sequence[Contender],
        text: str,
        *,
        baseline: str | None = None,
        seeds: int | None = None,
    ) -> Comparison:
        """Run a comparison, and add its results under the task's name."""
        seeds = seeds or self.seeds
        comparison = compare(
            task, contenders, baseline=baseline, seeds=seeds, out=self.out, device=self.device
        )
        self.sections.append(results_section(comparison, task.name, text))
        self.sections += search_sections(comparison, f"{task.name}: search")
        self.sections += time_sections(comparison, f"{task.name}: time to the baseline's score")
        self.settings[task.name] = comparison.settings
        self.data[task.name] = comparison.outcomes
        return comparison

    def publish(self) -> None:
        """Save and print the report."""
        report = Report(self.title, self.settings, self.sections, self.data, self.store.reuse)
        report.publish(self.out)

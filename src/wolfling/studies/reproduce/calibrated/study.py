"""How much of a trained model do `prune(data=...)` and `distill` keep, against their rivals?"""

import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import islice

import torch
from safetensors.torch import save_model
from torch import Tensor, nn

import wolfling as wf
from wolfling.lab.data import Location
from wolfling.lab.errors import check_names
from wolfling.lab.report import Estimate, Row, Section
from wolfling.lab.scores import Tally
from wolfling.model.copies import working_copy
from wolfling.studies.reproduce.calibrated.rivals import RIVALS, Calibration
from wolfling.studies.reproduce.calibrated.teachers import RECIPES, train, trained
from wolfling.studies.reproduce.study import Study

LEVELS = (0.5, 0.7)
BLOCKS = 0.8

Figures = dict[str, float]


class Subject:
    """A task's trained model, and the measurements of the models that are made from it."""

    def __init__(self, study: Study, where: Location, name: str) -> None:
        self.study, self.recipe = study, RECIPES[name]
        self.task = self.recipe.task(where)
        self.model = trained(self.task, study.out / "teachers")
        layers = [layer for layer in self.model.modules() if isinstance(layer, nn.Embedding)]
        self.spared = [*layers, *map(self.model.get_submodule, self.recipe.spared)]

    def prune(self, level: float, seed: int, **options: object) -> nn.Module:
        prune = partial(wf.prune, data=self.task.train, exclude=self.spared, seed=seed)
        return prune(self.model, level, **options)  # type: ignore[arg-type]

    def distill(self, student: nn.Module, seed: int) -> nn.Module:
        epochs, lr = self.recipe.extra_epochs, self.recipe.distilling_lr
        return wf.distill(student, self.model, self.task.train, epochs=epochs, lr=lr, seed=seed)

    def row(self, method: str, make: Callable[[int], nn.Module], seeds: int) -> Row:
        """Make a model from each seed, and summarize the figures."""
        runs = [self.figures(method, make, seed) for seed in range(seeds)]
        estimates = {key: Estimate.of(run[key] for run in runs) for key in runs[0]}
        return {"method": method, "seeds": seeds, **estimates}

    def figures(self, method: str, make: Callable[[int], nn.Module], seed: int) -> Figures:
        settings = {"task": self.task.name, "data": self.task.note, "method": method, "seed": seed}

        def measure() -> Figures:
            start = time.process_time()
            model = make(seed)
            seconds = time.process_time() - start
            if "distilled" in method:
                save_model(model, str(self.study.store.path(settings, ".safetensors")))
            return self._score(model) | {"processor seconds": seconds}

        return self.study.store.remember(settings, measure, dict)

    @cached_property
    @torch.no_grad()
    def _expected(self) -> list[Tensor]:
        return [self.model(inputs).log_softmax(1) for inputs, _ in self.task.test]

    @torch.no_grad()
    def _score(self, model: nn.Module) -> Figures:
        tally, divergence = Tally(self.task), 0.0
        for (inputs, targets), expected in zip(self.task.test, self._expected, strict=True):
            found = expected if model is self.model else model(inputs).log_softmax(1)
            tally.add(self.task.loss(found, targets), found, targets)
            divergence += float((expected.exp() * (expected - found)).sum())
        kept = sum(int(weight.count_nonzero()) for weight in model.parameters() if weight.ndim > 1)
        tables = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
        kept -= sum(int(table.weight.count_nonzero()) for table in tables)
        return tally.scores() | {"KL from dense": divergence / tally.count, "weights": kept}


def run_pretrained(
    study: Study, where: Location, names: Sequence[str], one_shot: bool, distilled: bool
) -> None:
    """Add a section for each of the named tasks and each part of the study."""
    check_names("task", names, RECIPES)
    study.settings |= {"tasks": list(names), "one shot": one_shot, "distilled": distilled}
    for name in names:
        subject = Subject(study, where, name)
        if one_shot:
            study.sections.append(_one_shot(subject, study.seeds))
        if distilled and subject.recipe.extra_epochs:
            study.sections.append(_distilled(subject, study.seeds))


def _one_shot(subject: Subject, seeds: int) -> Section:
    @cache
    def calibration(seed: int) -> Calibration:
        return Calibration(subject.model, subject.task.train, subject.spared, seed)

    def by_rival(name: str, level: float, seed: int) -> nn.Module:
        return calibration(seed).prune(RIVALS[name], level)

    rows = [subject.row("dense", lambda _: subject.model, 1)]
    for level in LEVELS:
        by_magnitude = partial(
            subject.prune, level, refit=False, data=islice(subject.task.train, 10)
        )
        rows.append(subject.row(f"{level:.0%}, by magnitude", by_magnitude, 1))
        for name in RIVALS:
            rows.append(subject.row(f"{level:.0%}, {name}", partial(by_rival, name, level), seeds))
        rows.append(subject.row(f"{level:.0%}, prune", partial(subject.prune, level), seeds))
    text = f"Each seed draws another sample, for one dense model. {subject.task.note}"
    return Section(f"{subject.task.name}: one shot", text, rows)


def _distilled(subject: Subject, seeds: int) -> Section:
    task, recipe = subject.task, subject.recipe

    def longer(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        train(model := working_copy(subject.model), task, recipe.lr, recipe.extra_epochs)
        return model

    def in_blocks(seed: int) -> nn.Module:
        return subject.distill(subject.prune(BLOCKS, seed, by="block"), seed)

    def shrunk(seed: int) -> nn.Module:
        example = next(iter(task.test))[0][:2]
        channels = wf.channels(subject.model, example)
        pruned = wf.prune(subject.model, recipe.channels, by=channels, data=task.train, seed=seed)
        return subject.distill(wf.shrink(pruned, example), seed)

    rows = [
        subject.row("dense", lambda _: subject.model, 1),
        subject.row(f"{BLOCKS:.0%} of blocks, distilled", in_blocks, seeds),
        subject.row("dense, with the extra epochs on the labels", longer, seeds),
        subject.row(f"{recipe.channels:.0%} of channels, shrunk and distilled", shrunk, seeds),
    ]
    text = f"{recipe.extra_epochs} epochs follow the pruning. The time is that of both."
    return Section(f"{task.name}: distilled", text, rows)

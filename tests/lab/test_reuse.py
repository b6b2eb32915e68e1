"""A stored run is reused for the same code and data, and for nothing else."""

import importlib
import json
import os
import shutil
import sys
import threading
from collections import OrderedDict, deque
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import python
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wolfling.lab import Contender, compare
from wolfling.lab import fingerprint as fingerprints
from wolfling.lab.errors import InputError
from wolfling.lab.fingerprint import fingerprint
from wolfling.lab.report import Estimate, Report
from wolfling.lab.runs import Run
from wolfling.lab.store import digest, read
from wolfling.lab.summary import report
from wolfling.lab.training import Training

ADAM = "torch.optim.Adam(lr=0.03)"
FORMAT_1 = Path(__file__).with_name("format-1")


def numbers(comparison):
    return [(run.losses, run.test) for outcome in comparison.outcomes for run in outcome.runs]


def normed(momentum=0.1, frozen=False):
    first = nn.Linear(4, 8).requires_grad_(not frozen)
    return nn.Sequential(first, nn.BatchNorm1d(8, momentum=momentum), nn.Linear(8, 2))


def late_labels(toy):
    inputs, labels = toy.test.dataset.tensors
    return DataLoader(TensorDataset(inputs, torch.cat([labels[:-1], 1 - labels[-1:]])), 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda toy: {"epochs": 2},
        lambda toy: {"max_steps": 7},
        lambda toy: {"clip": 0.01},
        lambda toy: {"schedule": lambda step, total: (1 - step / total) * (1 + (step == 7))},
        lambda toy: {"loss": lambda outputs, labels: 2 * toy.loss(outputs, labels)},
        lambda toy: {"model": partial(normed, frozen=True)},
        lambda toy: {"model": partial(normed, momentum=0.001)},
        lambda toy: {"test": late_labels(toy)},
    ],
)
def test_a_changed_task_is_neither_reused_nor_written_over(toy, tmp_path, change):
    task = replace(toy, model=normed, test=DataLoader(toy.test.dataset, 2))
    first = compare(task, ADAM, seeds=1, out=tmp_path)
    second = compare(replace(task, **change(toy)), ADAM, seeds=1, out=tmp_path)
    assert numbers(second) != numbers(first)
    assert first.reuse == second.reuse == ""
    assert compare(task, ADAM, seeds=1, out=tmp_path).outcomes == first.outcomes


def test_reuse_is_announced(toy, tmp_path, capsys):
    compare(toy, ADAM, seeds=1, out=tmp_path)
    assert "Reused" not in capsys.readouterr().err
    again = compare(toy, ADAM, seeds=3, out=tmp_path)
    assert "Reused 1 of 3 runs" in capsys.readouterr().err
    assert "Reused 1 of 3 runs" in report(again).sections[0].text


def test_data_that_a_loader_reads_from_disk_counts(toy, tmp_path):
    class OnDisk:
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return torch.ones(4), int((tmp_path / "labels").read_text()[row])

    task, scores = replace(toy, test=DataLoader(OnDisk(), 2)), set()
    for labels in ("0" * 40, "0" * 39 + "1"):
        (tmp_path / "labels").write_text(labels)
        scores.add(compare(task, ADAM, seeds=1, out=tmp_path).outcomes[0].runs[0].test["accuracy"])
    assert len(scores) == 2


@pytest.mark.parametrize(
    "source",
    [
        "def scale(): return SIZE",
        "import functools\nsize = functools.cache(lambda: SIZE)\ndef scale(): return size()",
        "class A:\n @classmethod\n def size(cls): return SIZE\ndef scale(): return A.size()",
        "def scale():\n import sizes\n return sizes.size()",
        "import sizes\ndef scale(): return getattr(sizes, 'si' + 'ze')()",
    ],
)
def test_an_edit_to_an_optimizers_code_counts(toy, tmp_path, monkeypatch, source):
    optimizer = """
import torch
class Late(torch.optim.SGD):
    def step(self):
        self.steps = getattr(self, "steps", 0) + 1
        for _ in range(scale() if self.steps > 5 else 1):
            super().step()
"""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for size in "12":
        (tmp_path / "sizes.py").write_text(f"def size(): return {size}")
        (tmp_path / "late.py").write_text(source.replace("SIZE", size) + optimizer)
        importlib.invalidate_caches()
        contender = Contender("late", importlib.import_module("late").Late, {"lr": 0.1})
        found.append(numbers(compare(toy, [contender], seeds=1, out=tmp_path)))
        for name in ("late", "sizes"):
            sys.modules.pop(name, None)
    assert found[0] != found[1]


def test_a_folder_that_is_named_like_a_librarys_is_still_the_users():
    def function(size):
        path = f"{Path(fingerprints.__file__).parents[1]}_experiments/model.py"
        return eval(compile(f"lambda: {size}", path, "eval"), {})

    assert fingerprint(function(1)) != fingerprint(function(2))


@pytest.mark.parametrize("source", ["from sizes import size as f", "def f(): import sizes"])
def test_a_library_that_is_installed_again_counts(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprints, "_LIBRARIES", (str(tmp_path), *fingerprints._LIBRARIES))
    (file := tmp_path / "sizes.py").write_text("def size(): return 1")
    found = set()
    for installed in (1e9, 2e9):
        os.utime(file, (installed, installed))
        fingerprints._installation.cache_clear()
        exec(source, namespace := {})
        found.add(fingerprint(namespace["f"]))
    sys.modules.pop("sizes", None)
    assert len(found) == 2


def test_runs_with_and_without_kernels_are_kept_apart(monkeypatch):
    before = digest({})
    monkeypatch.setenv("WOLFLING_DISABLE", os.environ.get("WOLFLING_DISABLE", "") + " kernels")
    assert digest({}) != before


def test_fingerprints_tell_values_apart_and_agree_on_copies():
    def values():
        loop = []
        loop.append(loop)
        containers = [[1], (1,), {1}, {1: 1}, [[1], 2], [[1, 2]], deque([1]), deque([2]), loop]
        tensors = [torch.ones(2), torch.ones(1, 2), torch.ones(2).int(), torch.eye(2).to_sparse()]
        arrays = [np.ones(2), np.zeros(2), np.array(["a"]), np.array([{1: 2}]), np.ones((0, 2))]
        code = [torch.relu, torch.tanh, nn.GELU(), nn.GELU("tanh"), cache(lambda: 1), normed]
        rest = [1, 1.0, True, "1", b"1", OrderedDict(a=1), OrderedDict(a=2), threading.Lock()]
        return [*containers, *tensors, torch.ones(0, 2), *arrays, *code, *rest]

    prints = list(map(fingerprint, values()))
    assert len(set(prints)) == len(prints)
    assert list(map(fingerprint, values())) == prints


def test_another_process_gets_the_same_fingerprint(monkeypatch):
    code = """
from wolfling.lab.fingerprint import fingerprint
import torch, zoo
torch.manual_seed(0)
print(fingerprint({"a", "b", "c"}, torch.nn.TransformerEncoderLayer(4, 2, 4), lambda: zoo))
"""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert python(code) == python(code)


@pytest.fixture
def interrupt(monkeypatch):
    """Stop a comparison at its 33rd step, which is in the third epoch of its second run."""
    monkeypatch.setattr("wolfling.lab.runs.CHECKPOINT_SECONDS", 0)
    steps, step = [], Training._step

    def counted(*arguments):
        steps.append(1)
        if len(steps) == 33:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Training, "_step", counted)

    def interrupt(task, out):
        with pytest.raises(KeyboardInterrupt):
            compare(task, ADAM, seeds=2, out=out)
        return steps

    return interrupt


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_an_interrupted_run_continues_to_the_same_numbers(toy, tmp_path, interrupt, generator):
    task = replace(toy, train=DataLoader(toy.train.dataset, 16, True, generator=generator))
    steps = interrupt(task, tmp_path)
    resumed = compare(task, ADAM, seeds=2, out=tmp_path)
    assert len(steps) == 33 + 10
    assert numbers(resumed) == numbers(compare(task, ADAM, seeds=2, out=tmp_path / "whole"))
    assert {path.suffix for path in (tmp_path / "runs").iterdir()} == {".json"}


@pytest.mark.parametrize("suffix", [".pt", ".json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-40],
        lambda _: b"",
        lambda data: data.replace(b"test", b"text").replace(b"losses", b"lasses"),
    ],
)
def test_a_damaged_file_is_named(toy, tmp_path, interrupt, suffix, damage):
    interrupt(toy, tmp_path)
    [path] = (tmp_path / "runs").glob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"{path.name} is .*damaged\. Delete it"):
        compare(toy, ADAM, seeds=2, out=tmp_path)


def test_format_1_results_open_whole_and_are_left_alone(toy, tmp_path):
    for folder in FORMAT_1.glob("comp*"):
        stored, loaded = json.loads((folder / "results.json").read_bytes()), Report.load(folder)
        assert (loaded.settings, loaded.data) == (stored["settings"], stored["data"])
        assert isinstance(loaded.sections[0].table[0]["accuracy"], Estimate)
        copy = loaded.save(tmp_path / "copies").with_name("results.json")
        assert json.loads(copy.read_bytes())["tables"] == stored["tables"]
    records = [read(path, lambda record: record["result"], "") for path in FORMAT_1.glob("runs/*")]
    runs = [Run(**record) for record in records if isinstance(record, dict)]
    assert sorted(run.seed for run in runs) == [0, 0, 1]

    out = shutil.copytree(FORMAT_1, tmp_path / "old")
    before = {path: path.read_bytes() for path in out.rglob("*.json")}
    report(compare(toy, ADAM, seeds=1, out=out)).publish(out)
    assert {path: path.read_bytes() for path in before} == before

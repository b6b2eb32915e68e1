"""`wolfling bench`. No test here judges a time: those that check arithmetic make their times up."""

import sys
from functools import partial

import pytest
import torch
from support import needs_kernels, parameters
from torch import nn

from wolfling import jit
from wolfling.lab.errors import InputError
from wolfling.studies.bench import (
    inference_cases,
    inference_suite,
    loop_suite,
    matchups,
    memory,
    shapes,
    tables,
)
from wolfling.studies.bench.command import bench


@pytest.fixture
def made_up_times(monkeypatch):
    """Run each trial once. The n-th of a table then takes 1/n seconds in every round."""

    def interleave(trials, rounds):
        assert all(trial() > 0 for trial in trials)
        return [[1 / number] * rounds for number in range(1, len(trials) + 1)]

    monkeypatch.setattr(tables, "interleave", interleave)


@pytest.mark.parametrize("where", [[], ["--in-loop"]])
def test_the_table_has_ratios_and_bytes(results, tmp_path, made_up_times, where):
    options = ["--models", "lenet5", "--only", "GSAdam", "--rounds", "2", *where]
    [rows] = results("bench", *options, out=tmp_path)["tables"].values()
    ours, *_, peer, _ = rows
    assert ours["speed / fastest peer"]["mean"] == pytest.approx(1 / 4)
    assert peer["speed / fused Adam"]["mean"] == pytest.approx(4 / 5)
    assert [round(row["state, bytes / weight"]) for row in rows] == [12, 6, 3, 12, 8]
    assert ours["peak, bytes / weight"] == ours["state, bytes / weight"] or not jit.available()
    assert peer["peak, bytes / weight"] > peer["state, bytes / weight"]


def test_each_trial_keeps_its_own_times_whatever_the_order():
    times = tables.time_in_turns({"slow": lambda: 2.0, "quick": lambda: 1.0}, 3)
    assert times == {"slow": [2] * 3, "quick": [1] * 3}
    assert tables.fastest(times, times) == "quick"


def test_a_ratio_pairs_the_rounds_and_ignores_an_interrupted_one():
    ratio = tables.speedup(own=[1, 2, 100, 4, 1], yardstick=[3, 6, 3, 12, 3])
    assert (ratio.mean, ratio.deviation) == (3, 0)


@pytest.mark.parametrize("suite", matchups.SUITES.values())
def test_every_contender_moves_the_weights(suite):
    for matchup in suite().values():
        for contender in (one for one in (*matchup.ours, *matchup.peers) if "8" not in one.name):
            (x,) = parameters((40, 40))
            x.grad = torch.randn(40, 40)
            matchups.build(contender, [x]).step()
            assert not torch.equal(x, *parameters((40, 40))), contender.name


SLOW_TO_BUILD = ("First step", "Scheduled groups", "Sparse embedding, Adagrad")


@pytest.mark.parametrize("title", [one for one in loop_suite.CASES if one not in SLOW_TO_BUILD])
def test_a_loop_gives_wolfling_and_torchs_fastest_path_the_same_work(title):
    case, weights = loop_suite.CASES[title], []

    def make(contender, params):
        optimizer = matchups.build(contender, params)
        weights.append(optimizer.param_groups[0]["params"])
        return optimizer

    ours, *_, theirs = case.contenders()
    for contender in (ours, theirs):
        torch.manual_seed(0)
        steps = case.loop(partial(make, contender))
        for _ in range(2):
            next(steps)()
    assert max((x - y).abs().mean() for x, y in zip(*weights, strict=True) if x.dim() > 1) < 1e-6


def test_a_loop_is_compared_with_torchs_fastest_path(results, tmp_path, made_up_times):
    options = ["--suite", "loops", "--only", "Replaced", "--rounds", "2"]
    [rows] = results("bench", *options, out=tmp_path)["tables"].values()
    assert [row["speed / torch's fastest"]["mean"] for row in rows] == [0.25, 0.5, 0.75, 1]


def test_every_runtime_computes_the_same_layer(monkeypatch, made_up_times):
    layer = inference_cases.pruned(nn.Conv2d(4, 6, 3, 2, 1).eval(), 70)
    x = torch.randn(2, 4, 7, 7)
    fp32, int8 = (
        torch.from_numpy(run()[0]) for run in inference_suite._onnx_peers(layer, x).values()
    )
    csr = inference_suite._with_csr(layer, x)().view(6, 2, 4, 4).transpose(0, 1)
    for found, tolerance in ((fp32, 1e-6), (csr, 1e-6), (int8, 0.2)):
        assert (found - layer(x)).norm() < tolerance * found.norm()

    _, (row, mean) = inference_suite.compare_layers({"small": lambda: (layer, x)}, 2)
    # The order is torch, ONNX Runtime's two, 70%, 90%, its CSR, 95%, its CSR.
    assert [row[key].mean for key in ("int8", "90%", "95% / CSR")] == pytest.approx(
        [1.5, 2.5, 7 / 8]
    )
    assert mean["90%"].mean == pytest.approx(2.5)


def test_the_shapes_are_those_of_the_published_networks():
    found = [shapes.shapes_of(name) for name in ("lenet5", "densenet121", "resnet34")]
    assert list(map(len, found)) == [10, 362, 110]
    assert [sum(map(torch.Size.numel, one)) for one in found] == [44_426, 6_956_298, 21_282_122]


@pytest.mark.skipif(sys.platform == "win32", reason="It reads the peak from getrusage.")
@needs_kernels
def test_the_compiler_costs_a_small_model_memory_and_a_large_one_saves_it():
    first, *_, last = memory.ways().items()
    _, (peer, ours) = memory.compare(dict([first, last]), widths=(16, 1024))
    assert ours["small model, MB"] > peer["small model, MB"] + 10
    assert ours["large model, MB"] < 0.8 * peer["large model, MB"]
    assert 1 < ours["saves memory from, M weights"] < 20


def test_memory_is_saved_from_where_the_lines_cross():
    sizes, peer = [10**6, 11 * 10**6], [20, 120]
    found = [memory.break_even(sizes, own, peer) for own in ([50, 50], [10, 50], [50, 150])]
    assert found == [4, 0, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "vgg"}, "takes some of"),
        ({"only": "Lion"}, "no table"),
        ({"suite": "loops", "only": "Lion"}, "Random half"),
        ({"device": "x"}, "'x'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        bench(**options)

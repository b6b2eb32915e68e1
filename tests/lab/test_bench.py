"""`wolfling bench`. No test here judges a time."""

import pytest
import torch
from support import parameters

from wolfling.lab.bench import entrants, memory, shapes
from wolfling.lab.bench.command import bench
from wolfling.lab.errors import InputError
from wolfling.lab.timing import interleave


@pytest.mark.parametrize("where", [[], ["--in-loop"]])
def test_the_table_has_ratios_and_bytes(results, tmp_path, where):
    options = ["--models", "lenet5", "--only", "GSAdam", "--rounds", "2", *where]
    [rows] = results("bench", *options, out=tmp_path)["tables"].values()
    ours, *_, peer, yardstick = rows
    assert peer["speed / fastest peer"]["mean"] == yardstick["speed / fused Adam"]["mean"] == 1
    assert [round(row["state, bytes / weight"]) for row in rows] == [12, 6, 3, 12, 8]
    assert ours["peak, bytes / weight"] == ours["state, bytes / weight"]
    assert peer["peak, bytes / weight"] > peer["state, bytes / weight"]


@pytest.mark.parametrize("suite", entrants.SUITES.values())
def test_every_entrant_moves_the_weights(suite):
    for heat in suite().values():
        for entrant in (one for one in heat if not one.compiled and "8" not in one.name):
            (x,) = parameters((40, 40))
            x.grad = torch.randn(40, 40)
            entrant.build([x]).step()
            assert not torch.equal(x, *parameters((40, 40))), entrant.name


def test_the_shapes_are_those_of_the_published_networks():
    found = [shapes.shapes_of(name) for name in ("lenet5", "densenet121", "resnet34")]
    assert list(map(len, found)) == [10, 362, 110]
    assert [sum(map(torch.Size.numel, one)) for one in found] == [44_426, 6_956_298, 21_282_122]


def test_each_round_times_every_trial():
    assert interleave([lambda: 1.0, lambda: 2.0], 3) == [[1] * 3, [2] * 3]


def test_small_state_and_early_steps_lower_a_processs_peak():
    peaks = {row["optimizer"]: row["peak MB"] for row in memory.memory_section(width=768).table}
    assert peaks["Adam, int8 state, step_in_backward"] < 0.75 * peaks["Adam, fp32 state"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "vgg"}, "takes some of"),
        ({"only": "Lion"}, "no table"),
        ({"device": "x"}, "'x'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        bench(**options)

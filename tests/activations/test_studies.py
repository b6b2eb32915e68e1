"""The benchmark and the study of compressed activations, at a small size."""

import sys

import pytest
from support import noise
from torch import nn

from wolfling import lab
from wolfling.studies.bench import fine_tuning
from wolfling.studies.reproduce import activations
from wolfling.studies.reproduce.study import Study


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_benchmark_sees_a_lower_peak():
    sizes = {"hidden_size": 32, "intermediate_size": 512, "num_attention_heads": 4}
    options = {**sizes, "num_hidden_layers": 8, "vocab_size": 100}
    case = fine_tuning.CASES["MiniLM"]._replace(options=options, shape=(64, 64))
    ways = {"torch": fine_tuning.Way(), "small": fine_tuning.Way(small_state=True, bits=4)}
    _, (plain, small) = fine_tuning.compare(case, ways, rounds=2)
    assert plain["peak, MB"] > 8 * 2 * 64 * 64 * 512 * 4 / 1e6  # What its GELUs alone save.
    assert small["% of torch's"] < 80


def test_the_study_trains_each_way(tmp_path):
    inputs = noise((640, 8), 0)
    batches = lab.Batches(inputs, (inputs[:, 0] > 0).long(), size=32)

    def model():
        return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))

    task = lab.Task(lambda: activations.Autocast(model), batches, batches, batches, epochs=2)
    activations.compare_memory(study := Study("Memory", 1, tmp_path), task, lr=0.01)
    rows = study.sections[0].table
    assert len(rows) == 2
    assert all(row["accuracy"].mean > 90 for row in rows)

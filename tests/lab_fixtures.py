"""A tiny task, tiny data sets in the public formats, and a way to run commands."""

import gzip
import json
import struct

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

from wolfling.cli import app
from wolfling.lab import Task


@pytest.fixture
def toy():
    """Two classes on either side of a plane, behind a real DataLoader and a model with dropout."""
    inputs = torch.randn(160, 4, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(1) > 0).long()
    train, validation, test = (
        DataLoader(TensorDataset(x, y), batch_size=16, shuffle=len(x) > 40)
        for x, y in zip(inputs.split([80, 40, 40]), labels.split([80, 40, 40]), strict=True)
    )

    def model():
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 2))

    return Task(model, train, validation, test, epochs=4, name="toy")


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(256, size=(40, 3, 32, 32), dtype=np.uint8)


@pytest.fixture
def files(pixels):
    """The contents of every file of each data set. Image i has label i mod 10."""
    labels = np.arange(40, dtype=np.uint8) % 10
    mnist = {}
    for part, rows in (("train", slice(32)), ("t10k", slice(32, 40))):
        images, count = pixels[rows, 0, :28, :28], len(labels[rows])
        idx3 = struct.pack(">4I", 2051, count, 28, 28) + images.tobytes()
        idx1 = struct.pack(">2I", 2049, count) + labels[rows].tobytes()
        mnist[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(idx3)
        mnist[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(idx1)
    records = [
        bytes([label]) + image.tobytes() for label, image in zip(labels, pixels, strict=True)
    ]
    names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    cifar = {name: b"".join(records[6 * n : 6 * n + 6]) for n, name in enumerate(names)}
    ptb = {
        "ptb.train.txt": b" the cat saw the dog \n the dog ran \n" * 20,
        "ptb.valid.txt": b" the cat ran \n" * 20,
        "ptb.test.txt": b" the dog saw \n" * 20,
    }
    return {"mnist": mnist, "cifar10": cifar, "ptb": ptb}


@pytest.fixture
def write(tmp_path):
    """Write files in a folder under ``tmp_path``, and return that folder."""

    def write(contents, folder=""):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, data in contents.items():
            (tmp_path / folder / name).write_bytes(data)
        return tmp_path / folder

    return write


@pytest.fixture
def results():
    """Run a command, and return the JSON that it saves."""

    def results(*arguments, out):
        words = [*map(str, arguments), "--out", str(out)]
        outcome = CliRunner().invoke(app, words, catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        [path] = out.glob("*/results.json")
        return json.loads(path.read_bytes())

    return results

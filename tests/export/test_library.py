"""The folder, its Python package and its C interface."""

import ctypes
import os
import platform
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from exported import Formulas, assert_like_torch, thinned
from torch import nn
from torch.export import Dim

from wolfling.export import ExportError, export

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_export.c"
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def needs(*programs):
    is_missing = not all(map(shutil.which, programs)) or platform.machine() != "x86_64"
    return pytest.mark.skipif(is_missing, reason=f"needs x86-64, and {' and '.join(programs)}")


def load(folder, threads=1):
    return runpy.run_path(str(folder / "__init__.py"))["Model"](threads)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """A model of tokens, large enough for threads, and the folder of its export."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(90, 64), nn.Linear(64, 700), nn.GELU(), nn.Linear(700, 3))
    folder = tmp_path_factory.mktemp("exports") / "tagger"
    export(model, torch.randint(90, (1, 40)), folder)
    return model, folder


@needs("cc")
def test_the_package_needs_only_numpy(tokens):
    model, folder = tokens
    code = (
        "import sys, numpy, tagger; print(tagger.Model(2)(numpy.arange(40)[None])[0, 7, 1]);"
        "assert not {'torch', 'wolfling', 'llvmlite'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=folder.parent)
    assert float(printed) == pytest.approx(model(torch.tensor(7))[1].item(), abs=1e-5)


@needs("cc")
@pytest.mark.parametrize(
    ("args", "error", "text"),
    [
        ([np.zeros((2, 39), int)], ValueError, r"shape \(input.shape\[0\], 40\).*\(2, 39\)"),
        ([np.zeros(40, int)], ValueError, "'input' must be int64 of shape"),
        ([np.zeros((0, 40), int)], ValueError, "at least 1"),
        ([np.zeros((2, 40))], TypeError, "must be int64, not float64"),
        (
            [np.full((2, 40), 90)],
            ValueError,
            "outside the 90 entries of its table, in the layer '0'",
        ),
        ([np.full((2, 40), -1)], ValueError, "outside the 90 entries"),
        ([np.full((2, 40), 2**62)], ValueError, "outside the 90 entries"),
        ([], TypeError, "takes input"),
    ],
)
def test_bad_inputs_are_named_and_the_model_still_works(tokens, args, error, text):
    model = load(tokens[1])
    with pytest.raises(error, match=text):
        model(*args)
    assert_like_torch(model, tokens[0], torch.randint(90, (40, 2)).T)


@needs("cc")
@pytest.mark.parametrize("damage", ["bit", "short", "empty", "swapped"])
def test_damaged_weights_are_refused(tokens, tmp_path, damage):
    folder = shutil.copytree(tokens[1], tmp_path / "tagger")
    words = np.fromfile(folder / "weights.bin", np.uint64)
    words[-9] ^= damage == "bit"
    words[[99, 100]] = words[[100, 99] if damage == "swapped" else [99, 100]]
    words[: {"short": -1, "empty": 0}.get(damage)].tofile(folder / "weights.bin")
    with pytest.raises(RuntimeError, match=r"Use the weights\.bin that was exported"):
        load(folder)


@needs("cc")
def test_the_c_functions_check_their_arguments(tokens):
    library = ctypes.CDLL(str(tokens[1] / "libtagger.so"))
    library.tagger_error.restype = ctypes.c_char_p
    weights = np.fromfile(tokens[1] / "weights.bin", np.uint8)
    x, y, room = np.zeros((1, 40), np.int64), np.zeros((1, 40, 3), np.float32), np.zeros(1 << 20)
    words, size = ctypes.c_uint64 * 11, ctypes.c_size_t
    model, inputs = words(), words(x.ctypes.data, 2, 2, 1, 40)

    def run(outputs=(y.ctypes.data, 1, 3, 1, 40, 3), threads=1, bytes=room.nbytes):
        status = library.tagger_run(
            model, inputs, threads, words(*outputs), room.ctypes, size(bytes)
        )
        return library.tagger_error(status).decode()

    assert "not open" in run()
    assert library.tagger_open(model, weights.ctypes, size(len(weights))) == 0
    assert "no error" in run()
    assert "workspace is too small" in run(bytes=100)
    assert "at least one thread" in run(threads=0)
    assert "wrong type or shape" in run((y.ctypes.data, 1, 3, 1, 40, 2))
    assert "null" in run((0, 1, 3, 1, 40, 3))
    inputs[3] = 2**62
    assert "less than 2^31" in run()
    inputs[3] = 2**31 - 1
    assert "too large" in run()
    assert b"no such status" in library.tagger_error(-1)


@needs("cc")
def test_calls_from_many_threads_give_the_bits_of_one(tokens):
    batches = [np.random.default_rng(n).integers(90, size=(1 + n % 9, 40)) for n in range(40)]
    expected = map(load(tokens[1]), batches)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(load(tokens[1], threads=3), batches), expected))


def classifier():
    """Every kernel: both products, attention, a depthwise convolution and a recurrence."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Unflatten(1, (8, 6, 6)),
        thinned(nn.Conv2d(8, 40, 3, padding=1)),
        nn.Conv2d(40, 40, 3, 2, 1, groups=40),
        zoo.Applied(lambda x: x.flatten(2).mT),
        zoo.Attention(40),
        zoo.Applied(lambda x, gru: gru(x)[0][:, -1], nn.GRU(40, 5, batch_first=True)),
    )


def run_in_c(folder, x, compiler, *emulator):
    program = folder.parent / "run_export"
    flags = "-static -Wall -Wextra -Werror -lm -pthread -o"
    subprocess.run(
        [compiler, EXAMPLE, folder / "classifier.o", "-I", folder, *flags.split(), program],
        check=True,
    )
    command = [*emulator, program, folder / "weights.bin", str(x.shape[1])]
    numbers = " ".join(map(str, x.flatten().tolist()))
    return subprocess.run(command, input=numbers, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("target", "tools"),
    [
        pytest.param("avx2", ["cc"], marks=needs("cc")),
        pytest.param(
            "arm64", [ARM_COMPILER, "qemu-aarch64"], marks=needs(ARM_COMPILER, "qemu-aarch64")
        ),
    ],
)
def test_the_c_example_runs_on_each_target(tmp_path, target, tools):
    model, x = classifier(), torch.randn(40, 288)
    export(model, x[:1], tmp_path / "classifier", target=target)
    found = np.loadtxt(run_in_c(tmp_path / "classifier", x, *tools).stdout.splitlines())
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-5)


@needs("cc", "qemu-x86_64")
def test_a_processor_without_the_instructions_gets_an_error(tmp_path):
    export(nn.Linear(3, 2), x := torch.randn(1, 3), tmp_path / "classifier", target="avx512")
    for processor in ("Nehalem", "Haswell"):
        done = run_in_c(tmp_path / "classifier", x, "cc", "qemu-x86_64", "-cpu", processor)
        assert done.returncode == 1
        assert "lacks instructions of the target 'avx512'" in done.stderr


@needs("cc")
def test_without_a_linker_the_result_runs_and_one_command_finishes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with pytest.warns(UserWarning, match="No shared library") as caught:
        assert_like_torch(export(model, x, tmp_path / "plain"), model, x)
    with pytest.raises(RuntimeError, match="has no library yet"):
        load(tmp_path / "plain")
    subprocess.run(str(caught[-1].message).rpartition(": ")[2], shell=True, check=True)
    assert_like_torch(load(tmp_path / "plain"), model, x)


@needs("cc")
def test_nested_inputs_and_odd_names_reach_the_package_and_the_header(tmp_path):
    key = '*/ "ü\\\n??/ /*'
    model = Formulas({key: lambda named, scale: (named[key][0] * scale, None)})
    example = {key: (torch.randn(2, 3), "text")}, 2
    export(model, example, tmp_path / "odd")
    assert_like_torch(load(tmp_path / "odd"), model, ({key: (torch.randn(5, 3), "text")}, 2))
    with pytest.raises(ValueError, match="fixed at 2"):
        load(tmp_path / "odd")({key: (np.ones((1, 3), np.float32), "text")}, 3)
    subprocess.run(
        ["cc", "-fsyntax-only", "-Wall", "-Werror", tmp_path / "odd" / "odd.h"], check=True
    )


@needs("cc")
def test_an_export_replaces_only_an_export_and_only_when_it_is_complete(tmp_path, monkeypatch):
    folder, x = tmp_path / "model", torch.randn(2, 3)
    export(nn.ReLU(), x, folder)
    first, before = load(folder), contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: sys.exit())
        with pytest.raises(SystemExit):
            export(nn.Tanh(), x, folder)
    assert contents(folder) == before
    export(nn.Tanh(), x, folder)  # It has the same weights, which are none, and other code.
    assert_like_torch(load(folder), nn.Tanh(), x)
    assert_like_torch(first, nn.ReLU(), x)
    (folder / "notes.txt").write_text("mine")
    for taken in (folder, tmp_path):
        with pytest.raises(FileExistsError, match="no part of an export"):
            export(nn.ReLU(), x, taken)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


def branching(x):
    return x if x.sum() > 0 else -x


def untraceable(x):
    return x + torch.compiler.is_exporting()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (Spectrum(), r"compile .*fft.*'layers.0'.*test_library.py:\d+: `return torch.fft.rfft"),
        (branching, r"cannot trace .*test_library.py:\d+: `return x if"),
        (torch.rand_like, "rand_like .*random numbers"),
        (untraceable, "the example, the compiled model gives other outputs"),
    ],
)
def test_what_cannot_be_compiled_is_named_and_nothing_is_written(tmp_path, function, text):
    with pytest.raises(ExportError, match=text):
        export(Formulas({"y": function}), torch.randn(2, 4), tmp_path / "new" / "model")
    assert not list(tmp_path.iterdir())


def test_a_model_that_acts_otherwise_on_one_row_is_never_given_the_wrong_form(tmp_path):
    model = Formulas({"y": lambda x: x.squeeze() * 2})
    with pytest.raises(ValueError, match="must be at least 2"):
        export(model, torch.randn(4, 3), tmp_path / "many")(np.ones((1, 3), np.float32))
    with pytest.warns(UserWarning, match="stays as in the example"):
        assert_like_torch(export(model, x := torch.randn(1, 3), tmp_path / "one"), model, x)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"bits": 8}, NotImplementedError, "Use bits=32"),
        ({"bits": 16}, ValueError, "bits must be 32"),
        ({"target": "riscv"}, ValueError, "target must be"),
        ({"folder": "my-model"}, ValueError, "letters, digits and underscores"),
        ({"dynamic_shapes": {"x": {1: Dim.DYNAMIC}}}, ValueError, "names 'x'"),
        ({"dynamic_shapes": {"input": {1: Dim.DYNAMIC}}}, ExportError, "fixes it at 3"),
        ({"data": [(torch.randn(2, 4), torch.ones(2))]}, ExportError, "refuses a batch of data"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, monkeypatch, options, error, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=text):
        export(nn.Linear(3, 2), torch.randn(2, 3), **{"folder": "model"} | options)
    assert not list(tmp_path.iterdir())

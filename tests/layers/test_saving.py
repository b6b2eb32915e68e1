"""Saving, loading and exporting a sparse copy."""

import copy
import io
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from runpy import run_path

import pytest
import safetensors.torch
import torch
import zoo
from pruned import assert_same_outputs, converted, sparse_names, thinned
from torch import nn

import wolfling as wf
from wolfling import migrations

some_models = pytest.mark.parametrize("name", ["mobilenet", "transformer_encoder", "tied"])

FILES = Path(__file__).parent / "files"


@some_models
def test_the_whole_copy_can_be_pickled(name):
    model, example = zoo.build(name)
    fast = converted(model, example)
    zoo.run(fast, example)
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    assert_same_outputs(torch.load(file, weights_only=False), model, example)


@some_models
@pytest.mark.parametrize(("saved", "loading"), [(0, 0), (0, 1), (1, 0)])
def test_a_state_dict_fits_any_copy_whichever_layers_each_made_sparse(name, saved, loading):
    (model, example), (other, _) = zoo.build(name), zoo.build(name, seed=1)
    source = wf.to_sparse(thinned(model), example, min_sparsity=saved)
    target = wf.to_sparse(other, example, min_sparsity=loading)
    zoo.run(target, example)
    state = {key: tensor.contiguous().clone() for key, tensor in source.state_dict().items()}
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert sparse_names(target) == sparse_names(source)
    assert [p.shape for p in target.parameters()] == [p.shape for p in source.parameters()]
    assert_same_outputs(target, model, example)


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("columns", lambda x: x + 20, "out of range"),
        ("columns", lambda x: x - 20, "out of range"),
        ("columns", lambda x: x.flip(0), "must rise"),
        ("columns", lambda x: x[1:], "differ in length"),
        ("columns", lambda x: x.float(), "must be a vector of torch.int32"),
        ("row_starts", lambda x: x + 1, "must rise from 0"),
        ("row_starts", lambda x: x.index_fill(0, torch.tensor([3]), 2**30), "must rise from 0"),
        ("row_starts", lambda x: x[1:], "must rise from 0"),
    ],
)
def test_bad_indices_never_reach_a_kernel(key, damage, message):
    def build():
        return nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))

    model, x = build(), torch.randn(3, 20)
    fast, other = converted(model, x), converted(build(), x)
    state = other.state_dict()
    state[f"1.{key}"] = damage(state[f"1.{key}"])
    with pytest.raises(ValueError, match=f"layer '1'.*{message}"):
        fast.load_state_dict(state)
    assert_same_outputs(fast, model, x)

    parts = (state[f"1.{name}"] for name in ("values", "columns", "row_starts", "bias"))
    with pytest.raises(ValueError, match=message):
        torch.ops.wolfling.sparse_linear(x, *parts, 20)


def with_conv(*sizes, **options):
    layers = nn.Linear(9, 9), nn.Conv2d(*sizes, **options), nn.BatchNorm2d(4), nn.LazyLinear(3)
    nn.Sequential(*layers)(torch.randn(2, sizes[0], 9, 9))
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("loading", [0, 1])
@pytest.mark.parametrize(
    "other",
    [
        lambda: with_conv(4, 4, 3, padding=1),
        lambda: with_conv(2, 4, 5, padding=2),
        lambda: with_conv(4, 4, 5, padding=2, groups=2),
        lambda: with_conv(4, 4, 5),
    ],
)
def test_the_state_of_another_architecture_is_refused_and_changes_nothing(other, loading):
    model, x, other = thinned(with_conv(4, 4, 5, padding=2)), torch.randn(2, 4, 9, 9), other()
    fast = wf.to_sparse(model, x, min_sparsity=loading)
    before = copy.deepcopy(fast.state_dict())
    for state in (converted(other, x[:, : other[1].in_channels]).state_dict(), other.state_dict()):
        with pytest.raises(ValueError, match="Cannot load the layer"):
            fast.load_state_dict(state)
        torch.testing.assert_close(fast.state_dict(), before, atol=0, rtol=0)
        assert_same_outputs(fast, model, x)


@some_models
def test_a_dense_checkpoint_loads_only_if_it_has_the_copys_zeros(name):
    model, example = zoo.build(name)
    fast = converted(model, example)
    names = sparse_names(fast)
    with pytest.raises(ValueError, match="Load it into the ordinary model"):
        fast.load_state_dict(zoo.build(name, seed=1)[0].state_dict())
    assert_same_outputs(fast, model, example)
    for weight in model.parameters():
        weight.data.mul_(0.9)
    fast.load_state_dict(model.state_dict())
    assert sparse_names(fast) == names
    assert_same_outputs(fast, model, example)


def test_a_tied_weight_may_be_saved_once(tmp_path):
    (model, example), path = zoo.build("tied"), tmp_path / "model.safetensors"
    safetensors.torch.save_model(converted(model, example), path)
    target = wf.to_sparse(zoo.build("tied", seed=1)[0], example, min_sparsity=1)
    safetensors.torch.load_model(target, path, strict=False)
    assert target[0].values is target[-1].values
    assert_same_outputs(target, model, example)


def test_a_saved_layer_may_have_no_nonzeros():
    """Version 0.2.0 converted a weight that was all zeros."""
    fast, x = converted(nn.Conv1d(3, 4, 2), torch.ones(3, 5)), torch.randn(2, 3, 5)
    empty = {"values": torch.zeros(0), "columns": torch.zeros(0, dtype=torch.int16)}
    fast.load_state_dict(empty | {"row_starts": torch.zeros(5).int(), "bias": torch.ones(4)})
    assert torch.equal(fast(x), torch.ones(2, 4, 4))


def test_a_head_that_was_saved_apart_from_its_table_is_untied():
    """Version 0.2.0 made such a head sparse, and left the table dense."""
    model, example = zoo.build("tied")
    fast = converted(model, example)
    state = {key: tensor for key, tensor in fast.state_dict().items() if not key.startswith("0.")}
    fast.load_state_dict(state | {"0.weight": model[0].weight})
    assert (type(fast[0]), type(fast[-1]).__name__) == (nn.Embedding, "SparseLinear")
    assert_same_outputs(fast, model, example)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_save_pretrained_writes_what_from_pretrained_and_the_copy_load(name, tmp_path):
    model, example = zoo.build(name)
    fast = copy.deepcopy(converted(model, example))
    fast.save_pretrained(tmp_path)
    assert_same_outputs(type(model).from_pretrained(tmp_path), model, example)
    for weight in fast.parameters():
        weight.data.mul_(2)
    fast.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    assert_same_outputs(fast, model, example)


@pytest.mark.parametrize("min_sparsity", [0, 1])
def test_a_state_with_folded_norms_loads(min_sparsity):
    stored, model = torch.load(FILES / "folded-outputs.pt"), run_path(FILES / "write.py")["build"]()
    fast = wf.to_sparse(model, stored["input"], min_sparsity=min_sparsity)
    fast.load_state_dict(torch.load(FILES / "folded-state.pt"))
    for version in (fast, wf.to_dense(fast)):
        torch.testing.assert_close(version(stored["input"]), stored["output"], atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="folded its norms"):
        fast.train()(stored["input"])
    with pytest.raises(ValueError, match="is folded in this copy"):
        fast.load_state_dict(model.state_dict())


def test_an_old_pickle_loads_in_a_process_that_imports_only_torch():
    script = """
import io, torch
stored, fast = torch.load("folded-outputs.pt"), torch.load("folded-pickle.pt", weights_only=False)
import wolfling as wf
fast.load_state_dict(torch.load("folded-state.pt"))
torch.save(fast, file := io.BytesIO())
assert b"wolfling.inference" not in file.getvalue()
again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
for version in (fast, again, wf.to_dense(fast)):
    torch.testing.assert_close(version(stored["input"]), stored["output"], atol=1e-4, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FILES)


def test_an_old_exported_program_runs():
    stored = torch.load(FILES / "folded-outputs.pt")
    found = torch.export.load(FILES / "folded-program.pt2").module()(stored["input"])
    torch.testing.assert_close(found, stored["output"], atol=1e-4, rtol=1e-4)


def test_every_moved_name_is_found():
    for module, names in migrations.MOVED.items():
        for name in names:
            assert callable(getattr(import_module(f"wolfling.{module}"), name))


def test_a_pruned_file_holds_the_model_before_its_conversion(tmp_path):
    (model, example), path = zoo.build("resnet"), tmp_path / "model.safetensors"
    with pytest.raises(TypeError, match="call to_sparse after loading"):
        wf.save_pruned(converted(model, example), path)
    wf.save_pruned(model, path)
    loaded = wf.load_pruned(zoo.build("resnet", seed=1)[0], path)
    assert_same_outputs(wf.to_sparse(loaded, example, min_sparsity=0.5), model, example)


def test_the_operators_pass_torchs_checks():
    x = torch.randn(2, 6, 5, 5)
    conv, linear = converted(nn.Conv2d(6, 4, 3, 2, 1), x), converted(nn.Linear(5, 7), x)
    tests = ("test_schema", "test_autograd_registration", "test_faketensor")
    for operator, arguments in [
        (torch.ops.wolfling.sparse_linear, (*linear.matrix, linear.bias, 5)),
        (torch.ops.wolfling.sparse_conv2d, (*conv.matrix, None, 6, conv._window().as_list(), True)),
    ]:
        torch.library.opcheck(operator.default, (x, *arguments), test_utils=tests)


def test_the_copy_of_a_compiled_model_saves_and_loads():
    model, example = zoo.build("two_heads")
    fast = converted(torch.compile(model, backend="eager"), example)
    fast.load_state_dict(fast.state_dict())
    assert len(sparse_names(fast)) == 4
    assert list(wf.to_dense(fast).state_dict()) == [
        f"_orig_mod.{key}" for key in model.state_dict()
    ]


def test_a_tied_table_can_be_traced():
    model, example = zoo.build("tied")
    fast = converted(model, example)
    exported = torch.export.export(fast, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    for version in (exported.module(), torch.jit.trace(fast, example)):
        assert_same_outputs(version, model, example[:3])


def test_export_and_compile_see_the_operators():
    model, example = zoo.build("resnet")
    fast, other = converted(model, example), torch.randn(3, 3, 12, 12)
    exported = torch.export.export(fast, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert "wolfling.sparse_conv2d" in str(exported.graph)
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    for version in (torch.export.load(file).module(), compiled):
        assert_same_outputs(version, model, other)

"""Saving, loading and exporting a sparse copy."""

import io

import pytest
import safetensors.torch
import torch
import zoo
from pruned import assert_same_outputs, converted, sparse_names, thinned
from torch import nn

import wolfling as wf

some_models = pytest.mark.parametrize("name", ["mobilenet", "transformer_encoder", "tied"])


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
        ("row_starts", lambda x: x[1:], "number of rows"),
        ("bias", lambda x: x[None], "must be a vector"),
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
        (torch.ops.wolfling.sparse_linear, (*linear.matrix, 5)),
        (torch.ops.wolfling.sparse_conv2d, (*conv.matrix, 6, conv.window.as_list(), True)),
    ]:
        torch.library.opcheck(operator.default, (x, *arguments), test_utils=tests)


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

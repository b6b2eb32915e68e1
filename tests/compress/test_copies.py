"""What `prune` and `factorize` share: the copy, BatchNorm statistics and export."""

import copy
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn

from wolfling.compress import factorize, prune


@pytest.fixture(
    params=[partial(prune, sparsity=0.9), partial(factorize, rank=4)], ids=["prune", "factorize"]
)
def compress(request):
    return request.param


@pytest.fixture
def normalized():
    layers = nn.Dropout(0.5), nn.Conv2d(8, 24, 3), nn.BatchNorm2d(24), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24 * 9, 10))


def test_the_original_is_left_alone(build, compress):
    model, inputs = build()
    outputs, before = model(inputs), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    smaller = compress(model, data=[inputs])
    assert not torch.allclose(smaller(inputs), outputs)
    for p in smaller.parameters():
        p.detach().zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(inputs), outputs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(layer.training for layer in smaller.modules())


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: {"input": x}])
def test_batch_norm_gets_the_statistics_of_the_new_model(normalized, compress, wrap):
    normalized(torch.randn(4, 8, 5, 5) + 9)
    batches = (3 * torch.randn(40, 8, 5, 5) + 1).split(10)
    smaller = compress(normalized, data=map(wrap, batches))
    features = torch.stack([smaller[1](batch) for batch in batches]).detach()
    torch.testing.assert_close(smaller[2].running_mean, features.mean((0, 1, 3, 4)))
    torch.testing.assert_close(smaller[2].running_var, features.var((1, 3, 4)).mean(0))
    assert smaller[2].momentum == 0.1
    assert all(layer.training for layer in smaller.modules())


def test_data_must_hold_batches(normalized, compress):
    with pytest.raises(ValueError, match="no batches"):
        compress(normalized, data=[])
    with pytest.raises(TypeError, match="must be batches"):
        compress(normalized, data=torch.randn(4, 8, 5, 5))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_named(normalized, compress, value):
    normalized[5].weight.data[3, 4] = value
    with pytest.raises(ValueError, match=r"5\.weight holds NaN or infinite"):
        compress(normalized)


def test_a_parametrized_layer_is_refused_unless_excluded(normalized, compress):
    layer = nn.utils.parametrizations.weight_norm(normalized[1])
    with pytest.raises(ValueError, match="remove_parametrizations"):
        compress(normalized)
    assert torch.equal(compress(normalized, exclude=[layer])[1].weight, layer.weight)


def test_onnx_runtime_gives_the_same_outputs(normalized, tmp_path):
    inputs, path = torch.randn(4, 8, 5, 5), tmp_path / "model.onnx"
    smaller = prune(factorize(normalized, rank=6), 0.5, min_size=100, data=[inputs]).eval()
    torch.onnx.export(smaller, (inputs,), path, input_names=["x"], dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [outputs] = session.run(None, {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), smaller(inputs))

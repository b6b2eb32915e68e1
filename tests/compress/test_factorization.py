"""`factorize`, against NumPy's SVD."""

import copy
import pickle

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from wolfling.compress import factorize
from wolfling.compress.layers import ThinLayers


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


UNSPLIT = (nn.LSTM, nn.MultiheadAttention, nn.ConvTranspose2d, Doubled)


def size(model):
    return sum(p.numel() for p in model.parameters())


def truncated(model, rank):
    """Return a copy with dense weights of low rank, and the size of their factors."""
    model, count = copy.deepcopy(model), 0
    whole = set()
    for layer in model.modules():
        if isinstance(layer, UNSPLIT) or getattr(layer, "groups", 1) > 1:
            whole.update(layer.parameters())
    for p in model.parameters():
        if p.ndim < 2 or p.numel() <= 1024 or p in whole:
            count += p.numel()
            continue
        u, s, vt = np.linalg.svd(p.detach().flatten(1).double().numpy(), full_matrices=False)
        if rank * (len(u) + vt.shape[1]) < p.numel():
            p.detach().copy_(torch.tensor(u[:, :rank] * s[:rank] @ vt[:rank]).view(p.shape))
        count += min(p.numel(), rank * (len(u) + vt.shape[1]))
    return model, count


def take_statistics(model, source):
    for name, statistic in source.named_buffers():
        model.get_buffer(name).copy_(statistic)


@pytest.mark.parametrize("rank", [1, 5, 22, 1000])
@pytest.mark.parametrize("grad", [False, True])
def test_it_computes_the_truncated_svd_with_fewer_parameters(build, rank, grad):
    model, inputs = build()
    expected, count = truncated(model, rank)
    thin = factorize(model, rank=rank, data=[inputs])
    take_statistics(expected, thin)
    with torch.set_grad_enabled(grad):  # Without it, attention reads its layers' weights itself.
        torch.testing.assert_close(thin(inputs), expected(inputs), rtol=1e-4, atol=1e-4)
    assert size(thin) == count


@zoo.every_model
def test_the_zoo_computes_the_truncated_svd_and_can_be_pickled(name):
    model, example = zoo.build(name)
    expected, count = truncated(model, 6)
    thin = pickle.loads(pickle.dumps(factorize(model, rank=6, data=[example])))
    take_statistics(expected, thin)
    with torch.no_grad():
        outputs = zoo.run(expected, example)
        torch.testing.assert_close(zoo.run(thin, example), outputs, rtol=1e-3, atol=1e-4)
    assert size(thin) == count


def test_an_encoder_with_padding_never_multiplies_its_factors_out(monkeypatch):
    model, inputs = zoo.build("transformer_encoder")
    padding = torch.arange(5) > torch.tensor([[4], [2], [3], [4]])
    thin, expected = factorize(model[0], rank=6), truncated(model[0], 6)[0]
    with torch.no_grad():
        outputs = expected(inputs, src_key_padding_mask=padding)
        monkeypatch.delattr(torch, "_transformer_encoder_layer_fwd")
        torch.testing.assert_close(thin(inputs, src_key_padding_mask=padding), outputs)


@pytest.mark.parametrize("name", ["lstm", "tied"])
def test_the_onnx_file_is_as_small_as_the_parameters(name, tmp_path):
    model, inputs = zoo.build(name)
    thin = factorize(model, rank=3)
    program = torch.onnx.export(thin, (inputs,), dynamo=True, verbose=False)
    stored = sum(tensor.const_value.size for tensor in program.model.graph.initializers.values())
    assert stored < 1.4 * size(thin)
    torch.testing.assert_close(program(inputs)[0], thin(inputs))


def test_a_weight_that_other_code_computes_with_stays_whole():
    class Tied(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).to(self[1].weight.dtype) @ self[0].weight.T

    model = Tied(nn.Embedding(90, 40), nn.Linear(40, 40))
    assert size(factorize(model, rank=3, data=[torch.arange(5)])) == 90 * 40 + 3 * 80 + 40
    with pytest.raises(ValueError, match="Give factorize data="):
        factorize(model, rank=3)


class Inspecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(90, 40), nn.Linear(40, 40)
        self.optional = nn.Linear(40, 40)

    def maybe(self, x):
        return self.optional(x) if isinstance(self.optional, nn.Linear) else x


def test_without_data_only_layers_that_the_code_looks_into_are_left():
    class Borrowing(Inspecting):
        def forward(self, tokens):
            hidden = self.table(tokens).to(self.optional.weight.dtype)
            return self.decode(self.body(self.optional(hidden)))

        def decode(self, x):
            return x @ self.table.weight.T

    model = Borrowing()
    model.body = nn.Sequential(zoo.Residual(nn.Linear(40, 40)))
    thin = factorize(model, rank=3)
    assert type(thin.table) is nn.Embedding
    assert type(thin.optional) is type(thin.body[0].branch) is ThinLayers


def test_a_layer_whose_class_the_code_tests_is_left_or_refused():
    class Testing(Inspecting):
        def forward(self, tokens):
            return self.maybe(tokens)

    model, x = Testing(), torch.randn(3, 40)
    assert torch.equal(factorize(model, rank=3, data=[x])(x), model(x))
    hidden = zoo.Applied(lambda x, a: a(x) if hasattr(a, "reset_parameters") else x, model.body)
    with pytest.raises(ValueError, match="depends on a layer's class"):
        factorize(hidden, rank=3, data=[x])


def test_a_model_with_no_layer_to_split_is_refused():
    with pytest.raises(ValueError, match="Nothing to factorize: weight_ih_l0"):
        factorize(nn.LSTM(40, 40), rank=2)


def test_every_factor_goes_on_learning(build):
    model, inputs = build()
    thin = factorize(model, rank=4, data=[inputs])
    optimizer = torch.optim.SGD(thin.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((thin(inputs) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > losses[1] > losses[2]
    assert all(p.grad is not None for p in thin.parameters())


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(33, 70), min_size=2, max_size=5), st.floats(0.1, 1))
def test_a_budget_is_kept_and_nearly_spent(widths, budget):
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    assert 0 <= budget * size(model) - size(factorize(model, budget=budget)) < 2 * max(widths)


def test_a_budget_goes_to_the_weights_that_need_it():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    for layer, rank, scale in zip(model, (2, 13, 0), (100, 0.01, 1), strict=True):
        layer.weight.data = scale * torch.randn(64, rank) @ torch.randn(rank, 64)
    thin = factorize(model, budget=16 * 128 / size(model))
    assert [layer[0].out_features for layer in thin] == [2, 13, 1]
    for old, new in zip(model, thin, strict=True):
        assert torch.dist(new.weight, old.weight) <= 1e-5 * old.weight.norm()


def test_type_freezing_and_attributes_carry_over():
    layer = nn.Linear(50, 40, dtype=torch.bfloat16).requires_grad_(False)
    thin = factorize(layer, rank=3)
    assert {(p.dtype, p.requires_grad) for p in thin.parameters()} == {(torch.bfloat16, False)}
    assert (thin.in_features, thin.out_features) == (50, 40)


def test_a_subclass_and_a_hook_keep_their_behaviour():
    model, inputs = nn.Sequential(Doubled(40, 40), nn.Linear(40, 40)), torch.randn(3, 40)
    model[1].register_forward_hook(lambda layer, inputs, outputs: outputs + 1)
    torch.testing.assert_close(factorize(model, rank=3)(inputs), truncated(model, 3)[0](inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either rank or budget"),
        ({"rank": 2, "budget": 0.5}, "either rank or budget"),
        ({"rank": 0}, "rank must be an integer"),
        ({"rank": 0.1}, "rank must be an integer"),
        ({"budget": 5000}, r"budget must be a number in \(0, 1\]"),
        ({"budget": 0.01}, "still has 120 of its 1,640 parameters"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        factorize(nn.Linear(40, 40), **options)


def test_an_edit_of_a_factorized_weight_is_refused_where_it_would_be_lost():
    layer = factorize(nn.Sequential(nn.Linear(64, 64)), rank=4)[0]
    with pytest.raises(RuntimeError, match="cannot be edited"):
        layer.weight.data[0] = 0
    torch.testing.assert_close(layer.weight + 0, layer[1].weight @ layer[0].weight)

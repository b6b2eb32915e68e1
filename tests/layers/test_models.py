"""`to_sparse` on whole models. No test here depends on a time."""

import copy
import subprocess
import sys
from types import MethodType

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from pruned import assert_same_outputs, converted, sparse_names, thinned
from support import needs_kernels
from torch import nn
from torch.nn.utils import parametrizations, prune

import wolfling as wf
from wolfling import jit
from wolfling.layers import convert


@zoo.every_model
def test_the_copy_computes_the_same_on_other_batches_and_the_model_is_unchanged(name):
    model, example = zoo.build(name)
    before = copy.deepcopy(thinned(model).state_dict())
    fast = wf.to_sparse(model.train(), example, min_sparsity=0)
    assert model.training
    torch.testing.assert_close(model.eval().state_dict(), before, atol=0, rtol=0)
    kinds = {type(layer).__name__ for layer in fast.modules()}
    assert not kinds & {"Linear", "Conv1D", "Conv2d", "MultiheadAttention"}
    one = {k: v[:1] for k, v in example.items()} if isinstance(example, dict) else example[:1]
    for inputs in (example, one):
        assert_same_outputs(fast, model, inputs)
    dense = wf.to_dense(fast)
    assert repr(dense) == repr(model)
    assert list(dense.state_dict()) == list(before)
    assert len(list(dense.parameters())) == len(list(model.parameters()))
    torch.testing.assert_close(dense.state_dict(), before, atol=0, rtol=0, check_stride=False)


@zoo.every_unusual_model
def test_other_methods_paths_and_streams_give_the_originals_outputs(name):
    model, example = zoo.build(name)
    fast = converted(model, example, density=0.5)
    assert sparse_names(fast)
    zoo.assert_alike(fast, model, zoo.other_uses(name))


def test_images_may_have_any_size():
    model, example = zoo.build("resnet")
    fast = converted(model, example)
    for height, width in [(2, 2), (7, 33), (41, 19)]:
        assert_same_outputs(fast, model, torch.randn(2, 3, height, width))


def test_the_copy_holds_only_nonzeros():
    fast = converted(nn.Sequential(nn.Linear(400, 400)), torch.ones(400), density=0.05)
    assert sum(tensor.nbytes for tensor in fast.state_dict().values()) < 0.09 * 4 * 400**2


def mlp():
    return thinned(nn.Sequential(nn.Linear(30, 30), nn.Linear(30, 30), nn.Linear(30, 30)))


@needs_kernels
def test_only_layers_that_gain_become_sparse(monkeypatch):
    model, answers = mlp(), iter([False, True])
    nn.init.normal_(model[0].weight)  # Without zeros, it is not even timed.
    monkeypatch.setattr(convert, "_is_faster", lambda new, old: next(answers))
    assert sparse_names(wf.to_sparse(model, torch.ones(30))) == ["2"]
    assert sparse_names(wf.to_sparse(model, torch.ones(30), min_sparsity=0.5)) == ["1", "2"]


@needs_kernels
def test_faster_pooling_keeps_the_result_and_its_layout(monkeypatch):
    monkeypatch.setattr(convert, "_is_faster", lambda new, old: True)
    model = thinned(nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True)))
    fast = wf.to_sparse(model, x := torch.randn(2, 3, 10, 11))
    assert type(fast[1]).__name__ == "ChannelsLastMaxPool"
    for one in (x, x[0], x.contiguous(memory_format=torch.channels_last)):
        assert_same_outputs(fast, model, one)
        assert fast(one).stride() == model(one).stride()


@needs_kernels
def test_a_transformer_that_loses_more_than_it_gains_stays_dense(monkeypatch):
    model, example = zoo.build("transformer_encoder")

    def only_layers_gain(new, old):
        new(), old()
        return new.func is not convert.outputs_of

    monkeypatch.setattr(convert, "_is_faster", only_layers_gain)
    with pytest.warns(UserWarning, match="left every layer dense"):
        fast = wf.to_sparse(thinned(model), example)
    assert repr(fast) == repr(model)
    assert fast[0].use_nested_tensor
    assert_same_outputs(fast, model, example)


@pytest.mark.parametrize(("new", "is_faster"), [(1, True), (8, True), (9.5, False), (30, False)])
def test_a_layer_must_gain_a_tenth(monkeypatch, new, is_faster):
    ticks = []
    monkeypatch.setattr(convert, "perf_counter", lambda: sum(ticks))
    assert convert._is_faster(lambda: ticks.append(new), lambda: ticks.append(10)) == is_faster


def with_code(code, count=2, **options):
    return zoo.Applied(code, *(nn.Linear(5, 5, **options) for _ in range(count)))


@pytest.mark.parametrize(
    ("code", "sparse"),
    [
        (lambda x, a, b: b(a(x) if isinstance(a, nn.Linear) else x), ["layers.1"]),
        (lambda x, a, b: {nn.Linear: b}[type(b)](a(x)), ["layers.0"]),
        (lambda x, a, b: b(a(x) @ a.weight), ["layers.1"]),
        (lambda x, a, b: b(a(x) + (a.bias is None)), ["layers.0", "layers.1"]),
    ],
)
def test_a_layer_that_would_change_the_outputs_stays_dense(code, sparse):
    model, x = with_code(code, bias=False), torch.randn(3, 5)
    fast = converted(model, x, density=0.5)
    assert sparse_names(fast) == sparse
    assert_same_outputs(fast, model, x)


def test_a_warning_tells_when_every_layer_would():
    with pytest.warns(UserWarning, match="gave other outputs"):
        converted(with_code(lambda x, a: a(x) * isinstance(a, nn.Linear), 1), torch.ones(5))


def test_code_may_ask_about_a_weight_and_read_it_on_another_path():
    def code(x, layer):
        y = layer(x.to(layer.weight.dtype)).view(-1, layer.out_features)
        return y if len(x) > 1 else y @ layer.weight.T

    model = with_code(code, 1)
    fast = converted(model, torch.randn(3, 5))
    assert sparse_names(fast) == ["layers.0"]
    assert_same_outputs(fast, model, torch.randn(1, 5))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
def test_an_encoder_gives_its_padded_positions_what_torchs_would(norm):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, norm), torch.randn(2, 5, 8)
    fast = converted(model, x, density=0.5)
    assert len(sparse_names(fast)) == 12
    at_the_end = torch.arange(5) >= torch.tensor([[5], [2]])
    for padding in (at_the_end, at_the_end.flip(1)):
        for gradients in (False, True):
            with torch.set_grad_enabled(gradients):
                expected = model(x, src_key_padding_mask=padding)
                for version in (fast, wf.to_dense(fast)):
                    found = version(x, src_key_padding_mask=padding)
                    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masked", [[2], [0, 2]])
def test_a_mask_on_a_tied_head_leaves_the_table_alone(masked):
    model, x = nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20)), torch.arange(20)
    model[2].weight = model[0].weight
    for index in masked:
        prune.l1_unstructured(model[index], "weight", 0.8)
    fast = wf.to_sparse(model, x, min_sparsity=0.5)
    assert sparse_names(fast) == list(map(str, masked))
    assert len(list(fast.parameters())) == 4 - len(masked)
    assert_same_outputs(fast, model, x)


@pytest.mark.parametrize("min_sparsity", [0, None])
def test_a_forward_may_have_autocast_on_it(monkeypatch, min_sparsity):
    """accelerate wraps it so, for `Trainer(bf16=True)`."""
    monkeypatch.setattr(convert, "_is_faster", lambda new, old: new() is old())
    model, x = mlp(), torch.randn(4, 30)
    model.forward = MethodType(torch.autocast("cpu")(nn.Sequential.forward), model)
    fast = wf.to_sparse(model, x, min_sparsity=min_sparsity)
    assert len(sparse_names(fast)) == (3 if min_sparsity == 0 or jit.available() else 0)
    torch.testing.assert_close(fast(x), model(x), atol=0.03, rtol=0.03)


def test_hooks_still_run_and_subclasses_stay_as_they_are():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(9, 9), Doubling(9, 9))
    model[0].register_forward_hook(lambda layer, args, output: output + 1)
    fast = converted(model, x := torch.randn(4, 9))
    assert sparse_names(fast) == ["0"]
    assert_same_outputs(fast, model, x)


def test_layers_that_torch_pruned_or_parametrised_are_converted():
    model, x = mlp(), torch.randn(4, 30)
    prune.l1_unstructured(model[0], "weight", 0.9)
    parametrizations.weight_norm(model[1], dim=None)
    fast = wf.to_sparse(model, x, min_sparsity=0.5)
    assert sparse_names(fast) == ["0", "1", "2"]
    assert_same_outputs(fast, model, x)


@given(st.data())
@settings(max_examples=40)
def test_attention_takes_all_of_torchs_options(data):
    def either(*choices):
        return data.draw(st.sampled_from(choices or [False, True]))

    flags = {name: either() for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    dense = nn.MultiheadAttention(12, 3, kdim=either(12, 5), vdim=either(12, 7), **flags)
    batch = either((), (2,))
    shapes = [(4, 12), (6, dense.kdim), (6, dense.vdim)]
    inputs = [torch.randn(*batch, *shape) for shape in shapes]
    inputs = [x.transpose(0, 1) if batch and not dense.batch_first else x for x in inputs]
    as_mask = either(lambda x: x > 0.7, lambda x: x)
    options = {
        "key_padding_mask": either(None, as_mask(torch.rand(*batch, 6).index_fill(-1, _FIRST, 0))),
        "attn_mask": either(
            None,
            *(
                as_mask(torch.rand(*heads, 4, 6).index_fill(-1, _FIRST, 0))
                for heads in [(), (6 if batch else 3,)]
            ),
        ),
        "need_weights": either(),
        "average_attn_weights": either(),
    }
    fast = converted(dense, tuple(inputs), density=0.5)
    assert len(sparse_names(fast)) == 4
    torch.testing.assert_close(fast(*inputs, **options), dense(*inputs, **options))
    torch.testing.assert_close(wf.to_dense(fast).state_dict(), dense.state_dict())


def test_attention_takes_an_empty_batch_with_masks():
    dense, x = nn.MultiheadAttention(6, 2), torch.randn(4, 3, 6)
    fast, empty = converted(dense, (x, x, x), density=0.5), x[:, :0]
    masks = {"key_padding_mask": torch.zeros(0, 4), "attn_mask": torch.zeros(0, 4, 4)}
    assert fast(empty, empty, empty, **masks)[0].shape == (4, 0, 6)


_FIRST = torch.tensor([0])


def test_torchs_transformer_with_padding_and_a_causal_mask():
    model = nn.Transformer(16, 2, 2, 1, 24, batch_first=True)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    example = {
        "src": torch.randn(2, 6, 16),
        "tgt": torch.randn(2, 3, 16),
        "tgt_mask": model.generate_square_subsequent_mask(3),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    assert_same_outputs(converted(model, example), model, example)


def test_other_types_and_devices_are_refused():
    x = torch.randn(4, 30)
    with pytest.raises(TypeError, match=r"0\.weight is torch\.bfloat16"):
        wf.to_sparse(mlp().bfloat16(), x)
    with pytest.raises(ValueError, match="meta device"):
        wf.to_sparse(mlp().to("meta"), x)
    with pytest.raises(ValueError, match="min_sparsity"):
        wf.to_sparse(mlp(), x, min_sparsity=90)


def test_inference_mode_and_edits_in_place():
    model, x = mlp(), torch.randn(4, 30)
    with torch.inference_mode():
        fast = wf.to_sparse(model, x, min_sparsity=0)
        assert_same_outputs(copy.deepcopy(fast), model, x)
    fast[1].values.data.mul_(2)
    model[1].weight.data.mul_(2)
    assert_same_outputs(fast, model, x)


def test_converting_running_and_differentiating_do_not_import_torchs_compiler():
    script = """
import sys, torch, wolfling as wf
model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(9, 9))
model[0].weight.data[1:] = model[1].weight.data[1:] = 0
x = torch.ones(2, 4, 9, requires_grad=True)
wf.to_sparse(model, x)
wf.to_sparse(model, x, min_sparsity=0.8).train()(x).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)

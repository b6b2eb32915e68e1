"""`to_sparse` on whole models. No test here depends on a time."""

import copy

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
from wolfling.layers import convert
from wolfling.layers.layers import FoldedNorm


@zoo.every_model
def test_the_copy_computes_the_same_on_other_batches_and_the_model_is_unchanged(name):
    model, example = zoo.build(name)
    before = copy.deepcopy(thinned(model).state_dict())
    fast = wf.to_sparse(model.train(), example, min_sparsity=0)
    assert model.training
    torch.testing.assert_close(model.eval().state_dict(), before, atol=0, rtol=0)
    kinds = {type(layer).__name__ for layer in fast.modules()}
    assert not kinds & {"Linear", "Conv1D", "Conv2d", "MultiheadAttention"}
    assert name == "concatenations" or "BatchNorm2d" not in kinds
    one = {k: v[:1] for k, v in example.items()} if isinstance(example, dict) else example[:1]
    for inputs in (example, one):
        assert_same_outputs(fast, model, inputs)


def test_images_may_have_any_size():
    model, example = zoo.build("resnet")
    fast = converted(model, example)
    for height, width in [(2, 2), (7, 33), (41, 19)]:
        assert_same_outputs(fast, model, torch.randn(2, 3, height, width))


def test_the_copy_holds_only_nonzeros():
    fast = converted(nn.Sequential(nn.Linear(400, 400)), torch.ones(400), density=0.05)
    assert sum(tensor.nbytes for tensor in fast.state_dict().values()) < 0.09 * 4 * 400**2
    assert vars(fast[0])["_original"].weight.is_meta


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
        return new.func is convert._replay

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


class Wired(nn.Module):
    """A convolution and a norm, which `wiring` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(5, 5, 3, padding=1, bias=False), nn.BatchNorm1d(5)
        self.linear, self.listed, self.wiring = nn.Linear(5, 5), [self.norm], wiring
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        return self.wiring(self, x)


@pytest.mark.parametrize(
    ("wiring", "is_folded"),
    [
        (lambda m, x: m.norm(m.conv(m.norm(m.conv(x)))), True),
        (lambda m, x: m.listed[0](m.conv(x)), True),
        (lambda m, x: m.norm(m.linear(x[0])), True),
        (lambda m, x: m.norm(m.linear(x)), False),  # It scales another dimension.
        (lambda m, x: m.norm(y := m.conv(x)) + y, False),
        (lambda m, x: {"normed": m.norm(y := m.conv(x)), "raw": y}, False),
        (lambda m, x: m.norm(m.conv(x).relu_()), False),
        (lambda m, x: m.norm(m.conv(x)) if len(x) > 1 else m.conv(x), False),
        (lambda m, x: m.norm(m.conv(x)) if x.shape[-1] < 99 else m.conv(x), False),
        (lambda m, x: m.norm(m.conv(x)) if x.max() < 99 else m.conv(x), False),
        (lambda m, x: m.norm(y := m.conv(x)).view(y.size(0), y.shape[1], -1), True),
        (lambda m, x: m.norm(m.conv(x)) + m.norm(x), False),
        (lambda m, x: m.norm(m.conv(x)) + m.conv(x), False),
        (lambda m, x: m.norm(m.conv(x)) + m.conv.forward(x), False),
        (lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum(), False),
        (lambda m, x: m.norm(m.conv(x)) * m.norm.running_var, False),
    ],
)
def test_a_norm_is_folded_only_where_that_changes_nothing(wiring, is_folded):
    model, x = Wired(wiring), torch.randn(5, 5, 5)
    fast = converted(model, x, density=0.5)
    assert isinstance(fast.norm, FoldedNorm) == is_folded
    assert_same_outputs(fast, model, x)


@pytest.mark.parametrize("skips", [lambda raw: raw, lambda raw: raw is not None])
def test_an_argument_that_the_example_lacks_may_skip_a_norm(skips):
    class Optional(Wired):
        def forward(self, x, raw=None):
            return self.conv(x) if skips(raw) else self.norm(self.conv(x))

    model, x = Optional(None), torch.randn(5, 5, 5)
    assert_same_outputs(converted(model, x, density=0.5), model, {"x": x, "raw": True})


def padded_to_even(x):
    return nn.functional.pad(x, (0, int(x.shape[-1]) % 2))


def test_a_helper_function_may_read_sizes_before_a_norm_that_is_folded():
    class Padding(Wired):
        def forward(self, x):
            return self.norm(self.conv(padded_to_even(x)))

    model, x = Padding(None), torch.randn(5, 5, 5)
    fast = converted(model, x, density=0.5)
    assert isinstance(fast.norm, FoldedNorm)
    assert_same_outputs(fast, model, x[..., :4])


def test_a_norm_is_folded_across_wrappers():
    pair, x = Wired(None), torch.randn(5, 5, 5)
    model = nn.Sequential(nn.Sequential(pair.conv), nn.Identity(), nn.Sequential(pair.norm))
    fast = converted(model, x, density=0.5)
    assert isinstance(fast[2][0], FoldedNorm)
    assert_same_outputs(fast, model, x)


def test_code_may_ask_about_a_weight_and_read_it_but_not_edit_it():
    def wiring(m, x):
        y = m.linear(x.to(m.linear.weight.dtype)).view(-1, m.linear.out_features)
        return y if len(x) > 1 else y @ m.linear.weight

    model = Wired(wiring)
    fast = converted(model, torch.randn(3, 5))
    assert sparse_names(fast) == ["linear"]
    assert_same_outputs(fast, model, torch.randn(1, 5))
    with pytest.raises(RuntimeError, match="Edit the original"):
        fast.linear.weight.zero_()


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


def test_training_is_refused():
    fast = converted(mlp(), x := torch.randn(4, 30))
    with pytest.raises(RuntimeError, match="for inference"):
        fast(x.clone().requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="for inference"):
        fast.train()(x)
    assert not fast.eval()(x).requires_grad


def test_other_types_and_devices_are_refused():
    x = torch.randn(4, 30)
    with pytest.raises(TypeError, match=r"0\.weight is torch\.bfloat16"):
        wf.to_sparse(mlp().bfloat16(), x)
    with pytest.raises(ValueError, match="meta device"):
        wf.to_sparse(mlp().to("meta"), x)
    with pytest.raises(ValueError, match="min_sparsity"):
        wf.to_sparse(mlp(), x, min_sparsity=90)
    with pytest.raises(ValueError, match=r"vector of torch\.float32 on the CPU"):
        converted(mlp(), x).double()(x.double())


def test_inference_mode_and_edits_in_place():
    model, x = mlp(), torch.randn(4, 30)
    with torch.inference_mode():
        fast = wf.to_sparse(model, x, min_sparsity=0)
        assert_same_outputs(copy.deepcopy(fast), model, x)
    fast[1].values.mul_(2)
    model[1].weight.data.mul_(2)
    assert_same_outputs(fast, model, x)

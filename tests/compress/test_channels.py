"""`channels` and `shrink`: the narrow model against the wide one, on new inputs."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

import wolfling as wf
from wolfling.lab.models import densenet121
from wolfling.model.channels import ChannelGroup

WIDTHS = {
    "mobilenet": [16, 64, 32, 128, 32, 128],
    "resnet": [16, 16, 32, 32],
    "concatenations": [16, 12, 12],
    "transformer_encoder": [64, 64],
    "bert": [4, 96, 4, 96, 48],
    "gpt2": [4, 192, 4, 192],
    "lstm": [32, 48, 48],
    "tied": [32, 48],
    "two_heads": [64, 64],
    "frozen": [64, 48],
    "lora": [80, 16, 80, 16],
}


def size(model):
    return sum(p.numel() for p in model.parameters())


def halved(model, example):
    """Return the model's groups, the model with half of each dead, and that model shrunk."""
    found = wf.channels(model, example)
    pruned = wf.prune(model, 0.5, by=found, data=[example], min_size=0)
    return found, pruned, wf.shrink(pruned, example)


class Around(nn.Module):
    """Some code between two convolutions."""

    def __init__(self, code, width=12, **layers):
        super().__init__()
        self.first, self.code, self.last = nn.Conv2d(3, 12, 1), code, nn.Conv2d(width, 5, 1)
        self.inner = nn.ModuleDict(layers)

    def forward(self, x):
        return self.last(self.code(self.first(x), *self.inner.values()))


@zoo.every_model
def test_every_group_of_the_zoo_halves_and_the_function_stays(name):
    model, example = zoo.build(name)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found, pruned, small = halved(model, example)
    assert [group.width for group in found] == WIDTHS[name]
    assert [2 * group.width for group in wf.channels(small, example)] == WIDTHS[name]
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(type, small.modules())) == list(map(type, model.modules()))
    assert wf.Channels.from_dict(json.loads(json.dumps(found.to_dict()))) == found

    other = zoo.build(name, seed=1)[1]
    other = {k: v[1:, :6] for k, v in other.items()} if isinstance(other, dict) else other[1:]
    torch.testing.assert_close(zoo.run(small, other), zoo.run(pruned, other))
    sum(output.square().sum() for output in zoo.run(small.train(), other)).backward()
    for old, new in zip(model.parameters(), small.parameters(), strict=True):
        assert (new.grad is not None, new.dim_order()) == (old.requires_grad, old.dim_order())


@pytest.mark.parametrize("name", ["concatenations", "gpt2", "lstm"])
def test_torch_export_takes_it(name):
    model, example = zoo.build(name)
    small = halved(model, example)[2]
    args, kwargs = ((), example) if isinstance(example, dict) else ((example,), {})
    exported = torch.export.export(small, args, kwargs).module()
    torch.testing.assert_close(zoo.run(exported, example), zoo.run(small, example))


def test_onnx_runtime_runs_it_and_quantises_it_to_int8(tmp_path):
    model, example = zoo.build("mobilenet")
    small, path, quantised = halved(model, example)[2], tmp_path / "a.onnx", tmp_path / "b.onnx"
    torch.onnx.export(small, (example,), path, input_names=["x"], verbose=False)
    feed = {"x": example.contiguous().numpy()}
    batches = iter([feed])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(path, quantised, reader, per_channel=True, reduce_range=True)
    expected = small(example).detach().numpy()
    for file, tolerance in ((path, 1e-5), (quantised, 0.1)):
        [outputs] = onnxruntime.InferenceSession(file).run(None, feed)
        assert np.linalg.norm(outputs - expected) < tolerance * np.linalg.norm(expected)


def test_densenet():
    model, example = densenet121(growth=8, blocks=(2, 3)).eval(), torch.randn(2, 3, 8, 8)
    found, pruned, small = halved(model, example)
    assert len(found) == sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    assert size(small) < 0.3 * size(model)
    torch.testing.assert_close(small(2 * example), pruned(2 * example))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpt2_generates_the_same_text_with_its_cache(attention):
    model, example = zoo.build("gpt2")
    model.set_attn_implementation(attention)
    model.config.use_cache = True
    _, pruned, small = halved(model, example)
    assert small.transformer.h[0].attn.num_heads == 2
    options = {"max_new_tokens": 5, "use_cache": True}
    texts = [m.generate(example["input_ids"][1:], **options) for m in (pruned, small)]
    assert torch.equal(*texts)


@pytest.mark.parametrize(
    ("model", "width"),
    [
        (Around(lambda x: functional.glu(x, 1), 6), 6),
        (Around(lambda x: torch.mul(*x.chunk(2, 1)), 6), 6),
        (Around(lambda x: torch.cat([x, x.relu()], 1), 24), 12),
        (Around(lambda x: functional.pixel_shuffle(x, 2), 3), 3),
        (Around(lambda x: functional.interpolate(functional.pad(x, (1, 1)), scale_factor=2)), 12),
        (Around(lambda x: x.flatten(2).softmax(-1).view_as(x)[:, :, 1:, ::2]), 12),
        (Around(lambda x: x.roll(1, 3)[torch.tensor([1, 0])]), 12),
        (Around(lambda x, drop: drop(x), drop=nn.Dropout2d()), 12),
        (Around(lambda x, act: act(x), act=nn.PReLU(12)), 12),
        (Around(lambda x, norm: norm(x), norm=nn.InstanceNorm2d(12, affine=True)), 12),
        (Around(lambda x, norm: norm(x), norm=nn.GroupNorm(4, 12)), 4),
        (Around(lambda x, conv: conv(x), 24, conv=nn.Conv2d(12, 24, 3, groups=12)), 12),
        (Around(lambda x, conv: conv(x), 8, conv=nn.Conv2d(12, 8, 3, groups=4)), 4),
        (Around(lambda x, conv: conv(x), 7, conv=nn.ConvTranspose2d(12, 7, 2, 2)), 12),
        (Around(lambda x, fc: fc(x.movedim(1, -1)).movedim(-1, 1), fc=nn.Linear(12, 12)), 12),
    ],
)
def test_code_that_is_understood(model, width):
    found, pruned, small = halved(model, torch.randn(2, 3, 4, 4))
    assert found.groups[0].width == width
    assert small.first.out_channels < 12
    other = torch.randn(3, 3, 6, 6)
    torch.testing.assert_close(small.eval()(other), pruned.eval()(other))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Around(lambda x: x.softmax(1)), "softmax mixes them"),
        (Around(lambda x: x - x.mean(1, keepdim=True)), "mean mixes them"),
        (Around(lambda x, norm: norm(x), norm=nn.GroupNorm(1, 12)), "group_norm mixes them"),
        (Around(lambda x: x[:, 2:9], 7), "picks some of them by index"),
        (Around(lambda x: x * torch.arange(12.0).view(12, 1, 1)), "fixed size"),
        (Around(lambda x: x.sort(1).values), "sort, which is not understood"),
        (Around(lambda x: x.view(-1, 12, 4, 4)), "when they are fewer"),
        (Around(lambda x: x / x.shape[1]), "other constants"),
        (Around(lambda x: x + torch.tensor(sum(x[0, :, 0, 0].tolist()))), "other outputs"),
        (Around(lambda x, _: x, unused=nn.BatchNorm2d(12)), "inner.unused, which the example"),
    ],
)
@pytest.mark.filterwarnings("ignore:shrink left")
def test_other_code_stays_whole_and_is_reported_while_the_rest_shrinks(model, reason):
    model, example = nn.Sequential(model, nn.Conv2d(5, 2, 1)), torch.randn(2, 3, 4, 4)
    found, pruned, _ = halved(model, example)
    assert [group.name for group in found] == ["0.last"]
    assert any(whole.name == "0.first" and reason in whole.reason for whole in found.whole)
    assert reason in str(found)
    pruned[0].last.weight.data[:, :4] = 0
    small = wf.shrink(pruned, example)
    assert (small[0].first.out_channels, small[0].last.out_channels) == (12, 2)
    torch.testing.assert_close(small(-example), pruned(-example))


def test_rounding_errors_that_the_model_amplifies_are_no_difference():
    model = Around(lambda x, wide: (1e5 * wide(x)).sin(), 600, wide=nn.Conv2d(12, 600, 3))
    assert halved(model, torch.randn(2, 3, 4, 4))[2].first.out_channels == 6


def test_shrink_warns_of_what_it_does_not_understand():
    with pytest.warns(UserWarning, match="first: they reach sort"):
        wf.shrink(Around(lambda x: x.sort(1).values), torch.randn(2, 3, 4, 4))


def test_what_only_training_uses_is_coupled_too():
    class Auxiliary(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return SimpleNamespace(main=self[1](hidden), more=self.training and self[2](hidden))

    model = Auxiliary(nn.Linear(4, 16), nn.Linear(16, 3), nn.Linear(16, 2)).eval()
    small = halved(model, torch.randn(4))[2]
    assert [tuple(layer.weight.shape) for layer in small] == [(8, 4), (3, 8), (2, 8)]


def test_a_channel_that_only_dead_channels_read_is_dead():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight.data = torch.eye(4)
    model[2].weight.data[:, 1] = 0
    assert wf.shrink(model, torch.randn(2, 3))[1].weight.tolist() == torch.eye(3).tolist()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_stacked_and_bidirectional_recurrent_layers(kind):
    class Tagger(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)[0])

    model = Tagger(kind(5, 8, 2, bidirectional=True), nn.Linear(16, 3))
    _, pruned, small = halved(model, torch.randn(3, 2, 5))
    other = torch.randn(6, 4, 5)
    assert small[0].hidden_size == 4
    torch.testing.assert_close(small(other), pruned(other))


@pytest.mark.parametrize(
    ("width", "level", "kept"),
    [(128, 0.73, 32), (32, 0.73, 8), (16, 0.73, 4), (12, 0.25, 9), (100, 0, 100), (64, 1, 1)],
)
def test_widths_are_multiples_of_8_where_one_is_near(width, level, kept):
    assert ChannelGroup("", width, ()).kept(level) == kept


class RandomGraph(nn.Module):
    """Each step applies an operation to one or two earlier results."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.layers, widths = steps, nn.ModuleList(), [4]
        for kind, i, j in steps:
            first, second = widths[i % len(widths)], widths[j % len(widths)]
            width = {"cat": first + second, "conv": 6}.get(kind, first)
            if kind in ("depthwise", "norm"):
                depthwise = nn.Conv1d(first, first, 1, groups=first)
                self.layers.append(nn.BatchNorm1d(first) if kind == "norm" else depthwise)
            else:
                self.layers.append(nn.Conv1d(second, second if kind == "cat" else width, 1))
            widths.append(width)
        self.head = nn.Linear(3 * widths[-1], 2)

    def forward(self, x):
        values = [x]
        for (kind, i, j), layer in zip(self.steps, self.layers, strict=True):
            first, second = values[i % len(values)], values[j % len(values)]
            y = layer(first if kind in ("depthwise", "norm") else second)
            combine = {
                "add": torch.add,
                "gate": lambda a, b: a * b.mean(-1, keepdim=True).sigmoid(),
                "cat": lambda a, b: torch.cat([a, b], 1),
                "softmax": lambda a, b: b.softmax(1),
            }
            values.append(combine.get(kind, lambda a, b: b.tanh())(first, y))
        return self.head(values[-1].transpose(1, 2).flatten(1))


KINDS = st.sampled_from(["conv", "conv", "add", "gate", "cat", "depthwise", "norm", "softmax"])


@settings(max_examples=25)
@given(st.lists(st.tuples(KINDS, st.integers(-2, 3), st.integers(-2, 3)), min_size=1, max_size=7))
def test_on_random_graphs_tracing_alone_is_right(steps):
    model, example = RandomGraph(steps).eval(), torch.randn(2, 4, 3)
    found = wf.channels(model, example)
    assert "when they are fewer" not in str(found)
    found.zero_weakest(found.parameters, 0.5)
    small, other = wf.shrink(model, example), torch.randn(5, 4, 3)
    assert (size(small) < size(model)) == bool(found)
    torch.testing.assert_close(small(other), model(other))

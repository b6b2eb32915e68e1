"""Real architectures, and random graphs on random shapes."""

import ctypes
import mmap
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zoo
from exported import assert_like_torch, thinned
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import wolfling as wf
from wolfling.export import export, runtime
from wolfling.lab import models


@pytest.mark.parametrize("name", ["mobilenet", "concatenations", "transformer_encoder", "tied"])
def test_a_batch_of_one_gives_a_model_for_any_batch(tmp_path, name):
    model, x = zoo.build(name)
    result = export(model, x[:1], tmp_path / name)
    assert_like_torch(result, model, torch.cat([x, x[:3]]))


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_transformers_take_masks_at_any_length(tmp_path, name):
    model, example = zoo.build(name)
    free = {key: {1: Dim("length")} for key in example}
    result = export(thinned(model, 0.8), example, tmp_path / name, dynamic_shapes=free)
    for batch, length in ((1, 1), (3, 32)):
        mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
        tokens = torch.randint(90, (batch, length))
        assert_like_torch(result, model, {"attention_mask": mask, "input_ids": tokens})
    assert result(tokens.numpy(), mask.numpy()).keys() == {"logits"}
    with pytest.raises(ValueError, match=r"<= 32|outside the 32 entries"):
        result(*[np.ones((1, 33), np.int64)] * 2)
    with pytest.raises(ValueError, match="'attention_mask' must be int64 of shape"):
        result(tokens[:2].numpy(), mask.numpy())


def test_a_sparse_copy_goes_in_and_takes_less_room_than_the_dense_model(tmp_path):
    model, x = zoo.build("resnet")
    sparse = wf.to_sparse(thinned(model, 0.95), x, min_sparsity=0.5)
    assert_like_torch(export(sparse, x, tmp_path / "sparse"), model, x[:3])
    dense_bytes = sum(weight.nbytes for weight in model.parameters())
    assert (tmp_path / "sparse" / "weights.bin").stat().st_size < dense_bytes / 2


def test_buffers_that_the_model_changes_carry_over_until_a_reset(tmp_path):
    model, x = zoo.build("streaming")
    result = export(model, x, tmp_path / "streaming")
    assert not model[0].past.any()
    found = [result(part.numpy()) for part in (x, -x, x)]
    for part, output in zip((x, -x, x), found, strict=True):
        np.testing.assert_allclose(output, model(part).detach(), atol=1e-5)
    result.model.reset()
    assert np.array_equal(result(x.numpy()), found[0])


def test_the_papers_lstm_starts_each_call_afresh_and_says_so(tmp_path):
    model = models.LanguageModel(2, vocabulary=50, width=8, hidden=12)
    with pytest.warns(UserWarning, match="remembers earlier calls"):
        result = export(model, torch.randint(50, (4, 3)), tmp_path / "language")
    assert model.training
    assert_like_torch(result, model, torch.randint(50, (35, 3)))


def random_layer(choose, n):
    """Return a layer on `(batch, n, height, width)`, and the channels that it gives."""
    m, size = choose.choice([1, 5, 16, 33, 80]), choose.choice([1, 2, 3])
    stride, groups = choose.choice([1, 1, 2]), choose.choice([1, 1, n])

    def on_tokens(code):
        return lambda x, *layers: code(x.permute(0, 2, 3, 1), *layers).permute(0, 3, 1, 2)

    def attend(x, projection):
        return F.scaled_dot_product_attention(*projection(x).chunk(3, -1), is_causal=size == 1)

    def convolution(outputs, stride=1):
        layer = nn.Conv2d(n, outputs, size, stride, size // 2, groups=groups if outputs == n else 1)
        return thinned(layer, choose.choice([0, 0.93]))

    return choose.choice(
        [
            lambda: (nn.Sequential(convolution(m, stride), nn.BatchNorm2d(m), nn.ReLU()), m),
            lambda: (
                zoo.Applied(lambda x, c: x + c(x)[..., : x.shape[2], : x.shape[3]], convolution(n)),
                n,
            ),
            lambda: (
                zoo.Applied(lambda x, c: torch.cat([c(x).tanh(), x], 1), nn.Conv2d(n, m, 1)),
                n + m,
            ),
            lambda: (
                zoo.Applied(on_tokens(lambda x, a: F.gelu(a(x))), thinned(nn.Linear(n, 80))),
                80,
            ),
            lambda: (
                zoo.Applied(
                    on_tokens(attend), thinned(nn.Linear(n, 3 * m), choose.choice([0, 0.9]))
                ),
                m,
            ),
            lambda: (zoo.Applied(lambda x: (x * x.mean((2, 3), keepdim=True).sigmoid()).mT), n),
            lambda: (zoo.Applied(lambda x: x.flip(size).softmax(size) * 3 - x), n),
            lambda: (choose.choice([nn.MaxPool2d, nn.AvgPool2d])(size, stride, size // 2), n),
        ]
    )()


def fenced(shape, dtype, at_end):
    """Return an array of NaN that starts or ends beside a page that no one may read."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 255
    for fence in (0, mmap.PAGESIZE + inside):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return np.ndarray(shape, dtype, memory, mmap.PAGESIZE + at_end * (inside - size))


def run_fenced(monkeypatch, model, x, at_end):
    """Run with a fence beside the input, the output and the workspace."""
    names = {name: getattr(np, name) for name in ("asarray", "ndarray", "uint8")}
    empty = lambda shape, dtype: fenced(shape, dtype, at_end)  # noqa: E731
    (inputs := fenced(x.shape, x.dtype, at_end))[...] = x
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "np", SimpleNamespace(empty=empty, **names))
        patch.setattr(model, "_workspaces", [])
        return model(inputs)


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_equal_torch_and_stay_inside_their_memory(tmp_path, monkeypatch, seed):
    choose = random.Random(torch.manual_seed(seed).initial_seed())
    channels = first = choose.choice([3, 20, 64])
    layers = []
    for _ in range(5):
        layer, channels = random_layer(choose, channels)
        layers.append(layer)
    model, height = nn.Sequential(*layers).eval(), choose.randint(7, 20)
    free, target = ({3: Dim.AUTO},) if seed % 2 else None, [None, None, "arm64"][seed % 3]
    x = torch.randn(2, first, height, choose.randint(17, 40))
    result = export(model, x, tmp_path / "graph", target=target, dynamic_shapes=free)
    for batch in (1, 5):
        x = torch.randn(batch, first, height, x.shape[3] + 8 * bool(free))
        assert_like_torch(result, model, x, tolerance=5e-4)
        plain = result(x.numpy())
        for result.model.threads, at_end in ((1, False), (3, True)):
            assert np.array_equal(run_fenced(monkeypatch, result.model, x.numpy(), at_end), plain)


class RandomChain(nn.Module):
    """Views, broadcasts and reductions in a random order, which is what fusing can get wrong."""

    def __init__(self, seed, length=14):
        super().__init__()
        self.seed, self.length = seed, length

    def forward(self, x):
        choose, kept = random.Random(self.seed), []
        for _ in range(self.length):
            x = self.step(
                choose, x[..., None] if x.dim() < 2 else x.flatten(3) if x.dim() > 4 else x
            )
            kept += [x] if choose.random() < 0.15 else []
        return *kept, x

    @staticmethod
    def step(choose, x):
        dim, other = choose.randrange(1, x.dim()), choose.randrange(1, x.dim())
        ramp = torch.arange(x.shape[-1])
        steps = [
            lambda: x.transpose(dim, other),
            lambda: x.flatten(min(dim, other), max(dim, other)),
            lambda: x.unflatten(dim, (-1, 2 - x.shape[dim] % 2)),
            lambda: x.narrow(dim, x.shape[dim] // 3, x.shape[dim] - x.shape[dim] // 3),
            lambda: x[..., ::2].flip(dim),
            lambda: x.tanh() + x.amax(dim, keepdim=True),
            lambda: x.mean(dim).cos() * 2,
            lambda: torch.cat([x.relu(), x], dim),
            lambda: F.pad(x, (1, 2)),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
            lambda: x @ torch.outer(ramp, torch.arange(19)).cos() / x.shape[-1] ** 0.5,
            lambda: x.index_select(-1, ramp * 3 % len(ramp)) - x,
            lambda: x.softmax(dim),
            lambda: (x[..., :9, :] @ x[..., :7, :].mT).tanh() if x.dim() > 2 else x,
        ]
        return choose.choice(steps)()


@pytest.mark.filterwarnings("error:A first size")
@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_views_equal_torch(tmp_path, monkeypatch, seed):
    choose = random.Random(torch.manual_seed(seed).initial_seed())
    model, shape = RandomChain(seed), choose.choices([1, 2, 6, 16, 35], k=3)
    result = export(model, torch.randn(2, *shape), tmp_path / "chain")
    for batch in (1, 3):
        assert_like_torch(result, model, x := torch.randn(batch, *shape), tolerance=5e-4)
        fenced_outputs = run_fenced(monkeypatch, result.model, x.numpy(), at_end=batch > 1)
        assert all(map(np.array_equal, fenced_outputs, result(x.numpy())))

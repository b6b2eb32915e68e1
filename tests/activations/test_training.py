"""`compress_activations`, against the gradients and the memory of ordinary training."""

import copy
import gc
import math
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import identical, noise
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import wolfling as wf


class Around(nn.Module):
    """A linear layer, and then some function."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(48, 48), function

    def forward(self, x):
        return self.function(self.layer(x))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, may_round):
        ctx.save_for_backward(None, x)
        ctx.may_round = (0, 1) if may_round else ()
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[1], None


def mlp(activation=nn.ReLU, width=48):
    middle = [part for _ in range(3) for part in (activation(), nn.Linear(width, width))]
    return nn.Sequential(nn.Linear(48, width), *middle)


def cnn(norm=nn.BatchNorm2d, activation=nn.ReLU):
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), norm(8), activation(inplace=True)

    return nn.Sequential(*block(3), nn.MaxPool2d(3, 2, 1), *block(8), nn.Conv2d(8, 2, 1))


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(48, 2, 96, dropout, "gelu", batch_first=True)
    return nn.Sequential(nn.Linear(48, 48), layer, nn.Linear(48, 4))


def recurrent(cls):
    cell = cls(48, 48)
    model = Around(lambda x: cell(x)[0])
    model.cell = cell
    return model


ROWS, IMAGES, TOKENS = noise((256, 48), 0), noise((8, 3, 22, 22), 0), noise((8, 32, 48), 0)
MODELS = {
    "MLP": (mlp, ROWS),
    "tanh": (partial(mlp, nn.Tanh), ROWS),
    "CNN": (cnn, IMAGES),
    "channels last": (cnn, IMAGES.contiguous(memory_format=torch.channels_last)),
    "ReLU6, groups": (partial(cnn, partial(nn.GroupNorm, 2), nn.ReLU6), IMAGES),
    "frozen statistics": (lambda: cnn().eval(), IMAGES),
    "attention": (partial(transformer, 0.1), TOKENS),
    "fused attention": (partial(transformer, 0.0), TOKENS),
    "GRU": (partial(recurrent, nn.GRU), TOKENS),
    "halves": (partial(Around, lambda x: x[:, :24] * functional.silu(x[:, 24:])), ROWS),
    "overlaps": (partial(Around, lambda x: x[1:] * x[:-1] * x[:1].expand(255, 48)), ROWS),
    "a custom function": (partial(Around, lambda x: Square.apply(x, True)), ROWS),
    "transposed": (partial(Around, lambda x: x.view(8, 32, 48) @ x.view(8, 32, 48).mT), ROWS),
}


def loss_of(model, x):
    with torch.random.fork_rng([]):
        output = model(x)
    return (output * noise(output.shape, 1, output.dtype)).sum()


def gradient(model, x, bits=None):
    with wf.compress_activations(model, bits) if bits else nullcontext():
        loss = loss_of(model, x)
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, trained)])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def held_bytes(work):
    """The memory that some work allocates and does not free, as torch's profiler counts it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = work()  # noqa: F841
    return sum(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_close_and_closer_on_average(name):
    make, x = MODELS[name]
    exact = gradient(model := make(), x)
    assert 0 < error(gradient(model, x, 8), exact) < 0.02
    coarse = torch.stack([gradient(model, x, 4) for _ in range(16)])
    assert error(coarse[0], exact) < 0.3
    assert error(coarse.mean(0), exact) < 0.4 * error(coarse[0], exact)


@pytest.mark.parametrize(("bits", "share"), [(8, 0.32), (4, 0.2)])
@pytest.mark.parametrize("name", ["MLP", "CNN", "ReLU6, groups", "attention"])
def test_the_graph_holds_a_fraction_of_the_memory(name, bits, share):
    make, x = MODELS[name]
    model = make()
    plain = held_bytes(lambda: model(x).sum())
    with wf.compress_activations(model, bits):
        assert 0 < held_bytes(lambda: model(x).sum()) < share * plain


def test_autocasts_copies_of_weights_and_inputs_stay_exact():
    model, x = mlp(width=256), ROWS.clone().requires_grad_()

    def gradients(bits):
        with wf.compress_activations(model, bits) if bits else nullcontext():
            with torch.autocast("cpu"):
                loss = loss_of(model, x)
            model(ROWS)  # By now autocast has let go of its copies.
        return torch.autograd.grad(loss, [x, model[0].weight, model[2].weight])

    exact, found = gradients(None), gradients(4)
    identical(found[:2], exact[:2])  # These follow from weights, masks and the input alone.
    assert 0 < error(found[2], exact[2]) < 0.1


EXACT = {
    "ReLU": torch.relu,
    "ReLU6": lambda x: functional.relu6((9 * x).round()),
    "hardtanh": lambda x: functional.hardtanh(x, 0.1, 0.3),
    "unbounded hardtanh": lambda x: functional.hardtanh(x, 0, math.inf),
    "leaky": functional.leaky_relu,
    "leaky in place": functional.leaky_relu_,
    "threshold": lambda x: functional.threshold(x, 0.2, 1.0),
    "hardsigmoid": lambda x: functional.hardsigmoid(9 * x),
    "dropout": functional.dropout,
    "masks": lambda x: torch.where(x > 0, x, 2 * x).masked_fill(x[:, :1].expand_as(x) > 0, 0),
    "a constant factor": lambda x: x * noise(x.shape, 2),
    "max pooling": lambda x: functional.max_pool2d(x.view(2, 2, 64, 48), 3, 2, 1),
    "wide pooling": lambda x: functional.max_pool2d(x.view(1, 32, 384), (3, 2), 2, 1, (1, 2), True),
    "pooling in 1D": lambda x: functional.max_pool1d(x.view(2, 128, 48), 2),
    "pooling in 3D": lambda x: functional.max_pool3d(x.view(2, 8, 16, 48), 2, padding=1),
    "average pooling": lambda x: functional.avg_pool2d(x.view(2, 2, 64, 48), 2),
    "a frozen convolution": lambda x: functional.conv1d(x.view(8, 32, 48), noise((4, 32, 3), 2)),
    "log-probabilities": lambda x: x.log_softmax(1),
    "the log of a softmax": lambda x: x.softmax(1).log(),
    "log-sum-exp": lambda x: x.logsumexp(1),
    "a custom function": lambda x: Square.apply(x, False),
    "a divisor": lambda x: 1 / x + x.exp() + x**-2,
    "a value that another operation needs exactly": lambda x: x.sin() + functional.gelu(x),
}


@pytest.mark.parametrize("name", EXACT)
def test_masks_indices_and_what_is_sensitive_lose_nothing(name):
    model = Around(EXACT[name])
    identical(gradient(model, ROWS, 4), gradient(model, ROWS))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_channel_that_hardly_varies_is_not_drowned_by_its_neighbours(layout):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8, eps=1e-12))
    model[0].weight.data[::2] *= 1e-3
    x = IMAGES[..., :7, :7].contiguous(memory_format=layout)
    assert 0 < error(gradient(model, x, 4), gradient(model, x)) < 0.1


def test_the_forward_pass_the_generator_and_the_model_are_untouched():
    model = transformer(0.1)
    torch.manual_seed(1)
    expected, state = model(TOKENS), torch.get_rng_state()
    with wf.compress_activations(model, 4):
        torch.manual_seed(1)
        found = model(TOKENS)
        found.sum().backward()
        identical([found, torch.get_rng_state()], [expected, state])
        assert b"wolfling" not in pickle.dumps(model)
        twin = copy.deepcopy(model)
        inside = gradient(twin, TOKENS)
    identical([inside, gradient(model, TOKENS)], [gradient(twin, TOKENS)] * 2)


def test_one_seed_gives_one_result():
    def run():
        torch.manual_seed(3)
        return gradient(mlp(), ROWS, 4)

    identical(run(), run())


def test_what_the_user_keeps_and_what_another_model_saves_stay_exact():
    other, model, kept = mlp(nn.Tanh), mlp(nn.Tanh), []
    for layer in model:
        layer.register_forward_hook(lambda layer, inputs, output: kept.append(output))
    both = nn.Sequential(other, model)
    exact = gradient(both, ROWS)
    with wf.compress_activations(model, 4):
        identical(gradient(both, ROWS), exact)


def test_layers_are_compressed_when_the_model_itself_is_never_called():
    model = nn.ModuleList(mlp())
    exact = gradient(chain := nn.Sequential(*model), ROWS)
    with wf.compress_activations(model, 8):
        assert 0 < error(gradient(chain, ROWS), exact) < 0.01


def test_a_model_without_layers_is_compressed_as_it_runs():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrices = nn.ParameterList(noise((48, 48), seed) / 7 for seed in range(6))

        def forward(self, x):
            memories = []
            for matrix in self.matrices:
                x = torch.tanh(x @ matrix)
                memories.append(weakref.ref(x.untyped_storage()))
            self.alive = sum(memory() is not None for memory in memories)
            return x

    exact = gradient(model := Functional(), ROWS)
    assert model.alive == 6
    with wf.compress_activations(model):
        assert 0 < error(gradient(model, ROWS), exact) < 0.02
        assert model.alive <= 2
        with pytest.raises(RuntimeError, match="shapes"):
            model(ROWS.T)
        assert not torch.overrides.has_torch_function([ROWS])


@pytest.mark.parametrize("when", ["in the same layer", "in a later layer", "after the model"])
def test_an_edit_in_place_is_still_an_error(when):
    model = nn.Sequential(Around(torch.tanh), Around(lambda x: x))
    if when == "in the same layer":
        model[0].function = lambda x: x.tanh().mul_(2)
    elif when == "in a later layer":
        model.insert(1, nn.ReLU(inplace=True))
    else:
        model.append(nn.Tanh())
    with wf.compress_activations(model):
        output = model(ROWS)
        loss = (output.mul_(2) if when == "after the model" else output).sum()
        del output
        model(ROWS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_nan_reaches_the_gradients_that_it_would():
    model, x = mlp(), ROWS.clone()
    x[5, 5] = math.nan
    assert (gradient(model, x, 4).isnan() >= gradient(model, x).isnan()).all()


def test_a_graph_serves_twice_and_to_second_order():
    model, x = mlp(nn.Tanh), ROWS.clone().requires_grad_()

    def penalised():
        loss = loss_of(model, x)
        (once,) = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.testing.assert_close(once, again)
        return torch.autograd.grad(again.square().sum(), model[0].weight)[0]

    exact = penalised()
    with wf.compress_activations(model):
        assert 0 < error(penalised(), exact) < 0.02


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_own_tensors(reentrant):
    inner, calls = mlp(nn.Tanh), []
    inner.register_forward_pre_hook(lambda *_: calls.append(1))
    model = Around(lambda x: functional.gelu(checkpoint(inner, x, use_reentrant=reentrant)))
    model.inner = inner

    def backward():
        model.zero_grad()
        loss_of(model, ROWS).backward()
        return model.layer.weight.grad

    exact = backward()
    with wf.compress_activations(model):
        assert 0 < error(backward(), exact) < 0.01
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_torchs_transforms_and_compiler_still_run():
    model = mlp()
    rows = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))
    expected = rows(ROWS), gradient(model, ROWS)
    with wf.compress_activations(model, 4):
        identical(rows(ROWS), expected[0])
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(gradient(compiled, ROWS), expected[1])


def test_nothing_outlives_a_dropped_graph_or_a_dropped_model():
    hooks = len(nn.modules.module._global_forward_hooks)
    model = mlp()
    wf.compress_activations(model)
    gc.disable()
    try:
        assert held_bytes(lambda model=model: float(model(ROWS).detach().sum())) == 0
    finally:
        gc.enable()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert len(nn.modules.module._global_forward_hooks) == hooks


def test_bad_arguments_are_named():
    model = mlp()
    with pytest.raises(ValueError, match="bits must be one of 8, 4"):
        wf.compress_activations(model, 2)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        wf.compress_activations(model.parameters())


def test_the_newest_handle_decides():
    exact = gradient(model := mlp(), ROWS)
    with wf.compress_activations(model, 4):
        assert error(gradient(model, ROWS, 8), exact) < 0.01 < error(gradient(model, ROWS), exact)
